"""The gated delta net. A thread takes one value head of one segment through all its rows."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from stages.kernels.cpu.history import convolve, remember, row_at, span_at
from stages.kernels.cpu.jit import Floats, Indices, address, call, helper, kernel, parallel
from stages.kernels.cpu.products import aligned
from stages.kernels.cpu.rows import ZERO, copy, dot, rms_norm, sigmoid, silu


class _Layer(NamedTuple):
    conv: Floats  # [taps, channels]
    decay_rate: Floats
    step_bias: Floats
    norm: Floats
    eps: float
    key_heads: int
    tiled_heads: bool
    silu_gate: bool
    blend: int


@helper
def _normalise(x: Floats) -> None:
    scale = np.float32(1 / math.sqrt(dot(x, x) + 1e-6))
    for i in range(len(x)):
        x[i] *= scale


@helper
def _absorb(
    memory: Floats, vectors: Floats, decay: np.float32, beta: np.float32, blend: int
) -> None:
    """Update the memory in place. `vectors` holds k, q and v; q's answer replaces v."""
    key_dim, value_dim = memory.shape
    k, q = vectors[:key_dim], vectors[key_dim : 2 * key_dim]
    v, recalled = vectors[2 * key_dim :], vectors[2 * key_dim + value_dim :]
    change, answer = recalled[:value_dim], recalled[value_dim:]
    for i in range(2 * value_dim):
        recalled[i] = ZERO
    # One pass over the old memory serves both k and q.
    call(
        blend,
        (
            address(memory),
            4 * value_dim,
            key_dim,
            value_dim,
            address(k),
            4 * key_dim,
            2,
            address(recalled),
        ),
    )
    overlap, scale = dot(q, k), np.float32(1 / math.sqrt(key_dim))
    for j in range(value_dim):
        change[j] = beta * (v[j] - decay * change[j])
        v[j] = (decay * answer[j] + overlap * change[j]) * scale
    for i in range(key_dim):
        row, key = memory[i], k[i]
        for j in range(value_dim):
            row[j] = row[j] * decay + key * change[j]


@parallel
def _run_head(
    index: int,
    thread: int,
    projected: Floats,
    w: _Layer,
    spans: Indices,
    memories: Floats,
    rings: Floats,
    scratch: Floats,
    guesses: Floats,
    out: Floats,
) -> None:
    _, heads, key_dim, value_dim = memories.shape
    span, head = span_at(spans, index // heads), index % heads
    key_head = head % w.key_heads if w.tiled_heads else head // (heads // w.key_heads)
    key_width, channels = w.key_heads * key_dim, w.conv.shape[1]
    q_channel, v_channel = key_head * key_dim, 2 * key_width + head * value_dim
    memory, ring, vectors = memories[span.slot, head], rings[span.slot], scratch[thread]
    k, q = vectors[:key_dim], vectors[key_dim : 2 * key_dim]
    v = vectors[2 * key_dim : 2 * key_dim + value_dim]
    if span.folded == 0:
        for i in range(key_dim):
            for j in range(value_dim):
                memory[i, j] = ZERO
    for position in range(span.folded, span.start + span.rows):
        if position == span.settled:  # from here on the rows may be taken back
            for i in range(key_dim):
                copy(memory[i], guesses[thread, i])
            memory = guesses[thread]
        for channel, vector in ((q_channel, q), (key_width + q_channel, k), (v_channel, v)):
            convolve(position, span, projected, ring, w.conv, 1, channel, vector)
        _normalise(q)
        _normalise(k)
        x = row_at(position, span, projected, ring)
        step = x[channels + head] + w.step_bias[head]
        decay = math.exp(w.decay_rate[head] * (max(step, ZERO) + math.log1p(math.exp(-abs(step)))))
        _absorb(memory, vectors, np.float32(decay), sigmoid(x[channels + heads + head]), w.blend)
        if position >= span.start:
            result = out[span.first_row + position - span.start, head * value_dim :]
            gate = x[channels + 2 * heads + head * value_dim :]
            rms_norm(v, w.norm, w.eps, result)
            for j in range(value_dim):
                result[j] *= silu(gate[j]) if w.silu_gate else sigmoid(gate[j])


@kernel
def gated_delta(
    projected: Floats,
    conv: Floats,
    decay_rate: Floats,
    step_bias: Floats,
    norm: Floats,
    eps: float,
    key_heads: int,
    tiled_heads: bool,
    silu_gate: bool,
    blend: int,
    spans: Indices,
    memories: Floats,
    rings: Floats,
    out: Floats,
    threads: int,
) -> None:
    """`conv` is [taps, channels], and `blend` the routine for float32."""
    w = _Layer(conv, decay_rate, step_bias, norm, eps, key_heads, tiled_heads, silu_gate, blend)
    _, heads, key_dim, value_dim = memories.shape
    scratch = aligned(threads, 2 * key_dim + 3 * value_dim)
    guesses = np.empty((threads, key_dim, value_dim), np.float32)
    _run_head(
        len(spans) * heads, threads, (projected, w, spans, memories, rings, scratch, guesses, out)
    )
    remember(spans, projected, rings)
