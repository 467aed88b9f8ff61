"""Products of dense matrices."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from stages.batch import PACKED_ROWS
from stages.kernels.gpu.intrinsics import await_earlier, release_next, store_float
from stages.kernels.gpu.launch import Launcher
from stages.kernels.gpu.placing import widen
from stages.kernels.gpu.planes import grid_table
from stages.kernels.gpu.tiles import Cut, Tiling, begin, finish, seats, tiling
from stages.kernels.gpu.warps import shared_buffer, sum_warps
from stages.kernels.operands import Matrix, Operand

_WIDENED_WEIGHTS = 1 << 26  # more, such as a head's, are taken a run of rows at a time


class _Plan:
    """Several matrices in one launch: each takes a range of the programs and of the columns."""

    def __init__(self, tilings: tuple[Tiling, ...]) -> None:
        self.count, self._tilings = len(tilings), tilings
        self._counts = [triton.cdiv(each.rows, 16 * each.tiles) for each in tilings]
        self.programs = sum(self._counts)
        self._columns = [0, *accumulate(each.rows for each in tilings)]
        # Those with the most steps start first.
        order = sorted(range(self.count), key=lambda index: -tilings[index].steps)
        self._firsts = dict(
            zip(order, accumulate((self._counts[i] for i in order), initial=0), strict=False)
        )

    def __repr__(self) -> str:
        return "_".join(map(repr, self._tilings))

    def tiling(self, index: int) -> Tiling:
        return self._tilings[index]

    def first_program(self, index: int) -> int:
        return self._firsts[index]

    def end_program(self, index: int) -> int:
        return self._firsts[index] + self._counts[index]

    def first_column(self, index: int) -> int:
        return self._columns[index]


_plan = cache(_Plan)


@triton.jit
def _project_tiles(
    x: tl.tensor,
    matrix: tl.tensor,
    out: tl.tensor,
    grids: tl.tensor,
    x_rows: tl.tensor,
    program: tl.tensor,
    buffer: tl.tensor,
    T: tl.constexpr,
    STRIDE: tl.constexpr,
    GROUPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    first_input, first, split = (
        tl.program_id(0) * 8 * GROUPS,
        program * 16 * T.tiles,
        tl.program_id(2),
    )
    tile, own, start = seats(T)
    row = first + 16 * tile + own
    rows = tl.minimum(row, T.rows - 1), tl.minimum(row + 8, T.rows - 1)
    weights = (matrix, matrix), (rows[0], rows[1], split * T.spans + start)
    fetched = begin(T, weights, None)
    await_earlier(PDL)
    inputs: tl.tuple = ()
    for group in tl.static_range(GROUPS):
        inputs += (x + tl.minimum(first_input + 8 * group + own, x_rows - 1) * T.side(0).width,)
    totals = finish(T, fetched, weights, None, inputs, grids)
    for group in tl.static_range(GROUPS):
        summed = sum_warps(totals[group], buffer + group * 16 * T.threads, T.warps)
        for i in tl.static_range(4):
            x_row, column = first_input + 8 * group + 2 * start + i % 2, row + i // 2 * 8
            wanted = (start < 4) & (x_row < x_rows) & (column < T.rows)
            store_float(out + (split * x_rows + x_row) * STRIDE + column, summed[i], wanted)


@triton.jit(do_not_specialize=["x_rows"])
def _project(
    x: tl.tensor,
    matrices: tl.tuple,
    out: tl.tensor,
    grids: tl.tensor,
    x_rows: tl.int32,
    PLAN: tl.constexpr,
    GROUPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    program, buffer = tl.program_id(1), shared_buffer(16 * GROUPS * PLAN.tiling(0).threads)
    for i in tl.static_range(tl.constexpr(PLAN.count)):
        if (program >= PLAN.first_program(i)) & (program < PLAN.end_program(i)):
            _project_tiles(
                x,
                matrices[i],
                out + PLAN.first_column(i),
                grids,
                x_rows,
                program - PLAN.first_program(i),
                buffer,
                PLAN.tiling(i),
                PLAN.first_column(PLAN.count),
                GROUPS,
                PDL,
            )


def is_packed(rows: int) -> bool:
    return rows <= PACKED_ROWS


def project_few(
    launch: Launcher, x: Operand, matrices: Sequence[Matrix], splits: int = 1
) -> Tensor:
    """Multiply on the packed weights. Returns [splits * rows, columns], yet to be added up."""
    rows, device = len(x), x.device
    height = sum(matrix.shape[0] for matrix in matrices)
    groups = 1 if rows <= 16 else 4
    # Few tiles take more warps each, and must leave room for two programs on a multiprocessor.
    cut = Cut(4 if height > 4096 else 8, 1, 80, 128 if groups == 1 else None, splits)
    plan = _plan(tuple(tiling(matrix, matrix, cut) for matrix in matrices))
    out = torch.empty((splits * rows, height), device=device)
    args = x, tuple(matrix.data for matrix in matrices), out, grid_table(device), rows
    grid = triton.cdiv(rows, 8 * groups), plan.programs, splits
    launch(_project, grid, *args, plan, groups, **cut.options())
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
        return _product(x, widened(launch, matrices))[:, :height]
    parts = []
    for matrix in matrices:
        rows = torch.arange(matrix.shape[0], dtype=torch.int32, device=x.device)
        for run in rows.split(_WIDENED_WEIGHTS // width // 16 * 16):
            wide = widen(launch, matrix, x.new_empty((len(run), width)), run)
            parts.append(_product(x, wide))
    return torch.cat(parts, dim=1)


def _product(x: Tensor, wide: Tensor) -> Tensor:
    if not wide.is_cuda:  # Triton's interpreter
        return x.float() @ wide.float().T
    return torch.mm(x, wide.T, out_dtype=torch.float32)
