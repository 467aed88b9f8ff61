"""Picks each row's experts. The shared expert's activation rides in the same launch."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stages.experts import arena
from stages.kernels.gpu.intrinsics import await_inputs, silu
from stages.kernels.gpu.launch import Launcher
from stages.kernels.gpu.operand import empty_operand, is_few, store_operand
from stages.kernels.operands import Operand
from stages.weights.spec import MoeSpec

GRANULE_BYTES = tl.constexpr(arena.GRANULE_BYTES)
_COLUMNS = tl.constexpr(256)  # of one activation program


class Routing(NamedTuple):
    """A pair is a row and one of its experts, numbered `row * used + rank`."""

    experts: Tensor  # int32 [pairs]
    shares: Tensor  # [pairs]
    # For many rows, the pairs by expert, in any order: int32 [experts] and [experts, rows].
    counts: Tensor | None
    members: Tensor | None


@triton.jit
def expert_matrix(
    stack: tl.tensor, places: tl.tensor, expert: tl.tensor, T: tl.constexpr
) -> tl.tensor:
    """Point to an expert's matrix: in a whole stack, or with `places` in the expert cache."""
    if places is None:
        offset = expert.to(tl.int64) * T.nbytes
    else:
        offset = tl.maximum(tl.load(places + expert), 0).to(tl.int64) * GRANULE_BYTES
    return stack + offset


@triton.jit
def is_placed(places: tl.tensor, expert: tl.tensor) -> tl.tensor:
    """An expert without a place in the cache is computed by the CPU."""
    return expert >= 0 if places is None else tl.load(places + expert) >= 0


@triton.jit
def _activate(
    gate: tl.tensor, out: tl.tensor, part: tl.tensor, gain: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Write a part of silu(gate) * up for the program's row; up lies right after gate."""
    first = part * _COLUMNS
    column = first + tl.arange(0, _COLUMNS)
    inside = column < WIDTH
    x = silu(tl.load(gate + column, inside, 0.0)) * tl.load(gate + WIDTH + column, inside, 0.0)
    store_operand(out, tl.program_id(0) * WIDTH + first, x * gain, WIDTH - first)


@triton.jit
def _swiglu(
    projected: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    _activate(projected + row * STRIDE, out, tl.program_id(1), 1.0, WIDTH)


def swiglu(launch: Launcher, projected: Tensor) -> Operand:
    rows, width = len(projected), projected.shape[1] // 2
    out = empty_operand(rows, width, projected.device)
    grid = rows, triton.cdiv(width, _COLUMNS.value)
    launch(_swiglu, grid, projected, out, projected.stride(0), width, num_warps=1)
    return out


@triton.jit
def _choose(logits: tl.tensor, routing: tl.tuple, SPEC: tl.constexpr) -> None:
    expert = tl.arange(0, triton.next_power_of_2(SPEC.experts))
    rank = tl.arange(0, triton.next_power_of_2(SPEC.experts_used))
    # As integers that sort like the floats, a warp finds their maximum in one instruction.
    bits = tl.load(logits + expert, expert < SPEC.experts, 0.0).to(tl.int32, bitcast=True)
    keys = tl.where(expert < SPEC.experts, bits ^ ((bits >> 31) & 0x7FFFFFFF), -0x80000000)
    chosen, best_keys = tl.zeros_like(rank), tl.zeros_like(rank)
    for i in tl.static_range(tl.constexpr(SPEC.experts_used)):
        best = tl.max(keys, 0)
        winner = tl.min(tl.where(keys == best, expert, SPEC.experts - 1), 0)
        keys = tl.where(expert == winner, -0x80000000, keys)
        chosen = tl.where(rank == i, winner, chosen)
        best_keys = tl.where(rank == i, best, best_keys)
    used = rank < SPEC.experts_used
    top = (best_keys ^ ((best_keys >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
    top = tl.where(used, top, float("-inf"))
    shares = tl.exp(top - tl.max(top, 0))
    pair = tl.program_id(0) * SPEC.experts_used + rank
    tl.store(routing[0] + pair, chosen, used)
    tl.store(routing[1] + pair, shares / tl.sum(shares, 0), used)
    if len(routing) > 2:
        _, _, counts, members = routing
        place = tl.atomic_add(counts + chosen, 1, used, sem="relaxed")
        tl.store(members + chosen * tl.num_programs(0) + place, pair, used)


@triton.jit
def _route(
    projected: tl.tensor,
    routing: tl.tuple,
    shared: tl.tensor,
    STRIDE: tl.constexpr,
    SPEC: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row, part = projected + tl.program_id(0) * STRIDE, tl.program_id(1)
    if part == 0:
        _choose(row + 2 * SPEC.shared_width, routing, SPEC)
    elif shared is not None:
        gain = tl.sigmoid(tl.load(row + 2 * SPEC.shared_width + SPEC.experts))
        _activate(row, shared, part - 1, gain, SPEC.shared_width)


def route(launch: Launcher, projected: Tensor, spec: MoeSpec) -> tuple[Routing, Operand | None]:
    """Take the columns [shared gate, shared up, router, shared expert's weight].

    Returns the routing, and the input of the shared expert's down projection, already weighted.
    """
    rows, device = len(projected), projected.device
    experts = torch.empty(rows * spec.experts_used, dtype=torch.int32, device=device)
    routing = Routing(experts, torch.empty(len(experts), device=device), None, None)
    if not is_few(rows):
        counts, members = experts.new_zeros(spec.experts), experts.new_empty((spec.experts, rows))
        routing = routing._replace(counts=counts, members=members)
    shared = empty_operand(rows, spec.shared_width, device) if spec.shared_width else None
    grid = rows, 1 + triton.cdiv(spec.shared_width, _COLUMNS.value)
    launch(_route, grid, projected, routing, shared, projected.stride(0), spec, num_warps=1)
    return routing, shared
