"""Products of dense matrices."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from stages.kernels.gpu.decode import decode, fetch
from stages.kernels.gpu.intrinsics import await_inputs, issue_loads, release_next, silu, sum_lanes
from stages.kernels.gpu.launch import Launcher
from stages.kernels.gpu.operand import dot_unit
from stages.kernels.gpu.placing import widen
from stages.kernels.gpu.planes import CODECS, Codec, grid_table
from stages.kernels.operands import Matrix, Operand
from stages.weights.formats import padded_blocks

_WIDENED_WEIGHTS = 1 << 26  # more, such as a head's, are taken a run of rows at a time


class Tiling:
    """How threads share a matrix: `lanes` of them take a row, `steps` units each."""

    def __init__(self, format_name: str, shape: tuple[int, ...], lanes: int) -> None:
        self._codec = codec = CODECS[format_name]
        self.rows, self.blocks = shape[-2], padded_blocks(codec.layout, shape)
        self.nbytes = self.blocks * codec.block_bytes
        self.units = shape[-1] // codec.unit_weights
        self.lanes = lanes or lanes_for(self.units)
        self.steps = triton.cdiv(self.units, self.lanes)

    def __repr__(self) -> str:  # part of Triton's cache key
        return f"{self._codec}_{self.rows}x{self.units}_by{self.lanes}"

    def codec(self) -> Codec:  # Triton passes on a method's result, but no attribute, as a constant
        return self._codec


def lanes_for(units: int) -> int:
    """Five units a thread keep enough loads in flight and still fit its registers."""
    return min(triton.next_power_of_2(triton.cdiv(units, 5)), 256)


_tiling = cache(Tiling)


def tiling(matrix: Matrix, lanes: int = 0) -> Tiling:
    return _tiling(matrix.format.name, matrix.shape, lanes)


@triton.jit
def _lane_unit(T: tl.constexpr, row: tl.tensor, lane: tl.tensor, step: tl.constexpr) -> tl.tensor:
    """A lane past the row's end reads its last unit again."""
    unit = lane + step * T.lanes
    if (step + 1) * T.lanes > T.units:
        unit = tl.minimum(unit, T.units - 1)
    return row * T.units + unit


@triton.jit
def fetch_row(T: tl.constexpr, matrix: tl.tensor, row: tl.tensor, lane: tl.tensor) -> tl.tuple:
    raws: tl.tuple = ()
    for step in tl.static_range(tl.constexpr(T.steps)):
        raws += (fetch(T.codec(), matrix, T.blocks, _lane_unit(T, row, lane, step)),)
    return raws


@triton.jit
def load_row(
    T: tl.constexpr, matrix: tl.tensor, row: tl.tensor, lane: tl.tensor, grids: tl.tensor
) -> tl.tuple:
    """Return a lane's decoded units of a row. All loads are issued before any is awaited."""
    raws = fetch_row(T, matrix, row, lane)
    issue_loads()
    decoded: tl.tuple = ()
    for step in tl.static_range(len(raws)):
        decoded += (decode(T.codec(), raws[step], _lane_unit(T, row, lane, step), grids),)
    return decoded


@triton.jit
def dot_row(
    T: tl.constexpr,
    units: tl.tuple,
    x: tl.tuple,
    x_row: tl.tensor,
    lane: tl.tensor,
    grids: tl.tensor,
) -> tl.tensor:
    """Return a lane's share of the product of its row and row `x_row` of the operand.

    With `grids` the units are only fetched, and are decoded one by one to spare registers.
    """
    total = tl.zeros(lane.shape, tl.float32)
    for step in tl.static_range(len(units)):
        decoded = units[step]
        if grids is not None:
            decoded = decode(T.codec(), decoded, _lane_unit(T, 0, lane, step), grids)
        part = dot_unit(T.codec(), decoded, x, _lane_unit(T, x_row, lane, step))
        total += tl.where(lane + step * T.lanes < T.units, part, 0.0)
    return total


class _Plan:
    """Several matrices in one launch: each takes a range of the programs and of the columns."""

    def __init__(self, tilings: tuple[Tiling, ...]) -> None:
        self.count, self._tilings = len(tilings), tilings
        self.threads = max(128, *(each.lanes for each in tilings))
        programs = (triton.cdiv(each.rows * each.lanes, self.threads) for each in tilings)
        self._programs = [0, *accumulate(programs)]
        self._columns = [0, *accumulate(each.rows for each in tilings)]

    def __repr__(self) -> str:
        return "_".join(map(repr, self._tilings))

    def tiling(self, index: int) -> Tiling:
        return self._tilings[index]

    def first_program(self, index: int) -> int:
        return self._programs[index]

    def first_column(self, index: int) -> int:
        return self._columns[index]


