"""Routed experts for many rows, on the tensor cores, decoding the packed weights in registers.

The weights are the product's left operand. A tensor core wants 2 neighbouring weights from each
of 4 threads in turn, but a thread decodes 32 neighbours. Since the order of a sum's terms is
free, the weights stay where they are and the activations are reordered instead, within each run
of 128: place 8j + 2c + i holds feature 32c + 2j + i.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from stages.kernels.gpu.decode import decode, fetch, to_halves
from stages.kernels.gpu.intrinsics import (
    await_inputs,
    issue_loads,
    silu,
    split_halves,
    stack,
    to_half,
)
from stages.kernels.gpu.launch import Launcher
from stages.kernels.gpu.planes import grid_table, stored, weave
from stages.kernels.gpu.routing import Routing, expert_matrix
from stages.kernels.gpu.warps import await_product
from stages.kernels.operands import MoeWeights, Operand

_RUN = tl.constexpr(128)
HEADROOM = tl.constexpr(16.0)  # experts' outputs pass through float16, divided by this


@triton.jit
def _feature_at(place: tl.tensor) -> tl.tensor:
    return (place & ~126) | ((place & 6) << 4) | ((place & 120) >> 2)


@triton.jit
def _find_tile(
    routing: tl.tuple, x_rows: tl.tensor, EXPERTS: tl.constexpr, PAIRS: tl.constexpr
) -> tl.tuple:
    """Return this program's expert (EXPERTS or more if it has no work), pairs, and their mask."""
    _, _, counts, members = routing
    index = tl.arange(0, triton.next_power_of_2(EXPERTS))
    tiles = tl.cdiv(tl.load(counts + index, index < EXPERTS, 0), PAIRS)
    passed = tl.cumsum(tiles, 0) <= tl.program_id(1)
    expert = tl.sum(passed.to(tl.int32), 0)
    place = (tl.program_id(1) - tl.sum(tl.where(passed, tiles, 0), 0)) * PAIRS + tl.arange(0, PAIRS)
    valid = place < tl.load(counts + expert, expert < EXPERTS, 0)
    return expert, tl.load(members + expert * x_rows + place, valid, 0), valid


@triton.jit
def _first_unit(T: tl.constexpr, row: tl.tensor, run: tl.tensor) -> tl.tensor:
    """Past the row's end a thread reads its last weights again, against zeros."""
    COUNT: tl.constexpr = 32 // T.codec().unit_weights
    part = run * 4 + tl.arange(0, row.shape[0]) % 4
    unit = tl.minimum(part * COUNT, T.units - COUNT)
    return weave(row, unit, T.units, T.woven_rows, T.codec().group_units)


