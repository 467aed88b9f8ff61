"""A GDN layer for prompts: the recurrence advances a tile of rows at a time, on tensor cores.

Within a tile, with G the running sum of log decays and M the memory before it, the rows' updates
U solve (I + A) U = beta (V - e^G K M), where A[i, j] = beta[i] e^(G[i] - G[j]) k[i]·k[j] for j < i.
The inverse does not depend on M, so all tiles find theirs side by side.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from stages.batch import Batch
from stages.kernels.gpu.delta_step import gated_norm, key_head_of, log_decay
from stages.kernels.gpu.history import TILE_ROWS, load_span, load_tile, remember, ring_shape, row_at
from stages.kernels.gpu.intrinsics import await_inputs, silu, to_half
from stages.kernels.gpu.launch import Launcher
from stages.kernels.operands import DeltaWeights, Operand
from stages.state.layers import LayerState


@triton.jit
def _convolve(
    projected: tl.tensor,
    conv: tl.tensor,
    ring: tl.tensor,
    tiles: tl.tensor,
    spans: tl.tensor,
    mixed: tl.tensor,
    SPEC: tl.constexpr,
    STRIDE: tl.constexpr,
    RING: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    TAPS: tl.constexpr = SPEC.conv_taps
    head = tl.program_id(0)
    span, position, first_row, rows = load_tile(tiles, spans, tl.program_id(2))
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = head * SPEC.key_dim + tl.arange(0, SPEC.key_dim)[None, :]
    x = tl.zeros((ROWS, channel.shape[1]), tl.float32)
    for tap in tl.static_range(TAPS):
        earlier = position + row - (TAPS - 1 - tap)
        source = row_at(projected, ring, span, earlier, STRIDE, RING) + channel
        x += tl.load(source, (earlier >= 0) & (row < rows), 0.0) * tl.load(
            conv + channel * TAPS + tap
        )
    x = silu(x)
    if head < 2 * SPEC.key_heads:
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + 1e-6)
    tl.store(mixed + (first_row + row) * SPEC.channels + channel, to_half(x), row < rows)


@triton.jit
def _queries_and_keys(
    mixed: tl.tensor, row: tl.tensor, valid: tl.tensor, head: tl.tensor, SPEC: tl.constexpr
) -> tl.tuple:
    channel = key_head_of(head, SPEC) * SPEC.key_dim + tl.arange(0, SPEC.key_dim)
    queries = mixed + row[:, None] * SPEC.channels + channel[None, :]
    keys = queries + SPEC.key_heads * SPEC.key_dim
    return tl.load(queries, valid[:, None], 0.0), tl.load(keys, valid[:, None], 0.0)


@triton.jit
def _solve(
    projected: tl.tensor,
    mixed: tl.tensor,
    decay_rate: tl.tensor,
    step_bias: tl.tensor,
    tiles: tl.tensor,
    spans: tl.tensor,
    squares: tl.tensor,
    decays: tl.tensor,
    SPEC: tl.constexpr,
    STRIDE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write, for each row and head, G and its rows of (I + A)⁻¹ beta and of the decayed q·k."""
    await_inputs(PDL)
    HEADS: tl.constexpr = SPEC.value_heads
    head = tl.program_id(0)
    _, _, first_row, rows = load_tile(tiles, spans, tl.program_id(1))
    index = tl.arange(0, TILE_ROWS)
    row, valid, i, j = first_row + index, index < rows, index[:, None], index[None, :]
    steps = projected + row.to(tl.int64) * STRIDE + SPEC.channels + head
    rate, bias = tl.load(decay_rate + head), tl.load(step_bias + head)
    total = tl.cumsum(tl.where(valid, log_decay(tl.load(steps, valid, 0.0), rate, bias), 0.0), 0)
    beta = tl.sigmoid(tl.load(steps + HEADS, valid, 0.0))
    q, k = _queries_and_keys(mixed, row, valid, head, SPEC)
    decay = tl.where(i >= j, tl.exp(tl.minimum(total[:, None] - total[None, :], 0.0)), 0.0)
    targets = squares + (row * HEADS + head)[:, None] * (2 * TILE_ROWS) + j
    tl.store(targets + TILE_ROWS, (tl.dot(q, k.trans()) * decay).to(tl.float16), valid[:, None])
    tl.store(decays + row * HEADS + head, total, valid)

    a = tl.where(i > j, tl.dot(k, k.trans()) * decay * beta[:, None], 0.0).to(tl.float16)
    # Invert diagonal blocks of 2, and double them five times. A series in powers of A would
    # take as many products, but cancels badly when keys are alike.
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -a, 0.0)).to(tl.float16)
    for level in tl.static_range(1, 6):
        across = tl.where((i ^ j) >> level == 1, a, 0.0).to(tl.float16)
        inverse -= tl.dot(tl.dot(inverse, across).to(tl.float16), inverse).to(tl.float16)
    tl.store(targets, (inverse * beta[None, :]).to(tl.float16), valid[:, None])