_plan = cache(_Plan)


@triton.jit
def _project_rows(
    x: tl.tuple,
    matrix: tl.tensor,
    out: tl.tensor,
    grids: tl.tensor,
    x_rows: tl.tensor,
    program: tl.tensor,
    T: tl.constexpr,
    THREADS: tl.constexpr,
    STRIDE: tl.constexpr,
    SILU_GAIN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = THREADS // T.lanes
    thread = tl.arange(0, THREADS)
    lane, row = thread % T.lanes, tl.minimum(program * ROWS + thread // T.lanes, T.rows - 1)
    decoded = load_row(T, matrix, row, lane, grids)
    await_inputs(PDL)
    column = program * ROWS + tl.arange(0, ROWS)
    # One row at a time, so that a row's result does not depend on how many there are.
    for x_row in range(x_rows):
        total = sum_lanes(dot_row(T, decoded, x, x_row, lane, None), T.lanes)
        if SILU_GAIN is not None:
            total = silu(total * SILU_GAIN)
        tl.store(out + x_row * STRIDE + column, total, column < T.rows)


@triton.jit(do_not_specialize=["x_rows"])
def _project(
    x: tl.tuple,
    matrices: tl.tuple,
    out: tl.tensor,
    grids: tl.tensor,
    x_rows: tl.int32,
    PLAN: tl.constexpr,
    SILU_GAIN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    program = tl.program_id(0)
    for i in tl.static_range(tl.constexpr(PLAN.count)):
        if (program >= PLAN.first_program(i)) & (program < PLAN.first_program(i + 1)):
            _project_rows(
                x,
                matrices[i],
                out + PLAN.first_column(i),
                grids,
                x_rows,
                program - PLAN.first_program(i),
                PLAN.tiling(i),
                PLAN.threads,
                PLAN.first_column(PLAN.count),
                SILU_GAIN if i == 0 else None,
                PDL,
            )


def project_few(
    launch: Launcher, x: Operand, matrices: Sequence[Matrix], silu_gain: float | None = None
) -> Tensor:
    """Multiply on the packed weights. With `silu_gain`, the first product is then activated."""
    plan = _plan(tuple(map(tiling, matrices)))
    rows, device = len(x.values), x.values.device
    out = torch.empty((rows, plan.first_column(plan.count)), device=device)
    args = x, tuple(matrix.data for matrix in matrices), out, grid_table(device), rows
    grid = (plan.first_program(plan.count),)
    launch(_project, grid, *args, plan, silu_gain, num_warps=plan.threads // 32, num_stages=1)
    return out


def widened(launch: Launcher, matrices: Sequence[Matrix]) -> Tensor:
    """Return the matrices in float16, one under another, with unset rows up to a multiple of 16."""
    heights = [matrix.shape[0] for matrix in matrices]
    size = triton.cdiv(sum(heights), 16) * 16, matrices[0].shape[1]
    wide = torch.empty(size, dtype=torch.float16, device=matrices[0].data.device)
    for matrix, part in zip(matrices, wide[: sum(heights)].split(heights), strict=True):
        widen(launch, matrix, part)
    return wide


def project_many(launch: Launcher, x: Operand, matrices: Sequence[Matrix]) -> Tensor:
    """Multiply on the tensor cores. Widening costs about as much as 300 rows do."""
    height, width = sum(matrix.shape[0] for matrix in matrices), matrices[0].shape[1]
    if height * width <= _WIDENED_WEIGHTS:
        return _product(x.values, widened(launch, matrices))[:, :height]
    parts = []
    for matrix in matrices:
        rows = torch.arange(matrix.shape[0], dtype=torch.int32, device=x.values.device)
        for run in rows.split(_WIDENED_WEIGHTS // width // 16 * 16):
            wide = widen(launch, matrix, x.values.new_empty((len(run), width)), run)
            parts.append(_product(x.values, wide))
    return torch.cat(parts, dim=1)


def _product(x: Tensor, wide: Tensor) -> Tensor:
    if not wide.is_cuda:  # Triton's interpreter
        return x.float() @ wide.float().T
    return torch.mm(x, wide.T, out_dtype=torch.float32)
