"""Routed experts for a batch of steps: each expert is read once for every 8 of its rows."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from stages.kernels.gpu.experts_many import HEADROOM, combine
from stages.kernels.gpu.intrinsics import await_inputs, silu, to_half
from stages.kernels.gpu.launch import Launcher
from stages.kernels.gpu.planes import grid_table
from stages.kernels.gpu.routing import Routing, expert_matrix
from stages.kernels.gpu.tiles import Cut, begin, finish, seats, tiling
from stages.kernels.gpu.warps import shared_buffer, sum_warps
from stages.kernels.operands import MoeWeights, Operand

_GATE_UP, _DOWN = Cut(4, 1, 32), Cut(1, 2, 80)


@triton.jit(do_not_specialize=["x_rows"])
def _multiply_members(
    x: tl.tensor,
    stacks: tl.tuple,
    places: tl.tensor,
    routing: tl.tuple,
    out: tl.tensor,
    grids: tl.tensor,
    x_rows: tl.int32,
    T: tl.constexpr,
    USED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """With two stacks, gate and up of the rows. With one, down of the pairs."""
    await_inputs(PDL)
    GATED: tl.constexpr = len(stacks) == 2
    expert, buffer = tl.program_id(1), shared_buffer(16 * T.threads)
    count, members = tl.load(routing[2] + expert), routing[3] + expert * x_rows
    tile, own, start = seats(T)
    row = (tl.program_id(0) * T.tiles + tile) * (8 if GATED else 16) + own
    a = expert_matrix(stacks[0], places, expert, T.side(0))
    b = expert_matrix(stacks[len(stacks) - 1], places, expert, T.side(1))
    weights = (a, b), (row, row if GATED else row + 8, start)
    for first in range(0, count, 8):
        source = tl.load(members + tl.minimum(first + own, count - 1)) // (USED if GATED else 1)
        wanted = [(start < 4) & (first + 2 * start + i < count) for i in (0, 1)]
        pairs = [tl.load(members + first + 2 * start + i, wanted[i], 0) for i in (0, 1)]
        fetched = begin(T, weights, None)
        (totals,) = finish(T, fetched, weights, None, (x + source * T.side(0).width,), grids)
        if T.warps > 1 and first > 0:
            tl.debug_barrier()  # until the buffer has been read
        totals = sum_warps(totals, buffer, T.warps)
        for i in tl.static_range(2):
            target = out + pairs[i] * T.rows + row
            if GATED:
                tl.store(target, to_half(silu(totals[i]) * totals[2 + i]), wanted[i])
            else:
                tl.store(target, to_half(totals[i] / HEADROOM), wanted[i])
                tl.store(target + 8, to_half(totals[2 + i] / HEADROOM), wanted[i])


def experts_grouped(
    launch: Launcher, x: Operand, routing: Routing, shared: Tensor | None, w: MoeWeights
) -> Tensor:
    """Return the routed experts' weighted sum, plus `shared`."""
    values, rows, used = x, len(x), w.spec.experts_used
    places = w.locate(rows, None, routing.counts) if w.locate else None
    steps = ((w.experts.gate, w.experts.up), _GATE_UP), ((w.experts.down,), _DOWN)
    for stacks, cut in steps:
        tiles = tiling(stacks[0], stacks[-1], cut)
        out = values.new_empty((rows, used, tiles.rows))
        tensors = values, tuple(stack.data for stack in stacks), places, routing, out
        grid = tiles.rows * len(stacks) // (16 * cut.tiles), w.spec.experts
        args = *tensors, grid_table(out.device), rows, tiles, used
        launch(_multiply_members, grid, *args, **cut.options())
        values = out
    return combine(launch, values, routing, shared)
