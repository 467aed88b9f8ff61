"""Readies an attention layer's inputs: norms and turns queries and keys, and fills the caches."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from stages.batch import Batch
from stages.kernels.gpu.history import load_span, remember, ring_shape, row_at
from stages.kernels.gpu.intrinsics import await_inputs, to_half
from stages.kernels.gpu.kv import kv_stores, store_heads
from stages.kernels.gpu.launch import Launcher
from stages.kernels.gpu.residual import rms_scale
from stages.kernels.operands import AttentionWeights
from stages.state.layers import LayerState


@triton.jit
def _features(DIM: tl.constexpr, TURNS: tl.constexpr) -> tl.tuple:
    """Return a head's features, and for each the one that it is turned with."""
    own = tl.arange(0, DIM)[None, :]
    return own, tl.where(own < TURNS, own + TURNS, tl.where(own < 2 * TURNS, own - TURNS, own))


@triton.jit
def _turn(
    x: tl.tensor,
    partner: tl.tensor,
    norm: tl.tensor,
    rotary: tl.tensor,
    TURNS: tl.constexpr,
    EPS: tl.constexpr,
) -> tl.tensor:
    own, other = _features(x.shape[1], TURNS)
    cos = tl.load(rotary + own % TURNS, own < 2 * TURNS, 1.0)
    sin = tl.load(rotary + TURNS + own % TURNS, own < 2 * TURNS, 0.0)
    if norm is not None:
        cos, sin = cos * tl.load(norm + own), sin * tl.load(norm + other)
    turned = x * cos + partner * tl.where(own < TURNS, -sin, sin)
    if norm is not None:
        turned *= rms_scale(x, x.shape[1], EPS)
    return turned


@triton.jit
def _turned_heads(
    source: tl.tensor,
    norm: tl.tensor,
    rotary: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    STRIDE: tl.constexpr,
    TURNS: tl.constexpr,
    EPS: tl.constexpr,
) -> tl.tensor:
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    own, other = _features(DIM, TURNS)
    x = tl.load(source + head * STRIDE + own, head < HEADS, 0.0)
    partner = tl.load(source + head * STRIDE + other, head < HEADS, 0.0)
    return _turn(x, partner, norm, rotary, TURNS, EPS)


@triton.jit
def _store_queries(target: tl.tensor, x: tl.tensor, HEADS: tl.constexpr) -> None:
    head = tl.arange(0, x.shape[0])[:, None]
    store_heads((target,), head, x, head < HEADS)


