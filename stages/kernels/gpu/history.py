"""How kernels find their segment, and the rows that came before it."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from stages import batch as batches
from stages.batch import Batch
from stages.kernels.gpu.intrinsics import await_inputs
from stages.kernels.gpu.launch import Launcher

TILE_ROWS = tl.constexpr(batches.TILE_ROWS)
_SPAN_FIELDS = tl.constexpr(len(batches.Span._fields))


@triton.jit
def load_span(spans: tl.tensor, segment: tl.tensor) -> tl.tuple:
    """Return a `Span`'s slot, start, first row, rows, folded and settled."""
    span: tl.tuple = ()
    for field in tl.static_range(_SPAN_FIELDS):
        span += (tl.load(spans + segment * _SPAN_FIELDS + field),)
    return span


@triton.jit
def load_tile(tiles: tl.tensor, spans: tl.tensor, tile: tl.tensor) -> tl.tuple:
    """Return a tile's span, its first position, its first row in the window, and its rows."""
    span, offset = load_span(spans, tl.load(tiles + 2 * tile)), tl.load(tiles + 2 * tile + 1)
    return span, span[1] + offset, span[2] + offset, tl.minimum(span[3] - offset, TILE_ROWS)


@triton.jit
def ring_row(
    ring: tl.tensor, slot: tl.tensor, position: tl.tensor, RING: tl.constexpr
) -> tl.tensor:
    """RING is the ring's (length, width)."""
    return ring + (slot * RING[0] + tl.maximum(position, 0) % RING[0]).to(tl.int64) * RING[1]


@triton.jit
def row_at(
    rows: tl.tensor,
    ring: tl.tensor,
    span: tl.tuple,
    position: tl.tensor,
    STRIDE: tl.constexpr,
    RING: tl.constexpr,
) -> tl.tensor:
    """Point to the slot's row at a position: in the window if it is there, else in the ring."""
    in_window = rows + (span[2] + position - span[1]).to(tl.int64) * STRIDE
    return tl.where(position >= span[1], in_window, ring_row(ring, span[0], position, RING))


@triton.jit
def _remember(
    rows: tl.tensor,
    ring: tl.tensor,
    spans: tl.tensor,
    STRIDE: tl.constexpr,
    RING: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    slot, start, first_row, count, _, _ = load_span(spans, tl.program_id(0))
    await_inputs(PDL)
    offset = count - 1 - tl.program_id(1)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    mask = (column < RING[1]) & (offset >= 0)
    x = tl.load(rows + (first_row + offset).to(tl.int64) * STRIDE + column, mask)
    tl.store(ring_row(ring, slot, start + offset, RING) + column, x, mask)


def ring_shape(ring: Tensor) -> tuple[int, int]:
    return ring.shape[1], ring.shape[2]


def remember(launch: Launcher, rows: Tensor, ring: Tensor, batch: Batch) -> None:
    """Copy each segment's latest rows, as wide as the ring, into it."""
    length, width = ring_shape(ring)
    grid = batch.shape.segments, min(length, batch.shape.rows), triton.cdiv(width, 1024)
    launch(_remember, grid, rows, ring, batch.span_table, rows.stride(0), (length, width), 1024)
