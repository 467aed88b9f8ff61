"""Routed experts for a few rows: each pair of a row and an expert reads the packed weights."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from stages.kernels.gpu.decode import decode, fetch
from stages.kernels.gpu.intrinsics import (
    await_inputs,
    issue_loads,
    prefetch,
    release_next,
    silu,
    sum_lanes,
)
from stages.kernels.gpu.launch import Launcher
from stages.kernels.gpu.mailbox import collect
from stages.kernels.gpu.operand import dot_unit, empty_operand, store_operand
from stages.kernels.gpu.planes import grid_table
from stages.kernels.gpu.project import dot_row, fetch_row, lanes_for, load_row, tiling
from stages.kernels.gpu.routing import Routing, expert_matrix, is_placed
from stages.kernels.operands import MoeWeights, Operand, Work

_LINE_BYTES = tl.constexpr(64)


@triton.jit
def _gate_up(
    x: tl.tuple,
    gates: tl.tensor,
    ups: tl.tensor,
    downs: tl.tensor,
    places: tl.tensor,
    routing: tl.tuple,
    out: tl.tuple,
    grids: tl.tensor,
    GATE: tl.constexpr,
    UP: tl.constexpr,
    DOWN: tl.constexpr,
    USED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program makes 16 of a pair's activations, the fewest that share a scale."""
    await_inputs(PDL)
    first, pair = tl.program_id(0) * 16, tl.program_id(1)
    experts, shares = routing
    expert, share = tl.load(experts + pair), tl.load(shares + pair)
    if places is not None and not is_placed(places, expert):
        return
    thread = tl.arange(0, 16 * GATE.lanes)
    lane, row = thread % GATE.lanes, first + thread // GATE.lanes
    gate_row = fetch_row(GATE, expert_matrix(gates, places, expert, GATE), row, lane)
    up_row = fetch_row(UP, expert_matrix(ups, places, expert, UP), row, lane)
    # The memory bus would idle while these are decoded, so call the next kernel's weights too.
    down, own = expert_matrix(downs, places, expert, DOWN), first * GATE.lanes + thread
    for start in range(0, DOWN.nbytes, GATE.rows * GATE.lanes * _LINE_BYTES):
        prefetch(down + tl.minimum(start + own * _LINE_BYTES, DOWN.nbytes - 1))
    issue_loads()
    gate = dot_row(GATE, gate_row, x, pair // USED, lane, grids)
    up = dot_row(UP, up_row, x, pair // USED, lane, grids)
    gate, up = sum_lanes(gate, GATE.lanes), sum_lanes(up, GATE.lanes)
    store_operand(out, pair * GATE.rows + first, silu(gate) * up * share, 16)


@triton.jit
def _down(
    x: tl.tuple,
    downs: tl.tensor,
    places: tl.tensor,
    experts: tl.tensor,
    shared_x: tl.tuple,
    shared_down: tl.tensor,
    out: tl.tensor,
    grids: tl.tensor,
    T: tl.constexpr,
    SHARED: tl.constexpr,
    USED: tl.constexpr,
    THREADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A row's experts lie side by side as one wide matrix, so one sum covers them all."""
    release_next(PDL)
    ROWS: tl.constexpr = THREADS // T.lanes
    UNITS: tl.constexpr = USED * T.units
    STEPS: tl.constexpr = (UNITS + T.lanes - 1) // T.lanes
    first, x_row = tl.program_id(0) * ROWS, tl.program_id(1)
    thread = tl.arange(0, THREADS)
    lane, row = thread % T.lanes, tl.minimum(first + thread // T.lanes, T.rows - 1)
    if SHARED is not None:
        shared_row = load_row(SHARED, shared_down, row, lane, grids)
    await_inputs(PDL)
    spots: tl.tuple = ()
    for step in tl.static_range(STEPS):
        spots += (tl.minimum(lane + step * T.lanes, UNITS - 1),)
    chosen = [tl.load(experts + x_row * USED + spot // T.units) for spot in spots]
    matrices = [expert_matrix(downs, places, expert, T) for expert in chosen]
    units = [row * T.units + spot % T.units for spot in spots]
    raws: tl.tuple = ()
    for step in tl.static_range(STEPS):
        raws += (fetch(T.codec(), matrices[step], T.blocks, units[step]),)
    issue_loads()
    total = tl.zeros(thread.shape, tl.float32)
    if SHARED is not None:
        total = dot_row(SHARED, shared_row, shared_x, x_row, lane, None)
    for step in tl.static_range(STEPS):
        decoded = decode(T.codec(), raws[step], units[step], grids)
        part = dot_unit(T.codec(), decoded, x, x_row * UNITS + spots[step])
        ours = (lane + step * T.lanes < UNITS) & is_placed(places, chosen[step])
        total += tl.where(ours, part, 0.0)
    column = first + tl.arange(0, ROWS)
    tl.store(out + x_row * T.rows + column, sum_lanes(total, T.lanes), column < T.rows)


def experts_few(
    launch: Launcher, x: Operand, routing: Routing, shared_x: Operand | None, w: MoeWeights
) -> Tensor:
    (rows, width), device = x.values.shape, x.values.device
    used, grids = w.spec.experts_used, grid_table(device)
    work = Work(x.values, routing.experts, routing.shares)
    places = w.locate(rows, routing.experts, None, work) if w.locate else None

    lanes = min(max(tiling(w.experts.gate).lanes, 2), 32)
    gate, up = tiling(w.experts.gate, lanes), tiling(w.experts.up, lanes)
    hidden = empty_operand(rows, used * gate.rows, device)
    stacks = w.experts.gate.data, w.experts.up.data, w.experts.down.data
    args = x, *stacks, places, routing, hidden, grids, gate, up, tiling(w.experts.down), used
    launch(_gate_up, (gate.rows // 16, rows * used), *args, num_warps=lanes // 2)

    lanes = lanes_for(used * tiling(w.experts.down).units)
    threads = max(lanes, 128)
    out = torch.empty((rows, width), device=device)
    shared, shared_down = None, None
    if w.shared:
        shared, shared_down = tiling(w.shared.down, lanes), w.shared.down.data
    tensors = hidden, stacks[2], places, routing.experts, shared_x, shared_down, out, grids
    constants = tiling(w.experts.down, lanes), shared, used, threads
    grid = triton.cdiv(width * lanes, threads), rows
    launch(_down, grid, *tensors, *constants, num_warps=threads // 32)
    if w.mailbox:
        collect(launch, w.mailbox, out)
    return out