@triton.jit
def _prepare(
    projected: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    rotary: tl.tensor,
    cells: tl.tensor,
    queries: tl.tensor,
    gates: tl.tensor,
    keys: tl.tuple,
    values: tl.tuple,
    SPEC: tl.constexpr,
    STRIDE: tl.constexpr,
    TURNS: tl.constexpr,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A row's first program takes its keys and values, and each other one HEADS queries."""
    DIM: tl.constexpr = SPEC.head_dim
    Q_STRIDE: tl.constexpr = 2 * DIM if SPEC.gated else DIM
    KV_HEADS: tl.constexpr = SPEC.kv_heads
    row = tl.program_id(0).to(tl.int64)
    source, angles = projected + row * STRIDE, rotary + row * 2 * TURNS
    cell = tl.load(cells + row).to(tl.int64)
    await_inputs(PDL)
    first = (tl.program_id(1) - 1) * HEADS
    if first >= 0:
        source, target = source + first * Q_STRIDE, (row * SPEC.heads + first) * DIM
        if gates is not None:
            index = tl.arange(0, HEADS * DIM)
            gate = tl.load(source + DIM + index // DIM * Q_STRIDE + index % DIM)
            tl.store(gates + target + index, tl.sigmoid(gate).to(tl.float16))
        q = _turned_heads(source, q_norm, angles, HEADS, DIM, Q_STRIDE, TURNS, EPS)
        _store_queries(queries + target, q, HEADS)
    else:
        source += SPEC.heads * Q_STRIDE
        head = tl.arange(0, triton.next_power_of_2(KV_HEADS))[:, None]
        v = tl.load(source + (KV_HEADS + head) * DIM + tl.arange(0, DIM), head < KV_HEADS, 0.0)
        k = _turned_heads(source, k_norm, angles, KV_HEADS, DIM, DIM, TURNS, EPS)
        store_heads(keys, cell * KV_HEADS + head, k, head < KV_HEADS)
        store_heads(values, cell * KV_HEADS + head, v, head < KV_HEADS)


def prepare(
    launch: Launcher, projected: Tensor, w: AttentionWeights, state: LayerState, batch: Batch
) -> tuple[Tensor, Tensor | None]:
    """Store the rows' keys and values; return queries and gates, float16 [rows, heads, dim]."""
    spec, rows = w.spec, batch.shape.rows
    queries = projected.new_empty((rows, spec.heads, spec.head_dim), dtype=torch.float16)
    inputs = projected, w.q_norm, w.k_norm, batch.rotary, batch.cells
    constants = spec, projected.stride(0), len(spec.frequencies), w.eps
    gates, heads = torch.empty_like(queries) if spec.gated else None, math.gcd(spec.heads, 8)
    outputs = queries, gates, *kv_stores(state)
    launch(_prepare, (rows, 1 + spec.heads // heads), *inputs, *outputs, *constants, heads)
    return queries, gates


@triton.jit
def _prepare_index(
    projected: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    rotary: tl.tensor,
    block_rotary: tl.tensor,
    spans: tl.tensor,
    segment_of: tl.tensor,
    cells: tl.tensor,
    ring: tl.tensor,
    queries: tl.tensor,
    block_keys: tl.tensor,
    SPEC: tl.constexpr,
    STRIDE: tl.constexpr,
    RING: tl.constexpr,
    TURNS: tl.constexpr,
    EPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    DIM: tl.constexpr = SPEC.head_dim
    SIZE: tl.constexpr = SPEC.block_tokens
    row = tl.program_id(0).to(tl.int64)
    span, cell = load_span(spans, tl.load(segment_of + row)), tl.load(cells + row).to(tl.int64)
    await_inputs(PDL)
    if tl.program_id(1) == 0:
        source, target = projected + row * STRIDE, queries + row * SPEC.heads * DIM
        angles = rotary + row * 2 * TURNS
        q = _turned_heads(source, q_norm, angles, SPEC.heads, DIM, DIM, TURNS, EPS)
        _store_queries(target, q, SPEC.heads)
    elif cell % SIZE == SIZE - 1:
        own, other = _features(DIM, TURNS)
        x, partner = tl.zeros((1, DIM), tl.float32), tl.zeros((1, DIM), tl.float32)
        for back in tl.static_range(SIZE):
            position = span[1] + tl.program_id(0) - span[2] - back
            key = row_at(projected + SPEC.heads * DIM, ring, span, position, STRIDE, RING)
            x, partner = x + tl.load(key + own) / SIZE, partner + tl.load(key + other) / SIZE
        pooled = _turn(x, partner, k_norm, block_rotary + row * 2 * TURNS, TURNS, EPS)
        tl.store(block_keys + cell // SIZE * DIM + own, to_half(pooled))


def prepare_index(
    launch: Launcher, projected: Tensor, w: AttentionWeights, state: LayerState, batch: Batch
) -> Tensor:
    """Store the key of each block that a row completes; return the indexer's queries."""
    spec, rows, ring = w.spec.indexer, batch.shape.rows, state["index_ring"]
    assert spec
    projected = projected[:, sum(w.widths[:3]) :]
    queries = projected.new_empty((rows, spec.heads, spec.head_dim), dtype=torch.float16)
    inputs = projected, w.index_q_norm, w.index_k_norm, batch.rotary, batch.block_rotary
    tables = batch.span_table, batch.segment_of, batch.cells, ring
    constants = spec, projected.stride(0), ring_shape(ring), len(w.spec.frequencies), w.eps
    launch(_prepare_index, (rows, 2), *inputs, *tables, queries, state["block_keys"], *constants)
    remember(launch, projected[:, -spec.head_dim :], ring, batch)
    return queries
