"""Routed experts for a few rows: each pair of a row and an expert reads the packed weights."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from stages.kernels.gpu.intrinsics import await_earlier, release_next, silu, to_half
from stages.kernels.gpu.launch import Launcher
from stages.kernels.gpu.mailbox import collect
from stages.kernels.gpu.planes import grid_table
from stages.kernels.gpu.routing import Routing, expert_matrix, is_placed
from stages.kernels.gpu.tiles import Cut, begin, finish, seats, tiling
from stages.kernels.gpu.warps import shared_buffer, sum_warps
from stages.kernels.operands import MoeWeights, Operand, Work

_GATE_UP, _DOWN = Cut(4, 1, 80), Cut(8, 1, 40)


@triton.jit
def _gate_up(
    x: tl.tensor,
    gates: tl.tensor,
    ups: tl.tensor,
    places: tl.tensor,
    routing: tl.tuple,
    out: tl.tensor,
    grids: tl.tensor,
    T: tl.constexpr,
    USED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # In this order, so that `_down` may read the routing as soon as it starts.
    await_earlier(PDL)
    release_next(PDL)
    first, pair = tl.program_id(0) * 8 * T.tiles, tl.program_id(1)
    expert, share = tl.load(routing[0] + pair), tl.load(routing[1] + pair)
    if places is not None and not is_placed(places, expert):
        return
    tile, own, start = seats(T)
    gate = expert_matrix(gates, places, expert, T.side(0))
    up = expert_matrix(ups, places, expert, T.side(1))
    row = first + 8 * tile + own
    weights = (gate, up), (row, row, start)
    fetched = begin(T, weights, None)
    inputs = x + pair // USED * T.side(0).width
    (totals,) = finish(T, fetched, weights, None, (inputs,), grids)
    gated, raised = sum_warps((totals[0], totals[2]), shared_buffer(8 * T.threads), T.warps)
    tl.store(out + pair * T.rows + row, to_half(silu(gated) * raised * share), start == 0)


@triton.jit
def _down(
    x: tl.tensor,
    downs: tl.tensor,
    places: tl.tensor,
    experts: tl.tensor,
    shared_x: tl.tensor,
    shared_down: tl.tensor,
    out: tl.tensor,
    grids: tl.tensor,
    T: tl.constexpr,
    SHARED: tl.constexpr,
    USED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A row's experts lie side by side as one wide matrix, so one sum covers them all."""
    release_next(PDL)
    first, x_row = tl.program_id(0) * 16 * T.tiles, tl.program_id(1)
    tile, own, start = seats(T)
    seat = first + 16 * tile + own, first + 16 * tile + own + 8, start
    chosen: tl.tuple = ()
    for step in tl.static_range(tl.constexpr(T.steps)):
        rank = tl.minimum((start + step * T.stride) // T.part_spans, USED - 1)
        chosen += (tl.load(experts + x_row * USED + rank),)
    matrices = [expert_matrix(downs, places, expert, T.side(0)) for expert in chosen]
    placed = None if places is None else [is_placed(places, expert) for expert in chosen]
    weights = (matrices if USED > 1 else (matrices[0], matrices[0])), seat
    if SHARED is not None:
        shared = (shared_down, shared_down), seat
        shared_fetched = begin(SHARED, shared, None)
    fetched = begin(T, weights, placed)
    first_sum = tl.zeros(own.shape, tl.float32)
    second_sum = first_sum
    if SHARED is not None:  # its input came with the routing
        inputs = shared_x + x_row * SHARED.side(0).width
        (totals,) = finish(SHARED, shared_fetched, shared, None, (inputs,), grids)
        first_sum, second_sum = totals[0], totals[2]
    await_earlier(PDL)
    (totals,) = finish(T, fetched, weights, placed, (x + x_row * USED * T.side(0).width,), grids)
    sums = first_sum + totals[0], second_sum + totals[2]
    sums = sum_warps(sums, shared_buffer(8 * T.threads), T.warps)
    for side in tl.static_range(2):
        tl.store(out + x_row * T.rows + seat[side], sums[side], start == 0)


def experts_few(
    launch: Launcher, x: Operand, routing: Routing, shared_x: Operand | None, w: MoeWeights
) -> Tensor:
    (rows, width), device = x.shape, x.device
    used, grids = w.spec.experts_used, grid_table(device)
    work = Work(x, routing.experts, routing.shares)
    places = w.locate(rows, routing.experts, None, work) if w.locate else None
    gate, up, down = w.experts.gate, w.experts.up, w.experts.down

    cut = _GATE_UP
    hidden = x.new_empty((rows, used * w.spec.expert_width))
    args = x, gate.data, up.data, places, routing, hidden, grids
    grid = w.spec.expert_width // (8 * cut.tiles), rows * used
    constants = tiling(gate, up, cut), used
    launch(_gate_up, grid, *args, *constants, **cut.options())

    cut = _DOWN
    out = torch.empty((rows, width), device=device)
    shared_down = w.shared.down if w.shared else None
    shared = shared_x, shared_down.data if shared_down else None
    tensors = hidden, down.data, places, routing.experts, *shared, out, grids
    tilings = tiling(down, down, cut, used), shared_down and tiling(shared_down, shared_down, cut)
    launch(_down, (width // (16 * cut.tiles), rows), *tensors, *tilings, used, **cut.options())
    if w.mailbox:
        collect(launch, w.mailbox, out)
    return out
