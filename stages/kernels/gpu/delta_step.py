"""A GDN layer for steps: convolution, recurrence and gated norm, one program a head."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from stages.batch import Batch
from stages.kernels.gpu.history import load_span, ring_row, ring_shape, row_at
from stages.kernels.gpu.intrinsics import await_inputs, release_next, silu
from stages.kernels.gpu.launch import Launcher
from stages.kernels.gpu.operand import store_operand
from stages.kernels.gpu.residual import rms_scale
from stages.kernels.operands import DeltaWeights, Operand
from stages.state.layers import LayerState


@triton.jit
def key_head_of(head: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    RATIO: tl.constexpr = SPEC.value_heads // SPEC.key_heads
    return head % SPEC.key_heads if SPEC.tiled_heads else head // RATIO


@triton.jit
def log_decay(step: tl.tensor, rate: tl.tensor, bias: tl.tensor) -> tl.tensor:
    x = step + bias
    # Softplus; below -8, log(1 + e^x) would lose most of its digits.
    return rate * tl.where(x > 20, x, tl.where(x < -8, tl.exp(x), tl.log(1 + tl.exp(x))))


@triton.jit
def gated_norm(
    x: tl.tensor, gate: tl.tensor, gain: tl.tensor, SPEC: tl.constexpr, EPS: tl.constexpr
) -> tl.tensor:
    """Norm q·memory. The queries' 1 / sqrt(dim) matters only beside the epsilon."""
    x *= SPEC.key_dim**-0.5
    gate = silu(gate) if SPEC.gate == "silu" else tl.sigmoid(gate)
    return x * rms_scale(x, SPEC.value_dim, EPS) * gain * gate


@triton.jit
def memory_tile(
    memory: tl.tensor, slot: tl.tensor, head: tl.tensor, column: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    first = (slot * SPEC.value_heads + head).to(tl.int64) * (SPEC.key_dim * SPEC.value_dim)
    return memory + first + tl.arange(0, SPEC.key_dim)[:, None] * SPEC.value_dim + column[None, :]


@triton.jit
def _step(
    projected: tl.tensor,
    conv: tl.tensor,
    decay_rate: tl.tensor,
    step_bias: tl.tensor,
    norm: tl.tensor,
    memories: tl.tensor,
    ring: tl.tensor,
    spans: tl.tensor,
    out: tl.tuple,
    SPEC: tl.constexpr,
    STRIDE: tl.constexpr,
    RING: tl.constexpr,
    EPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Replay the kept rows that memory lacks; with `out`, go on through the segment's own."""
    release_next(PDL)
    DIM: tl.constexpr = SPEC.key_dim
    HEADS: tl.constexpr = SPEC.value_heads
    TAPS: tl.constexpr = SPEC.conv_taps
    head, feature = tl.program_id(0), tl.arange(0, DIM)
    span = load_span(spans, tl.program_id(1))
    slot, start, first_row, rows, folded, settled = span
    end = start if out is None else start + rows
    # Query, key and value are convolved as one tile; its fourth part repeats the value.
    part, key_head = tl.arange(0, 4)[:, None], key_head_of(head, SPEC)
    channel = tl.where(part < 2, part * SPEC.key_heads + key_head, 2 * SPEC.key_heads + head)
    channel = channel * DIM + feature[None, :]
    taps: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        taps += (tl.load(conv + channel * TAPS + tap),)
    rate, bias = tl.load(decay_rate + head), tl.load(step_bias + head)
    gain = tl.load(norm + feature)
    stored = memory_tile(memories, slot, head, feature, SPEC)
    memory = tl.load(stored, folded > 0, 0.0)
    await_inputs(PDL)
    for position in range(folded, end):
        mixed = tl.zeros((4, DIM), tl.float32)
        for tap in tl.static_range(TAPS):
            earlier = position - (TAPS - 1 - tap)
            source = row_at(projected, ring, span, earlier, STRIDE, RING)
            latest = tl.load(source + channel, earlier >= 0, 0.0)
            mixed += latest * taps[tap]
        step = tl.load(source + SPEC.channels + head)
        beta = tl.load(source + SPEC.channels + HEADS + head)
        gate = tl.load(source + SPEC.channels + 2 * HEADS + head * DIM + feature, position >= start)
        mixed = silu(mixed)
        mixed *= tl.where(part < 2, tl.rsqrt(tl.sum(mixed * mixed, 1, keep_dims=True) + 1e-6), 1.0)
        evens, odds = mixed.trans().reshape(DIM, 2, 2).split()
        q, v = evens.split()
        k, _ = odds.split()

        memory *= tl.exp(log_decay(step, rate, bias))
        news = (v - tl.sum(memory * k[:, None], 0)) * tl.sigmoid(beta)
        memory += k[:, None] * news[None, :]
        if out is not None and position >= start:
            recalled = gated_norm(tl.sum(memory * q[:, None], 0), gate, gain, SPEC, EPS)
            store_operand(out, ((first_row + position - start) * HEADS + head) * DIM, recalled, DIM)
            kept = ring_row(ring, slot, position, RING)
            tl.store(kept + channel, latest, part < 3)
            tl.store(kept + SPEC.channels + head, step)
            tl.store(kept + SPEC.channels + HEADS + head, beta)
        if position + 1 == tl.minimum(settled, end):
            tl.store(stored, memory)


def delta_step(
    launch: Launcher,
    projected: Tensor,
    w: DeltaWeights,
    state: LayerState,
    batch: Batch,
    out: Operand | None,
) -> None:
    ring = state["input_ring"]
    tensors = w.conv, w.decay_rate, w.step_bias, w.norm, state["memory"], ring, batch.span_table
    constants = w.spec, projected.stride(0), ring_shape(ring), w.eps
    grid = w.spec.value_heads, batch.shape.segments
    launch(_step, grid, projected, *tensors, out, *constants, num_warps=8, num_stages=1)