@triton.jit
def _memory_tile(
    memory: tl.tensor, slot: tl.tensor, head: tl.tensor, column: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    first = (slot * SPEC.value_heads + head).to(tl.int64) * (SPEC.key_dim * SPEC.value_dim)
    return memory + first + tl.arange(0, SPEC.key_dim)[:, None] * SPEC.value_dim + column[None, :]


@triton.jit
def _scan(
    mixed: tl.tensor,
    squares: tl.tensor,
    decays: tl.tensor,
    memories: tl.tensor,
    spans: tl.tensor,
    recalled: tl.tensor,
    SPEC: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    HEADS: tl.constexpr = SPEC.value_heads
    head, column = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    slot, start, first_row, rows, _, _ = load_span(spans, tl.program_id(2))
    stored = _memory_tile(memories, slot, head, column, SPEC)
    memory = tl.load(stored, start > 0, 0.0)
    index = tl.arange(0, TILE_ROWS)
    for offset in range(0, rows, TILE_ROWS):
        row, valid = first_row + offset + index, offset + index < rows
        cell, mask = (row * HEADS + head)[:, None], valid[:, None]
        q, k = _queries_and_keys(mixed, row, valid, head, SPEC)
        channel = 2 * SPEC.key_heads * SPEC.key_dim + head * SPEC.value_dim + column
        v = tl.load(mixed + row[:, None] * SPEC.channels + channel[None, :], mask, 0.0)
        square = squares + cell * (2 * TILE_ROWS) + index[None, :]
        inverse, scores = tl.load(square, mask, 0.0), tl.load(square + TILE_ROWS, mask, 0.0)
        total = tl.load(decays + cell, mask, 0.0)
        last_row = first_row + tl.minimum(offset + TILE_ROWS, rows) - 1
        last = tl.load(decays + last_row * HEADS + head)

        before = memory.to(tl.float16)
        news = tl.dot(inverse, (v - tl.exp(total) * tl.dot(k, before)).to(tl.float16))
        out = tl.dot(scores, news.to(tl.float16), tl.exp(total) * tl.dot(q, before))
        tl.store(recalled + cell * SPEC.value_dim + column[None, :], out, mask)
        faded = (news * tl.exp(last - total)).to(tl.float16)
        memory = tl.dot(k.trans(), faded, memory * tl.exp(last))
    tl.store(stored, memory)


@triton.jit
def _finish(
    recalled: tl.tensor,
    projected: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    SPEC: tl.constexpr,
    STRIDE: tl.constexpr,
    EPS: tl.constexpr,
    GROUP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    HEADS: tl.constexpr = SPEC.value_heads
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUP + tl.arange(0, GROUP)
    feature, mask = tl.arange(0, SPEC.value_dim)[None, :], (head < HEADS)[:, None]
    column = head[:, None] * SPEC.value_dim + feature
    cells = row * HEADS * SPEC.value_dim + column
    gate = tl.load(projected + row * STRIDE + SPEC.channels + 2 * HEADS + column, mask, 0.0)
    x = gated_norm(tl.load(recalled + cells, mask, 0.0), gate, tl.load(norm + feature), SPEC, EPS)
    tl.store(out + cells, to_half(x), mask)


def delta_chunk(
    launch: Launcher,
    projected: Tensor,
    w: DeltaWeights,
    state: LayerState,
    batch: Batch,
    out: Operand,
) -> None:
    """Memory must have absorbed every row before each segment's start."""
    spec, rows, stride, ring = w.spec, batch.shape.rows, projected.stride(0), state["input_ring"]
    heads, tile_rows, tables = (
        spec.value_heads,
        TILE_ROWS.value,
        (batch.tile_table, batch.span_table),
    )

    mixed = projected.new_empty((rows, spec.channels), dtype=torch.float16)
    grid = spec.channels // spec.key_dim, tile_rows // 16, batch.shape.tiles
    launch(
        _convolve, grid, projected, w.conv, ring, *tables, mixed, spec, stride, ring_shape(ring), 16
    )
    remember(launch, projected, ring, batch)

    squares, decays = (
        mixed.new_empty((rows, heads, 2, tile_rows)),
        projected.new_empty((rows, heads)),
    )
    tensors = projected, mixed, w.decay_rate, w.step_bias, *tables, squares, decays
    launch(_solve, (heads, batch.shape.tiles), *tensors, spec, stride)

    recalled = projected.new_empty((rows, heads, spec.value_dim))
    columns = min(spec.value_dim, 64 if launch.roomy else 32)
    grid = spec.value_dim // columns, heads, batch.shape.segments
    args = mixed, squares, decays, state["memory"], batch.span_table, recalled, spec, columns
    launch(_scan, grid, *args, num_stages=3 if launch.roomy else 2)

    parts = recalled, projected, w.norm, out
    launch(_finish, (rows, triton.cdiv(heads, 16)), *parts, spec, stride, w.eps, 16)