@triton.jit
def _fetch_run(T: tl.constexpr, matrix: tl.tensor, row: tl.tensor, run: tl.tensor) -> tl.tuple:
    raws: tl.tuple = ()
    for i in tl.static_range(32 // T.codec().unit_weights):
        raws += (fetch(T.codec(), matrix, T.blocks, _first_unit(T, row, run), i, ()),)
    return raws


@triton.jit
def _decode_run(
    T: tl.constexpr, raws: tl.tuple, row: tl.tensor, run: tl.tensor, grids: tl.tensor
) -> tl.tuple:
    weights: tl.tuple = ()
    for i in tl.static_range(len(raws)):
        weights += to_halves(T.codec(), decode(T.codec(), raws[i], _first_unit(T, row, run), grids))
    return split_halves(weights)


@triton.jit
def _multiply(
    A: tl.constexpr,
    a: tl.tensor,
    a_row: tl.tensor,
    B: tl.constexpr,
    b: tl.tensor,
    b_row: tl.tensor,
    inputs: tl.tensor,
    valid: tl.tensor,
    grids: tl.tensor,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Multiply a row of `a` and a row of `b` for every 4 threads by the pairs' `inputs`.

    Returns [16 * warps, pairs]: for each warp, its 8 rows of `a` and then its 8 rows of `b`.
    """
    WARPS: tl.constexpr = a_row.shape[0] // 32
    total = tl.zeros((16 * WARPS, inputs.shape[0]), tl.float32)
    a_raws, b_raws = _fetch_run(A, a, a_row, 0), _fetch_run(B, b, b_row, 0)
    for run in range(DEPTH // _RUN):
        x = tl.load(inputs[None, :] + run * _RUN + tl.arange(0, _RUN)[:, None], valid[None, :], 0.0)
        a_next, b_next = _fetch_run(A, a, a_row, run + 1), _fetch_run(B, b, b_row, run + 1)
        issue_loads()
        weights = stack(
            _decode_run(A, a_raws, a_row, run, grids) + _decode_run(B, b_raws, b_row, run, grids)
        )
        weights = weights.reshape(WARPS, 8, 4, 2, 16, 2).permute(0, 3, 1, 4, 2, 5)
        total = await_product(tl.dot(weights.reshape(16 * WARPS, _RUN), x, total))
        a_raws, b_raws = a_next, b_next
    return total


@triton.jit(do_not_specialize=["x_rows"])
def _gate_up(
    x: tl.tensor,
    gates: tl.tensor,
    ups: tl.tensor,
    places: tl.tensor,
    routing: tl.tuple,
    out: tl.tensor,
    grids: tl.tensor,
    x_rows: tl.int32,
    GATE: tl.constexpr,
    UP: tl.constexpr,
    SPEC: tl.constexpr,
    DEPTH: tl.constexpr,
    STRIDE: tl.constexpr,
    PAIRS: tl.constexpr,
    WARPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    expert, pair, valid = _find_tile(routing, x_rows, SPEC.experts, PAIRS)
    if expert < SPEC.experts:
        first = tl.program_id(0) * 8 * WARPS
        row = tl.minimum(_feature_at(first + tl.arange(0, 32 * WARPS) // 4), GATE.rows - 1)
        gate = expert_matrix(gates, places, expert, GATE)
        up = expert_matrix(ups, places, expert, UP)
        inputs = x + pair // SPEC.experts_used * DEPTH
        total = _multiply(GATE, gate, row, UP, up, row, inputs, valid, grids, DEPTH)
        gated, raised = total.reshape(WARPS, 2, 8, PAIRS).permute(0, 2, 3, 1).split()
        hidden = (silu(gated) * raised).reshape(8 * WARPS, PAIRS)
        place = first + tl.arange(0, 8 * WARPS)[:, None]
        if GATE.rows != STRIDE:
            hidden = tl.where(_feature_at(place) < GATE.rows, hidden, 0.0)
        tl.store(out + pair[None, :] * STRIDE + place, to_half(hidden), valid[None, :])


@triton.jit(do_not_specialize=["x_rows"])
def _down(
    x: tl.tensor,
    downs: tl.tensor,
    places: tl.tensor,
    routing: tl.tuple,
    out: tl.tensor,
    grids: tl.tensor,
    x_rows: tl.int32,
    T: tl.constexpr,
    SPEC: tl.constexpr,
    DEPTH: tl.constexpr,
    PAIRS: tl.constexpr,
    WARPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    expert, pair, valid = _find_tile(routing, x_rows, SPEC.experts, PAIRS)
    if expert < SPEC.experts:
        first, thread = tl.program_id(0) * 16 * WARPS, tl.arange(0, 32 * WARPS)
        row = tl.minimum(first + thread // 32 * 16 + thread // 4 % 8, T.rows - 9)
        down = expert_matrix(downs, places, expert, T)
        total = _multiply(T, down, row, T, down, row + 8, x + pair * DEPTH, valid, grids, DEPTH)
        column = first + tl.arange(0, 16 * WARPS)[:, None]
        targets = out + pair.to(tl.int64)[None, :] * T.rows + column
        tl.store(targets, to_half(total / HEADROOM), valid[None, :] & (column < T.rows))


@triton.jit
def _combine(
    parts: tl.tensor,
    shares: tl.tensor,
    shared: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    USED: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < WIDTH
    total = tl.zeros((COLUMNS,), tl.float32)
    if shared is not None:
        total = tl.load(shared + row * WIDTH + column, inside, 0.0)
    for rank in tl.static_range(USED):
        pair = row * USED + rank
        part = tl.load(parts + pair * WIDTH + column, inside, 0.0).to(tl.float32)
        total += part * (tl.load(shares + pair) * HEADROOM)
    tl.store(out + row * WIDTH + column, total, inside)


def _reordered(x: Tensor) -> Tensor:
    if spare := -x.shape[1] % _RUN.value:
        x = torch.nn.functional.pad(x, (0, spare))
    twos = x.view(torch.int32).view(len(x), -1, 4, 16)
    return twos.transpose(2, 3).reshape(len(x), -1).view(torch.float16)


def _tile_shape(launch: Launcher, pairs_per_expert: float) -> tuple[int, int, int]:
    """Return the pairs and the warps of a program, and its pipeline's stages."""
    if pairs_per_expert <= 32:
        return 32, 4, 3
    return (128, 8, 3) if launch.roomy else (64, 8, 2)


def experts_many(
    launch: Launcher, x: Operand, routing: Routing, shared: Tensor | None, w: MoeWeights
) -> Tensor:
    """Return the routed experts' weighted sum, plus `shared`."""
    (rows, width), device, spec = x.shape, x.device, w.spec
    grids, pairs = grid_table(device), rows * spec.experts_used
    tile_pairs, warps, stages = _tile_shape(launch, pairs / spec.experts)
    tiles = min(pairs // tile_pairs + spec.experts, pairs)
    shape = {"PAIRS": tile_pairs, "WARPS": warps, "num_warps": warps, "num_stages": stages}
    gate, up, down = w.experts.gate, w.experts.up, w.experts.down
    places = w.locate(rows, None, routing.counts) if w.locate else None

    inputs = _reordered(x)
    stride = triton.cdiv(spec.expert_width, _RUN.value) * _RUN.value
    hidden = inputs.new_empty((pairs, stride))
    args = inputs, gate.data, up.data, places, routing, hidden, grids, rows
    constants = stored(gate), stored(up), spec, inputs.shape[1], stride
    launch(_gate_up, (stride // (8 * warps), tiles), *args, *constants, **shape)

    parts = inputs.new_empty((pairs, width))
    down_args = hidden, down.data, places, routing, parts, grids, rows, stored(down), spec, stride
    launch(_down, (triton.cdiv(width, 16 * warps), tiles), *down_args, **shape)
    return combine(launch, parts.view(rows, -1, width), routing, shared)


def combine(launch: Launcher, parts: Tensor, routing: Routing, shared: Tensor | None) -> Tensor:
    """Sum the experts' outputs [rows, used, width] by their shares, and add `shared`."""
    rows, used, width = parts.shape
    out, grid = torch.empty((rows, width), device=parts.device), (rows, triton.cdiv(width, 512))
    launch(_combine, grid, parts, routing.shares, shared, out, width, used, 512, num_warps=2)
    return out
