"""A window as kernels see it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

TILE_ROWS = 64
PACKED_ROWS = 128  # up to here, a GPU decodes the weights again for every few rows


class Span(NamedTuple):
    """A segment's place in the window and in its slot."""

    slot: int
    start: int
    first_row: int
    rows: int
    folded: int  # positions that the slot's recurrent state had absorbed before this window
    settled: int  # and after it

    @property
    def end(self) -> int:
        return self.start + self.rows

    @property
    def window_rows(self) -> slice:
        return slice(self.first_row, self.first_row + self.rows)


class Shape(NamedTuple):
    """All that a CUDA graph of a window may depend on."""

    rows: int
    segments: int
    outputs: int
    tiles: int
    chunked: bool  # a segment is longer than a step; every row is then settled


@dataclass(frozen=True)
class Batch:
    """One window, on the stage's device. Integer tensors are int32.

    Kernels that run in a graph read the tensors and `shape`, never `spans`.
    """

    shape: Shape
    spans: tuple[Span, ...]
    span_table: Tensor  # [segments, 6] the same numbers as `spans`, then any empty padding
    tile_table: Tensor  # [tiles, 2] segment and first row within it, for every TILE_ROWS rows
    tokens: Tensor  # [rows]
    next_tokens: Tensor  # [rows] the token after each row; -1 after a segment's last output
    segment_of: Tensor  # [rows]
    positions: Tensor  # [rows] index in the slot
    cells: Tensor  # [rows] index in the paged stores
    output_rows: Tensor  # [outputs] the rows after which a token is sampled, rising
    first_outputs: Tensor  # [segments] where the outputs start, for each segment that has any
    page_table: Tensor  # [slots, pages of one slot]
    rotary: Tensor  # [rows, 2 * frequencies] cosines, then sines
    block_rotary: Tensor  # the same for the first token of each row's indexer block, or empty
    ngram_rows: Tensor  # uint8 [rows, bytes] packed rows of the n-gram table, or empty
