"""Multiplies packed weights by a few rows, on the tensor cores, decoding in registers.

A warp takes a tile of 16 rows, as two sides of 8, and each of a row's 4 threads takes a unit at a
step. Several warps may share a tile's steps. Inputs are the product's columns, which do not mix,
so an input's result does not depend on how many there are.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl

from stages.kernels.gpu.decode import decode, fetch, to_halves
from stages.kernels.gpu.intrinsics import issue_loads, load_bytes
from stages.kernels.gpu.planes import Stored, stored, weave
from stages.kernels.gpu.warps import is_warp_below, multiply_tile
from stages.kernels.operands import Matrix


class Cut(NamedTuple):
    """How a program's warps are laid over the weights."""

    warps: int  # that share a tile
    tiles: int
    registers: int  # of each thread, for weights that are on their way
    most_registers: int | None = None  # in all, so that enough programs run at once
    splits: int = 1  # programs that share a tile's width

    def options(self) -> dict[str, int | None]:
        warps = self.warps * self.tiles
        return {"num_warps": warps, "num_stages": 1, "maxnreg": self.most_registers}


class Tiling:
    """The steps of a tile, whose width is that of `parts` matrices side by side."""

    def __init__(self, sides: tuple[Stored, Stored], cut: Cut, parts: int) -> None:
        self._sides, self._cut, self.parts = sides, cut, parts
        self.warps, self.tiles = cut.warps, cut.tiles
        self.threads, self.rows = 32 * cut.warps * cut.tiles, sides[0].rows
        self.span = max(side.codec().unit_weights for side in sides)  # of a thread's step
        self.part_spans = sides[0].width // self.span
        self.spans = parts * self.part_spans // cut.splits
        self.stride = 4 * cut.warps
        self.steps = triton.cdiv(self.spans, self.stride)
        self.last_spans = self.spans - (self.steps - 1) * self.stride
        registers = sum(self.units(i) * side.codec().unit_words for i, side in enumerate(sides))
        self.ahead = min(max(cut.registers // registers, 1), self.steps)

    def __repr__(self) -> str:
        return "_".join(map(repr, (*self._sides, *self._cut, self.parts)))

    def side(self, index: int) -> Stored:
        return self._sides[index]

    def units(self, side: int) -> int:
        """Return a thread's units in a step. Floats keep pace with a quantized other side."""
        return self.span // self._sides[side].codec().unit_weights


_tiling = cache(Tiling)


def tiling(a: Matrix, b: Matrix, cut: Cut, parts: int = 1) -> Tiling:
    return _tiling((stored(a), stored(b)), cut, parts)


@triton.jit
def seats(T: tl.constexpr) -> tl.tuple:
    """Return each thread's tile, its row among a side's 8, and the span that it starts at."""
    thread = tl.arange(0, T.threads).to(tl.uint32)
    return thread // (32 * T.warps), thread // 4 % 8, thread // 32 % T.warps * 4 + thread % 4


@triton.jit
def _masks(T: tl.constexpr, step: tl.constexpr, placed: tl.tuple) -> tl.tuple:
    masks = () if placed is None else (placed[step],)
    if step == T.steps - 1 and T.last_spans < T.stride:
        masks += (seats(T)[2] < T.last_spans,)
    return masks


# `passed` counts the spans of the earlier steps. It is no constexpr, or Triton would take seconds
# to translate each function again for every step; the assembler still sees a constant.


@triton.jit
def _unit_at(
    T: tl.constexpr, S: tl.constexpr, row: tl.tensor, start: tl.tensor, passed: tl.tensor
) -> tl.tuple:
    """Return a thread's first unit of a step, as a tensor and a constant to add."""
    UNITS: tl.constexpr = T.span // S.codec().unit_weights
    GROUP: tl.constexpr = S.codec().group_units
    if T.parts > 1 or T.stride * UNITS % GROUP:
        start, passed = start + passed, passed * 0
    if T.parts > 1:
        start %= T.part_spans
    return weave(row, start * UNITS, S.units, S.woven_rows, GROUP), passed * UNITS * S.woven_rows


@triton.jit
def _fetch_side(
    T: tl.constexpr,
    S: tl.constexpr,
    matrix: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    passed: tl.tensor,
    masks: tl.tuple,
) -> tl.tuple:
    unit, later = _unit_at(T, S, row, start, passed)
    raws: tl.tuple = ()
    for i in tl.static_range(T.span // S.codec().unit_weights):
        raws += (fetch(S.codec(), matrix, S.blocks, unit, later + i, masks),)
    return raws


@triton.jit
def _decode_side(
    T: tl.constexpr,
    S: tl.constexpr,
    raws: tl.tuple,
    row: tl.tensor,
    start: tl.tensor,
    passed: tl.tensor,
    grids: tl.tensor,
) -> tl.tuple:
    C: tl.constexpr = S.codec()
    unit, later = _unit_at(T, S, row, start, passed)
    words: tl.tuple = ()
    for i in tl.static_range(len(raws)):
        words += to_halves(C, decode(C, raws[i], unit + later % C.block_units, grids))
    return words


@triton.jit
def _fetch_step(
    T: tl.constexpr, matrices: tl.tuple, seat: tl.tuple, passed: tl.tensor, masks: tl.tuple
) -> tl.tuple:
    a = _fetch_side(T, T.side(0), matrices[0], seat[0], seat[2], passed, masks)
    return a, _fetch_side(T, T.side(1), matrices[1], seat[1], seat[2], passed, masks)


@triton.jit
def _add_step(
    T: tl.constexpr,
    held: tl.tuple,
    seat: tl.tuple,
    passed: tl.tensor,
    masks: tl.tuple,
    inputs: tl.tuple,
    totals: tl.tuple,
    grids: tl.tensor,
) -> tl.tuple:
    a = _decode_side(T, T.side(0), held[0], seat[0], seat[2], passed, grids)
    b = _decode_side(T, T.side(1), held[1], seat[1], seat[2], passed, grids)
    added: tl.tuple = ()
    for i in tl.static_range(len(inputs)):
        x = load_bytes(inputs[i] + seat[2] * T.span + passed * T.span, 2 * T.span, masks)
        added += (multiply_tile(a, b, x, totals[i]),)
    return added


@triton.jit
def _send_for(
    T: tl.constexpr, weights: tl.tuple, placed: tl.tuple, FIRST: tl.constexpr, END: tl.constexpr
) -> tl.tuple:
    matrices, seat = weights
    fetched: tl.tuple = ()
    for step in tl.static_range(FIRST, END):
        sides = (matrices[step], matrices[step]) if T.parts > 1 else matrices
        masks = _masks(T, step, placed) if placed is not None or step == T.steps - 1 else ()
        fetched += (_fetch_step(T, sides, seat, tl.cast(step * T.stride, tl.int32), masks),)
    issue_loads()
    return fetched


@triton.jit
def begin(T: tl.constexpr, weights: tl.tuple, placed: tl.tuple) -> tl.tuple:
    """Send for the first steps' weights.

    `weights` holds the sides' matrices (with several parts, each step's), and then the thread's row
    in each side and its first span. Steps that are not `placed` count as zeros.
    """
    return _send_for(T, weights, placed, 0, T.ahead)


@triton.jit
def finish(
    T: tl.constexpr,
    fetched: tl.tuple,
    weights: tl.tuple,
    placed: tl.tuple,
    inputs: tl.tuple,
    grids: tl.tensor,
) -> tl.tuple:
    """Return a warp's `multiply_tile` totals for each of `inputs`: a thread's row of x."""
    seat = weights[1]
    zero = tl.zeros(seat[2].shape, tl.float32)
    totals: tl.tuple = [(zero, zero, zero, zero) for _ in inputs]
    for step in tl.static_range(tl.constexpr(T.steps)):
        masks = _masks(T, step, placed) if placed is not None or step == T.steps - 1 else ()
        passed = tl.cast(step * T.stride, tl.int32)
        if (
            step < T.steps - 1
            or T.last_spans > T.stride - 4
            or is_warp_below((T.last_spans + 3) // 4, T.warps)
        ):
            totals = _add_step(T, fetched[step], seat, passed, masks, inputs, totals, grids)
        if step + T.ahead < T.steps:
            fetched += _send_for(T, weights, placed, step + T.ahead, step + T.ahead + 1)
    return totals
