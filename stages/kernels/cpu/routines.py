"""The inner loops over packed weights, compiled for each format that a model uses.

Kernels call them by address, so the kernels themselves are compiled once for all formats. Every
argument is an integer, and strides count bytes.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from stages.kernels.cpu.decoders import INT8, RUN, Block, decode_block, decode_floats
from stages.kernels.cpu.instructions import (
    DOT_BYTES,
    FLOAT_LANES,
    FLOAT_TILE,
    VNNI,
    dot_bytes,
    keep_to_256_bits,
)
from stages.kernels.cpu.jit import inline, name_in_cache
from stages.kernels.cpu.vectors import Memory, Value, Variable, concat, constant, loop, strips, when
from stages.weights.formats import FORMATS, Format

LINE_BYTES = 64
_PREFETCH_BYTES = 4096
_STEP_WEIGHTS = 128


def _statistics(row: Memory, width: Value, group: int) -> tuple[Memory, Memory]:
    """Return where an input row keeps a scale, and a sum, for every `group` values: 16 or 32.

    The row starts with its floats, and then its int8 codes.
    """
    scales = row + width * 5 + width // 2 * (group == RUN)
    return scales, scales + width // group * 4


@inline
def round_input(row: Value, width: Value) -> None:
    """Append to a row of floats its 8-bit form, scaled by runs, in under 2·width bytes."""
    floats = row.as_address()
    with loop(0, width // RUN) as run:
        x = (floats + run * (4 * RUN)).load(np.float32, RUN)
        scale = x.math("fabs").fold(1, Value.at_least).at_least(1e-30) / 127
        rounded = (x * (scale.like(1) / scale).stretch(RUN)).math("rint")
        (floats + width * 4 + run * RUN).store(rounded.astype(np.int32).astype(np.int8))
        for groups in (1, 2):
            scales, sums = _statistics(floats, width, RUN // groups)
            (scales + run * (4 * groups)).store(scale.stretch(groups))
            (sums + run * (4 * groups)).store(rounded.fold(groups) * scale.stretch(groups))


def _zeros(like: Value, lanes: int, count: int) -> list[Variable]:
    return [constant(like.builder, 0, np.float32, lanes).variable() for _ in range(count)]


def _prefetch(start: Memory, nbytes: int) -> None:
    for offset in range(0, nbytes, LINE_BYTES):
        (start + offset).prefetch()


def _float_tile(
    layout: Format, weights: list[Memory], inputs: list[Memory], width: Value, ahead: Value
) -> list[Value]:
    """Return, for each input row, its products with the rows of weights."""
    size, whole = layout.block_bytes, width & -RUN

    def accumulate(sums: list[list[Variable]], column: Value, offset: int, lanes: int) -> None:
        xs = [(row + column * 4 + offset * 4).load(np.float32, lanes) for row in inputs]
        for i, row in enumerate(weights):
            w = decode_floats(layout, row + column * size + offset * size, lanes)
            for x, of_input in zip(xs, sums, strict=True):
                of_input[i].add_product(w, x)

    sums = [_zeros(width, FLOAT_LANES, len(weights)) for _ in inputs]
    for row in weights:
        _prefetch(row + ahead, 2 * LINE_BYTES)
    with loop(0, whole, RUN) as column:
        for offset in range(0, RUN, FLOAT_LANES):
            accumulate(sums, column, offset, FLOAT_LANES)
    totals = [_totals([part.get() for part in of_input]).variable() for of_input in sums]
    with loop(whole, width) as column:
        w = concat([decode_floats(layout, row + column * size, 1) for row in weights])
        for total, row in zip(totals, inputs, strict=True):
            total.add_product(w, (row + column * 4).load(np.float32, 1).stretch(w.lanes))
    return [total.get() for total in totals]


def _totals(sums: list[Value]) -> Value:
    return concat(sums).fold(len(sums))


def _run_scales(scales: Value, runs: int) -> Callable[[range], Value]:
    """Spread a block's scales over the 8 sums that `dot_bytes` makes of each run."""
    if runs < 4 or DOT_BYTES > RUN:
        return lambda part: scales.stretch(8 * runs)[8 * part.start : 8 * part.stop]
    if scales.lanes == runs:
        memory = scales.spill()
        return lambda part: (memory + 4 * part[0]).load(np.float32, 1).stretch(8)
    # First and second halves of four runs go side by side, so that no run's shuffle crosses them.
    memory = scales[np.arange(16).reshape(2, 4, 2).mT.ravel()].spill()
    halves = np.repeat([0, 4], 4)
    return lambda part: (memory + 32 * (part[0] // 4)).load(np.float32, 8)[halves + part[0] % 4]


def _integer_tile(
    layout: Format, weights: list[Memory], inputs: list[Memory], width: Value, ahead: Value
) -> list[Value]:
    """The same as `_float_tile`, on the inputs' 8-bit form."""
    # Small blocks go several at a time, which shares the work on their scales.
    blocks, most = width // layout.block_weights, max(_STEP_WEIGHTS // layout.block_weights, 1)
    whole = blocks & -most
    sums = _sum_blocks(layout, weights, inputs, width, ahead, (0, whole, most))
    if most > 1:
        rest = _sum_blocks(layout, weights, inputs, width, ahead, (whole, blocks, 1))
        sums = [[*map(Value.__add__, *pair)] for pair in zip(sums, rest, strict=True)]
    return [*map(_totals, sums)]


def _sum_blocks(
    layout: Format,
    weights: list[Memory],
    inputs: list[Memory],
    width: Value,
    ahead: Value,
    blocks: tuple[int | Value, Value, int],
) -> list[list[Value]]:
    """Return, for each input and row of weights, 8 partial sums over a range of blocks."""
    count = blocks[-1]
    runs, step_bytes = count * layout.block_weights // RUN, len(weights) * layout.block_bytes
    together = min(DOT_BYTES // RUN, runs)
    sums = [_zeros(width, 8 * together, len(weights)) for _ in inputs]
    min_sums = [_zeros(width, runs, len(weights)) for _ in inputs]

    def scale_input(block: Block, row: Memory, number: Value, min_sum: Variable) -> Value:
        """Return the scales of a block's products with an input, and add up those of its mins."""
        lanes = max(block.scales.lanes, runs)
        places = _statistics(row, width, runs * RUN // lanes)
        offset = number * (4 * lanes // count)
        x_scales, x_sums = ((at + offset).load(np.float32, lanes) for at in places)
        if block.mins is not None:
            for part in np.arange(lanes).reshape(-1, runs):
                min_sum.add_product(block.mins.stretch(lanes)[part], x_sums[part])
        return block.scales.stretch(lanes) * x_scales

    with loop(*blocks) as number:
        _prefetch(weights[0] + ahead + number * step_bytes, count * step_bytes)
        for i, row in enumerate(weights):
            block = _for_dots(
                decode_block(layout, row + number * layout.block_bytes, count), layout
            )
            factors = [
                _run_scales(scale_input(block, x, number, of_input[i]), runs)
                for x, of_input in zip(inputs, min_sums, strict=True)
            ]
            for run in range(0, runs, together):
                part = range(run, run + together)
                codes = block.codes(part)
                for x, factor, of_input in zip(inputs, factors, sums, strict=True):
                    place = x + width * 4 + number * layout.block_weights + run * RUN
                    dots = dot_bytes(codes, _signed(place.load(np.int8, codes.lanes), block, part))
                    of_input[i].add_product(dots.astype(np.float32), factor(part))
    return [[*map(_net, *pair)] for pair in zip(sums, min_sums, strict=True)]


def _for_dots(block: Block, layout: Format) -> Block:
    """Give a block the codes that `dot_bytes` takes, and mins that make up for their zero."""
    if VNNI and block.codes(range(1)).dtype == np.int8:
        return Block(
            lambda runs: block.codes(runs).view(np.uint8) ^ 128, block.scales, block.scales * 128
        )
    return block._replace(mins=block.scales * layout.zero) if layout.zero else block


def _net(products: Variable, mins: Variable) -> Value:
    plus, minus = products.get(), mins.get()
    if plus.lanes > 8:
        plus = plus[:8] + plus[8:]
    return plus - concat([minus, *[minus.like(0)] * (8 // minus.lanes - 1)])


def _signed(values: Value, block: Block, runs: range) -> Value:
    return (-values).where(block.negative(runs), values) if block.negative else values


def product(
    layout: Format,
    weights: Value,
    row_stride: Value,
    outputs: Value,
    width: Value,
    inputs: Value,
    rows: Value,
    out: Value,
    out_stride: Value,
) -> None:
    """out[r, o] = input r · row o of the weights, summed in the same order for any `rows`.

    `inputs` is a table of addresses. For a quantized format they must have had `round_input`.
    """
    tile = _float_tile if layout.is_float else _integer_tile
    several, single = (FLOAT_TILE, (FLOAT_TILE[0], 1)) if layout.is_float else ((1, 4), (2, 1))
    if layout.is_float:
        # The processor prefetches these faster by itself, except a KV page, which has gaps.
        ahead = (row_stride * outputs).where(row_stride > width * layout.block_bytes, 0)
    else:
        if DOT_BYTES == RUN:
            keep_to_256_bits(width.builder)
        ahead = row_stride + _PREFETCH_BYTES
        with loop(0, ahead, LINE_BYTES) as offset:  # what no earlier tile asks for
            (weights.as_address() + offset).prefetch()

    def multiply(first_row: Value, shape: tuple[int, int]) -> None:
        # A tile that hangs over an edge repeats the last row.
        numbers = [(first_row + i).at_most(rows - 1) for i in range(shape[1])]
        xs = [(inputs.as_address() + row * 8).load(np.int64).as_address() for row in numbers]
        # RAM must be read in order. Quantized neighbours are prefetched as one stream. A float
        # tile's rows lie far apart, each in its own: side by side, they came a third slower.
        apart = (outputs + (shape[0] - 1)) // shape[0]
        with loop(0, apart) as first:
            start, step = (first, apart) if layout.is_float else (first * shape[0], first.like(1))
            columns = [(start + step * i).at_most(outputs - 1) for i in range(shape[0])]
            ws = [weights.as_address() + column * row_stride for column in columns]
            for row, totals in zip(numbers, tile(layout, ws, xs, width, ahead), strict=True):
                for i, column in enumerate(columns):
                    (out.as_address() + row * out_stride + column * 4).store(totals.item(i))

    with loop(0, rows - 1, several[1]) as first_row:
        multiply(first_row, several)
    with when((rows - 1) // several[1] * several[1] + 2 > rows):
        multiply(rows - 1, single)


def widen(layout: Format, packed: Value, count: Value, out: Value) -> None:
    """Decode `count` consecutive weights to float32."""
    source, target = packed.as_address(), out.as_address()
    if layout.is_float:
        whole = count & -RUN
        for first, stop, step in ((count.like(0), whole, RUN), (whole, count, 1)):
            with loop(first, stop, step) as index:
                weights = source + index * layout.block_bytes
                _prefetch(weights + _PREFETCH_BYTES, step * layout.block_bytes)
                (target + index * 4).store(decode_floats(layout, weights, step))
        return
    with loop(0, count // layout.block_weights) as number:
        start = source + number * layout.block_bytes
        _prefetch(start + _PREFETCH_BYTES, layout.block_bytes)
        block = decode_block(layout, start)
        for run in range(layout.block_weights // RUN):
            lanes = (
                np.arange(run * RUN, (run + 1) * RUN) * block.scales.lanes // layout.block_weights
            )
            part = range(run, run + 1)
            codes = _signed(block.codes(part).view(np.int8) - layout.zero, block, part)
            weights_out = codes.astype(np.float32) * block.scales[lanes]
            if block.mins is not None:
                weights_out -= block.mins[lanes]
            (target + number * (4 * layout.block_weights) + run * RUN * 4).store(weights_out)


def blend(
    layout: Format,
    values: Value,
    row_stride: Value,
    count: Value,
    width: Value,
    shares: Value,
    share_stride: Value,
    rows: Value,
    out: Value,
) -> None:
    """out[r] += Σ shares[r, i] * row i of the values, which are in a float format."""
    size = layout.block_bytes
    ahead = row_stride * count  # the next KV page, if it follows this one
    with loop(0, rows, 2) as first:
        pair = [first, (first + 1).at_most(rows - 1)]
        for column, lanes in strips(width, 4 * FLOAT_LANES):
            places = [out.as_address() + (row * width + column) * 4 for row in pair]
            sums = [place.load(np.float32, lanes).variable() for place in places]
            with loop(0, count) as index:
                source = values.as_address() + index * row_stride + column * size
                _prefetch(source + ahead, lanes * size)
                value = decode_floats(layout, source, lanes)
                for row, total in zip(pair, sums, strict=True):
                    share = shares.as_address() + row * share_stride + index * 4
                    total.add_product(value, share.load(np.float32, 1).stretch(lanes))
            for place, total in zip(places, sums, strict=True):
                place.store(total.get())


_EMITTERS: dict[str, Callable[..., None]] = {"product": product, "widen": widen, "blend": blend}
_LAYOUTS = FORMATS | {INT8.name: INT8}


@intrinsic(prefer_literal=True)
def _expand(typing: Any, name: Any, format_name: Any, packed: Any) -> Any:
    emit, layout = _EMITTERS[name.literal_value], _LAYOUTS[format_name.literal_value]

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        arguments, count = Memory.at(builder, values[2]), len(inspect.signature(emit).parameters)
        emit(layout, *((arguments + 8 * i).load(np.int64) for i in range(count - 1)))

    return types.void(name, format_name, packed), generate


@cache
def _compiled(name: str, format_name: str) -> Any:
    def body(packed: Any) -> None:  # it closes over strings, which Numba's cache can compare
        _expand(name, format_name, packed)

    named = name_in_cache(body, f"{name}_{format_name}")
    return numba.cfunc(types.void(types.voidptr), cache=True)(named)


def routine(emit: Callable[..., None], format_name: str) -> int:
    """Return the address of `product`, `widen` or `blend` for a format, for `jit.call`."""
    return int(_compiled(emit.__name__, format_name).address)
