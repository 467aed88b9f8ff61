"""Attention over paged keys and values, with a running softmax."""

from __future__ import annotations

import math

import triton
import triton.language as tl
from torch import Tensor

from stages.batch import Batch
from stages.kernels.gpu.history import TILE_ROWS, load_span, load_tile
from stages.kernels.gpu.indexer import PAGE_TOKENS, choose_blocks
from stages.kernels.gpu.intrinsics import await_inputs, to_half
from stages.kernels.gpu.kv import kv_stores, load_heads
from stages.kernels.gpu.launch import Launcher
from stages.kernels.gpu.operand import empty_operand, store_operand
from stages.kernels.gpu.rotary import prepare, prepare_index
from stages.kernels.operands import AttentionWeights, Operand
from stages.state.layers import LayerState

_SPLITS = tl.constexpr(64)  # programs that share a step row's tokens
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _tokens_read(position: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    count = position + 1
    if SPEC.indexer is not None:
        count = tl.minimum(count, SPEC.indexer.budget_tokens + count % SPEC.indexer.block_tokens)
    return count


@triton.jit
def _split_tokens(count: tl.tensor) -> tl.tensor:
    """A row's split depends on its own length alone, and so does the order of its sums."""
    return tl.cdiv(count, _SPLITS * 32) * 32


@triton.jit
def _read(
    q: tl.tensor,
    keys: tl.tuple,
    values: tl.tuple,
    kv_head: tl.tensor,
    table: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    limits: tl.tensor,
    SPEC: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tl.tuple:
    """Attend to tokens `begin` to `end` of a table of pages or blocks, each query below its limit.

    Returns the weighted mean of the values, and the base-2 log of the weights' sum.
    """
    ENTRY: tl.constexpr = PAGE_TOKENS if SPEC.indexer is None else SPEC.indexer.block_tokens
    peak = tl.full((q.shape[0],), float("-inf"), tl.float32)
    mass, total = tl.zeros_like(peak), tl.zeros(q.shape, tl.float32)
    for first in range(begin, end, TOKENS):
        token = first + tl.arange(0, TOKENS)
        if ENTRY >= TOKENS:
            page = tl.load(table + first // ENTRY).to(tl.int64)
            base = (page * ENTRY + tl.cast(first, tl.int32) % ENTRY) * SPEC.kv_heads + kv_head
            head = tl.arange(0, TOKENS)[:, None] * SPEC.kv_heads
        else:
            cell = tl.load(table + token // ENTRY, token < end, 0) * ENTRY + token % ENTRY
            base, head = kv_head, cell.to(tl.int64)[:, None] * SPEC.kv_heads
        k = load_heads(keys, base, head, (token < end)[:, None], SPEC.head_dim)
        v = load_heads(values, base, head, (token < end)[:, None], SPEC.head_dim)
        scores = tl.dot(q, k.trans()) * (SPEC.scale * _LOG2_E)
        scores = tl.where(token[None, :] < limits[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = tl.dot(weights.to(tl.float16), v, total * fade[:, None])
        peak, mass = new_peak, mass * fade + tl.sum(weights, 1)
    return total / mass[:, None], peak + tl.log2(mass)


@triton.jit
def _gated(x: tl.tensor, gates: tl.tensor, cells: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if gates is not None:
        x *= tl.load(gates + cells, mask, 0.0)
    return x


@triton.jit(do_not_specialize=["table_stride"])
def _attend_rows(
    queries: tl.tensor,
    keys: tl.tuple,
    values: tl.tuple,
    tables: tl.tensor,
    spans: tl.tensor,
    segment_of: tl.tensor,
    positions: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    log_masses: tl.tensor,
    table_stride: tl.int32,
    SPEC: tl.constexpr,
    TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One row's heads of one group. With `log_masses`, one split of its tokens, for `_join`."""
    DIM: tl.constexpr = SPEC.head_dim
    GROUP: tl.constexpr = SPEC.heads // SPEC.kv_heads
    row, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    begin, end = 0, _tokens_read(tl.load(positions + row), SPEC)
    if log_masses is not None:
        begin = split * _split_tokens(end)
        end = tl.minimum(end, begin + _split_tokens(end))
    owner = load_span(spans, tl.load(segment_of + row))[0] if SPEC.indexer is None else row
    await_inputs(PDL)
    if begin < end:
        member = tl.arange(0, max(triton.next_power_of_2(GROUP), 16))
        head, valid = kv_head * GROUP + member, member < GROUP
        cell, feature = row * SPEC.heads + head, tl.arange(0, DIM)[None, :]
        q = tl.load(queries + cell[:, None] * DIM + feature, valid[:, None], 0.0)
        table, limits = tables + owner * table_stride, tl.zeros_like(member) + end
        x, log_mass = _read(q, keys, values, kv_head, table, begin, end, limits, SPEC, TOKENS)
        if log_masses is None:
            x = _gated(to_half(x), gates, cell[:, None] * DIM + feature, valid[:, None])
        else:
            cell = cell * _SPLITS + split
            tl.store(log_masses + cell, log_mass, valid)
        tl.store(out + cell[:, None] * DIM + feature, x, valid[:, None])


@triton.jit
def _join(
    parts: tl.tensor,
    log_masses: tl.tensor,
    positions: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    SPEC: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, head, first = tl.program_id(0), tl.program_id(1), tl.program_id(2) * COLUMNS
    count, split = _tokens_read(tl.load(positions + row), SPEC), tl.arange(0, _SPLITS)[:, None]
    used, feature = split * _split_tokens(count) < count, first + tl.arange(0, COLUMNS)
    await_inputs(PDL)
    cell = row * SPEC.heads + head
    log_mass = tl.load(log_masses + cell * _SPLITS + split, used, float("-inf"))
    x = tl.load(parts + (cell * _SPLITS + split) * SPEC.head_dim + feature[None, :], used, 0.0)
    weights = tl.exp2(log_mass - tl.max(log_mass, 0, keep_dims=True))
    x = tl.sum(x * weights, 0) / tl.sum(weights, 0)
    x = _gated(x, gates, cell * SPEC.head_dim + feature, True)
    store_operand(out, cell * SPEC.head_dim + first, x, COLUMNS)


@triton.jit(do_not_specialize=["table_stride"])
def _attend_tiles(
    queries: tl.tensor,
    keys: tl.tuple,
    values: tl.tuple,
    page_table: tl.tensor,
    tiles: tl.tensor,
    spans: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    table_stride: tl.int32,
    SPEC: tl.constexpr,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A tile's rows for HEADS heads of one group. The longest tiles go first."""
    await_inputs(PDL)
    DIM: tl.constexpr = SPEC.head_dim
    tile = tl.num_programs(1) - 1 - tl.program_id(1)
    span, position, first_row, rows = load_tile(tiles, spans, tile)
    member, feature = tl.arange(0, HEADS * TILE_ROWS), tl.arange(0, DIM)[None, :]
    offset, head = member % TILE_ROWS, (tl.program_id(0) * HEADS + member // TILE_ROWS)[:, None]
    row, valid = (first_row + offset)[:, None], (offset < rows)[:, None]
    cells = (row * SPEC.heads + head) * DIM + feature
    q = tl.load(queries + cells, valid, 0.0)
    kv_head = tl.program_id(0) * HEADS // (SPEC.heads // SPEC.kv_heads)
    table, limits = page_table + span[0] * table_stride, position + offset + 1
    x, _ = _read(q, keys, values, kv_head, table, 0, position + rows, limits, SPEC, TOKENS)
    tl.store(out + cells, _gated(to_half(x), gates, cells, valid), valid)


def attend(
    launch: Launcher, projected: Tensor, w: AttentionWeights, state: LayerState, batch: Batch
) -> Operand:
    spec, rows = w.spec, batch.shape.rows
    out = empty_operand(rows, spec.heads * spec.head_dim, projected.device)
    tables = batch.page_table
    if spec.indexer:
        index_queries = prepare_index(launch, projected, w, state, batch)
        tables = choose_blocks(launch, index_queries, state["block_keys"], spec.indexer, batch)
    queries, gates = prepare(launch, projected, w, state, batch)
    inputs = queries, *kv_stores(state), tables
    by_row = *inputs, batch.span_table, batch.segment_of, batch.positions, gates
    sizes = tables.stride(0), spec

    if not batch.shape.chunked:
        parts = projected.new_empty((rows, spec.heads, _SPLITS.value, spec.head_dim))
        log_masses = projected.new_empty(parts.shape[:-1])
        launch(
            _attend_rows,
            (rows, spec.kv_heads, _SPLITS.value),
            *by_row,
            parts,
            log_masses,
            *sizes,
            32,
        )
        tensors = parts, log_masses, batch.positions, gates, out
        launch(_join, (rows, spec.heads, spec.head_dim // 32), *tensors, spec, 32)
    elif spec.indexer:  # each row reads blocks of its own
        launch(_attend_rows, (rows, spec.kv_heads), *by_row, out, None, *sizes, 32)
    else:
        heads = 2 if launch.roomy and spec.heads // spec.kv_heads % 2 == 0 else 1
        by_tile = *inputs, batch.tile_table, batch.span_table, gates, out
        grid, tokens = (spec.heads // heads, batch.shape.tiles), 64 if launch.roomy else 32
        launch(
            _attend_tiles, grid, *by_tile, *sizes, heads, tokens, num_warps=4 * heads, num_stages=3
        )
    return out
