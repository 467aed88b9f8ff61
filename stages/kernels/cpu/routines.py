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
from stages.kernels.cpu.instructions import FLOAT_LANES, FLOAT_TILE, dot_bytes
from stages.kernels.cpu.jit import inline, name_in_cache
from stages.kernels.cpu.vectors import Memory, Value, Variable, concat, constant, loop, when
from stages.weights.formats import FORMATS, Format

LINE_BYTES = 64
_PREFETCH_BYTES = 4096
_GROUP = 16  # the fewest weights that share a scale


def _input_parts(row: Memory, width: Value) -> tuple[Memory, Memory, Memory]:
    """After an input row's floats come its int8 codes, then a scale and a sum for each group."""
    codes = row + width * 4
    scales = codes + width
    return codes, scales, scales + width // _GROUP * 4


@inline
def round_input(row: Value, width: Value) -> None:
    """Write the 8-bit form of a row of floats, with a scale for every 32, in 1.5·width bytes."""
    floats = row.as_address()
    codes, scales, sums = _input_parts(floats, width)
    with loop(0, width // RUN) as run:
        x = (floats + run * (4 * RUN)).load(np.float32, RUN)
        scale = x.math("fabs").fold(1, Value.at_least).at_least(1e-30) / 127
        rounded = (x * (scale.like(1) / scale).stretch(RUN)).math("rint")
        (codes + run * RUN).store(rounded.astype(np.int32).astype(np.int8))
        (scales + run * 8).store(scale.stretch(2))
        (sums + run * 8).store(rounded.fold(2) * scale.stretch(2))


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
    with loop(0, whole, RUN) as column:
        for row in weights:
            _prefetch(row + ahead + column * size, RUN * size)
        for offset in range(0, RUN, FLOAT_LANES):
            accumulate(sums, column, offset, FLOAT_LANES)
    totals = [_totals(of_input).variable() for of_input in sums]
    with loop(whole, width) as column:
        w = concat([decode_floats(layout, row + column * size, 1) for row in weights])
        for total, row in zip(totals, inputs, strict=True):
            total.add_product(w, (row + column * 4).load(np.float32, 1).stretch(w.lanes))
    return [total.get() for total in totals]


def _totals(sums: list[Variable]) -> Value:
    return concat([part.get() for part in sums]).fold(len(sums))


def _run_scales(scales: Value, runs: int) -> Callable[[int], Value]:
    """Spread a block's scales over the 8 sums that `dot_bytes` makes of each run."""
    if runs < 8:
        return lambda run: scales.stretch(8 * runs)[8 * run : 8 * run + 8]
    each, memory = scales.lanes // runs, scales.spill()
    return lambda run: (memory + 4 * each * run).load(np.float32, each).stretch(8)


def _integer_tile(
    layout: Format, weights: list[Memory], inputs: list[Memory], width: Value, ahead: Value
) -> list[Value]:
    """The same as `_float_tile`, on the inputs' 8-bit form."""
    runs, groups = layout.block_weights // RUN, layout.block_weights // _GROUP
    sums = [_zeros(width, 8, len(weights)) for _ in inputs]
    lacks = [_zeros(width, min(groups, 8), len(weights)) for _ in inputs]
    parts = [_input_parts(row, width) for row in inputs]
    with loop(0, width // layout.block_weights) as number:
        for i, row in enumerate(weights):
            start = row + number * layout.block_bytes
            _prefetch(start + ahead, layout.block_bytes)
            block = decode_block(layout, start)
            mins = block.scales * layout.zero if layout.zero else block.mins
            lanes = max(block.scales.lanes, runs)
            factors = []
            for (_, x_scales, x_sums), lack in zip(parts, lacks, strict=True):
                x_scale = (x_scales + number * (4 * groups)).load(np.float32, groups)
                factors.append(
                    _run_scales(block.scales.stretch(lanes) * x_scale.stretch(lanes), runs)
                )
                if mins is not None:
                    x_sum = (x_sums + number * (4 * groups)).load(np.float32, groups)
                    for first in range(0, groups, 8):
                        lanes8 = slice(first, first + 8)
                        lack[i].add_product(mins.stretch(groups)[lanes8], x_sum[lanes8])
            for run in range(runs):
                codes = block.codes(run)
                for (x_codes, _, _), factor, of_input in zip(parts, factors, sums, strict=True):
                    x = (x_codes + number * layout.block_weights + run * RUN).load(np.int8, RUN)
                    dots = dot_bytes(codes, _signed(x, block, run))
                    of_input[i].add_product(dots.astype(np.float32), factor(run))
    return [_totals(plus) - _totals(minus) for plus, minus in zip(sums, lacks, strict=True)]


def _signed(values: Value, block: Block, run: int) -> Value:
    return (-values).where(block.negative(run), values) if block.negative else values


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
    read_bytes = width // layout.block_weights * layout.block_bytes
    ahead = (width.like(_PREFETCH_BYTES) // read_bytes).at_least(single[0]) * row_stride

    def multiply(first_row: Value, shape: tuple[int, int]) -> None:
        # A tile that hangs over an edge repeats the last row.
        numbers = [(first_row + i).at_most(rows - 1) for i in range(shape[1])]
        xs = [(inputs.as_address() + row * 8).load(np.int64).as_address() for row in numbers]
        with loop(0, outputs, shape[0]) as first:
            columns = [(first + i).at_most(outputs - 1) for i in range(shape[0])]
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
        for start, stop, lanes in ((count.like(0), whole, RUN), (whole, count, 1)):
            with loop(start, stop, lanes) as index:
                weights = source + index * layout.block_bytes
                _prefetch(weights + _PREFETCH_BYTES, lanes * layout.block_bytes)
                (target + index * 4).store(decode_floats(layout, weights, lanes))
        return
    with loop(0, count // layout.block_weights) as number:
        start = source + number * layout.block_bytes
        _prefetch(start + _PREFETCH_BYTES, layout.block_bytes)
        block = decode_block(layout, start)
        for run in range(layout.block_weights // RUN):
            lanes = (
                np.arange(run * RUN, (run + 1) * RUN) * block.scales.lanes // layout.block_weights
            )
            codes = _signed(block.codes(run).view(np.int8) - layout.zero, block, run)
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
    size, strip = layout.block_bytes, 4 * FLOAT_LANES
    ahead = (width.like(_PREFETCH_BYTES) // (width * size) + 1) * row_stride
    whole = width & -strip
    passes = ((width.like(0), whole, strip), (whole, width & -8, 8), (width & -8, width, 1))
    with loop(0, rows, 2) as first:
        pair = [first, (first + 1).at_most(rows - 1)]
        for start, stop, lanes in passes:
            with loop(start, stop, lanes) as column:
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
