"""Adds the n-gram table's projected rows to the residual streams."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from stages.batch import Batch
from stages.kernels.gpu.history import load_span, remember, ring_shape, row_at
from stages.kernels.gpu.intrinsics import await_inputs, silu
from stages.kernels.gpu.launch import Launcher
from stages.kernels.gpu.residual import rms_scale
from stages.kernels.operands import NgramWeights
from stages.state.layers import LayerState


@triton.jit
def _gate(
    streams: tl.tensor,
    projected: tl.tensor,
    key_norm: tl.tensor,
    query_norm: tl.tensor,
    conv_norm: tl.tensor,
    out: tl.tensor,
    normed: tl.tensor,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    EPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row, column = tl.program_id(0), tl.arange(0, triton.next_power_of_2(WIDTH))
    inside, channel = column < WIDTH, tl.program_id(1) * WIDTH + column
    cells = row * STREAMS * WIDTH + channel
    x = tl.load(streams + cells, inside, 0.0)
    key = tl.load(projected + row * STRIDE + channel, inside, 0.0)
    value = tl.load(projected + row * STRIDE + STREAMS * WIDTH + column, inside, 0.0)
    key *= rms_scale(key, WIDTH, EPS) * tl.load(key_norm + channel, inside, 0.0)
    query = x * rms_scale(x, WIDTH, EPS) * tl.load(query_norm + channel, inside, 0.0)
    match = tl.sum(key * query, 0) * WIDTH**-0.5
    root = tl.sqrt(tl.maximum(tl.abs(match), 1e-6))
    value *= tl.sigmoid(tl.where(match > 0, root, tl.where(match < 0, -root, 0.0)))
    tl.store(out + cells, x + value, inside)
    gain = tl.load(conv_norm + channel, inside, 0.0)
    tl.store(normed + cells, value * rms_scale(value, WIDTH, EPS) * gain, inside)


@triton.jit
def _add_convolved(
    normed: tl.tensor,
    conv: tl.tensor,
    ring: tl.tensor,
    spans: tl.tensor,
    segment_of: tl.tensor,
    out: tl.tensor,
    RING: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, channel = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    span, inside = load_span(spans, tl.load(segment_of + row)), channel < RING[1]
    await_inputs(PDL)
    total = tl.zeros((COLUMNS,), tl.float32)
    for tap in tl.static_range(TAPS):
        position = span[1] + row - span[2] - (TAPS - 1 - tap) * DILATION
        source = row_at(normed, ring, span, position, RING[1], RING)
        x = tl.load(source + channel, inside & (position >= 0), 0.0)
        total += x * tl.load(conv + channel * TAPS + tap, inside, 0.0)
    cells = out + row * RING[1] + channel
    tl.store(cells, tl.load(cells, inside) + silu(total), inside)


def add_ngrams(
    launch: Launcher,
    streams: Tensor,
    projected: Tensor,
    w: NgramWeights,
    state: LayerState,
    batch: Batch,
) -> Tensor:
    (count, width), rows, ring = w.key_norm.shape, len(streams), state["ngram_ring"]
    out, normed = torch.empty_like(streams), torch.empty_like(streams)
    tensors = streams, projected, w.key_norm, w.query_norm, w.conv_norm, out, normed
    launch(_gate, (rows, count), *tensors, count, width, projected.stride(0), w.eps, num_warps=8)
    inputs = normed, w.conv, ring, batch.span_table, batch.segment_of, out
    constants = ring_shape(ring), w.spec.conv_taps, w.spec.size, 512
    launch(_add_convolved, (rows, triton.cdiv(count * width, 512)), *inputs, *constants)
    remember(launch, normed, ring, batch)
    return out
