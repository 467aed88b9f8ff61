"""The gated delta net. A thread takes one value head of one segment through all its rows."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from stages.kernels.cpu.history import convolve, remember, row_at, span_at
from stages.kernels.cpu.instructions import FLOAT_LANES
from stages.kernels.cpu.jit import Floats, Indices, address, call, helper, inline, kernel, parallel
from stages.kernels.cpu.products import aligned
from stages.kernels.cpu.rows import ZERO, copy, dot, rms_norm, sigmoid, silu
from stages.kernels.cpu.vectors import Value, loop, strips

_STRIP_LANES = FLOAT_LANES**2 // 2  # three such strips, at most, fit the registers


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


@inline
def _absorb(
    source: Value,
    target: Value,
    key_dim: Value,
    value_dim: Value,
    decay: Value,
    key: Value,
    change: Value,
    probes: Value,
    recalled: Value,
) -> None:
    """Set target = source * decay + key ⊗ change, and in the same pass recalled = probes · target.

    `probes` and `recalled` have two rows. The sums take the order of `blend`'s.
    """
    for column, lanes in strips(value_dim, _STRIP_LANES):
        changes = (change.as_address() + column * 4).load(np.float32, lanes)
        decays, sums = decay.as_vector().stretch(lanes), [changes.like(0).variable() for _ in "kq"]
        with loop(0, key_dim) as i:
            own, *others = (
                (start.as_address() + i * 4).load(np.float32, 1).stretch(lanes)
                for start in (key, probes, probes + key_dim * 4)
            )
            offset = (i * value_dim + column) * 4
            kept = (source.as_address() + offset).load(np.float32, lanes) * decays
            (target.as_address() + offset).store(row := own.times_plus(changes, kept))
            for total, probe in zip(sums, others, strict=True):
                total.add_product(row, probe)
        for number, total in enumerate(sums):
            (recalled.as_address() + (value_dim * number + column) * 4).store(total.get())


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
    key, k, q = vectors[:key_dim], vectors[key_dim:][:key_dim], vectors[2 * key_dim :][:key_dim]
    values = vectors[3 * key_dim :]
    v, change, recalled = values[:value_dim], values[value_dim:], values[2 * value_dim :]
    answer, scale = recalled[value_dim:], np.float32(1 / math.sqrt(key_dim))
    if span.folded == 0:
        for i in range(key_dim):
            for j in range(value_dim):
                memory[i, j] = ZERO
    for j in range(len(vectors)):
        vectors[j] = ZERO
    # A row is absorbed in the pass that recalls for the next, so the last may never be.
    source, decay, end = address(memory), ZERO, span.start + span.rows
    for position in range(span.folded, max(end, span.settled + 1)):
        is_new = span.start <= position < end
        if position < end:
            convolve(position, span, projected, ring, w.conv, 1, key_width + q_channel, k)
            convolve(position, span, projected, ring, w.conv, 1, v_channel, v)
            _normalise(k)
        if is_new:
            convolve(position, span, projected, ring, w.conv, 1, q_channel, q)
            _normalise(q)
        if position == span.folded:
            rows = (source, 4 * value_dim, key_dim, value_dim)
            call(w.blend, (*rows, address(k), 4 * key_dim, 1 + is_new, address(recalled)))
        else:
            # Rows that are not settled may be taken back.
            target = address(memory) if position <= span.settled else address(guesses[thread])
            update = (decay, address(key), address(change))
            _absorb((source, target, key_dim, value_dim, *update, address(k), address(recalled)))
            source = target
        if position == end:
            break
        x = row_at(position, span, projected, ring)
        step = x[channels + head] + w.step_bias[head]
        softplus = max(step, ZERO) + math.log1p(math.exp(-abs(step)))
        decay = np.float32(math.exp(w.decay_rate[head] * softplus))
        beta = sigmoid(x[channels + heads + head])
        copy(k, key)
        for j in range(value_dim):
            change[j] = beta * (v[j] - decay * recalled[j])
        if is_new:
            overlap = dot(q, k)
            for j in range(value_dim):
                v[j] = (decay * answer[j] + overlap * change[j]) * scale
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
    scratch = aligned(threads, 3 * key_dim + 4 * value_dim)
    guesses = aligned(threads, key_dim * value_dim)
    _run_head(
        len(spans) * heads, threads, (projected, w, spans, memories, rings, scratch, guesses, out)
    )
    remember(spans, projected, rings)
