"""Adds the n-gram table's rows to the residual streams."""

from __future__ import annotations

import math

import numpy as np

from stages.kernels.cpu.history import convolve, remember, span_at
from stages.kernels.cpu.jit import Floats, Indices, kernel, parallel
from stages.kernels.cpu.rows import ONE, add_scaled, dot, rms_norm, sigmoid, threads_for


@parallel
def _gate_row(
    row: int,
    _: int,
    streams: Floats,
    projected: Floats,
    norms: Floats,
    eps: float,
    normed: Floats,
    gated: Floats,
) -> None:
    count, width = norms.shape[1:]
    value = projected[row, count * width :]
    for stream in range(count):
        part = slice(stream * width, (stream + 1) * width)
        key, query = normed[row, part], gated[row, part]  # until they are given their results
        rms_norm(projected[row, part], norms[0, stream], eps, key)
        rms_norm(streams[row, part], norms[1, stream], eps, query)
        match = dot(key, query) / math.sqrt(width)
        gate = sigmoid(math.sqrt(max(abs(match), 1e-6)) * np.sign(match))
        for i in range(width):
            query[i] = gate * value[i]
        rms_norm(gated[row, part], norms[2, stream], eps, normed[row, part])


@parallel
def _convolve_row(
    row: int,
    _: int,
    spans: Indices,
    segment_of: Indices,
    normed: Floats,
    rings: Floats,
    conv: Floats,
    dilation: int,
    out: Floats,
) -> None:
    span = span_at(spans, segment_of[row])
    position = span.start + row - span.first_row
    convolve(position, span, normed, rings[span.slot], conv, dilation, 0, out[row])


@kernel
def add_ngrams(
    streams: Floats,
    projected: Floats,
    norms: Floats,
    eps: float,
    conv: Floats,
    dilation: int,
    spans: Indices,
    segment_of: Indices,
    rings: Floats,
    out: Floats,
    threads: int,
) -> None:
    """`norms` [3, streams, width] are those of the keys, the queries and the convolution."""
    normed, gated = np.empty(out.shape, np.float32), np.empty(out.shape, np.float32)
    threads = threads_for(out.size, threads)
    _gate_row(len(out), threads, (streams, projected, norms, eps, normed, gated))
    _convolve_row(len(out), threads, (spans, segment_of, normed, rings, conv, dilation, out))
    remember(spans, normed, rings)
    for row in range(len(out)):
        add_scaled(gated[row], ONE, out[row])
        add_scaled(streams[row], ONE, out[row])
