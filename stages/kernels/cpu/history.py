"""A segment's rows, joined to the earlier ones that its slot keeps in a ring."""

from __future__ import annotations

import numba

from stages.batch import Span
from stages.kernels.cpu.jit import Floats, Indices, helper
from stages.kernels.cpu.rows import ZERO, copy, silu


@helper
def span_at(table: Indices, index: int) -> Span:
    row = table[index]
    return Span(row[0], row[1], row[2], row[3], row[4], row[5])


@numba.njit(inline="always")  # a helper cannot return a view
def row_at(position: int, span: Span, rows: Floats, ring: Floats) -> Floats:
    if position < span.start:
        return ring[position % len(ring)]
    return rows[span.first_row + position - span.start]


@helper
def convolve(
    position: int,
    span: Span,
    rows: Floats,
    ring: Floats,
    conv: Floats,
    dilation: int,
    channel: int,
    out: Floats,
) -> None:
    """Fill `out` with the SiLU of the channels from `channel` on. `conv` is [taps, channels]."""
    for i in range(len(out)):
        out[i] = ZERO
    for back in range(min(len(conv), position // dilation + 1)):
        x = row_at(position - back * dilation, span, rows, ring)[channel:]
        weight = conv[len(conv) - 1 - back, channel:]
        for i in range(len(out)):
            out[i] += x[i] * weight[i]
    for i in range(len(out)):
        out[i] = silu(out[i])


@helper
def remember(spans: Indices, rows: Floats, rings: Floats) -> None:
    """Put the first columns of each segment's latest rows in its slot's ring."""
    _, length, width = rings.shape
    for index in range(len(spans)):
        span = span_at(spans, index)
        for row in range(max(span.rows - length, 0), span.rows):
            copy(rows[span.first_row + row, :width], rings[span.slot, (span.start + row) % length])
