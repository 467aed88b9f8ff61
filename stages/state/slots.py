"""The host's record of each slot: what it holds, and how much of that is final."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray

from stages.batch import Span
from stages.messages import PAGE_TOKENS, Admission, Capacity, Image, Segment


def fill_rotary_shifts(shifts: NDArray[np.int32], images: list[Image]) -> None:
    """Write each token's time, height and width positions, less its index.

    An image's tokens share a time and lie on its grid. Text goes on after its longer side.
    """
    end = saved = 0
    for image in images:
        shifts[end : image.start] = -saved
        offsets, end = np.arange(image.rows * image.columns), image.end
        grid = np.stack([0 * offsets, *np.divmod(offsets, image.columns)], 1)
        shifts[image.start : end] = grid - offsets[:, None] - saved
        saved += len(offsets) - max(image.rows, image.columns)
    shifts[end:] = -saved


class Slots:
    def __init__(self, capacity: Capacity, vocab: int, device: torch.device) -> None:
        self._capacity, self._vocab = capacity, vocab
        slots, context = capacity.slots, capacity.context_tokens
        self.tokens = np.zeros((slots, context), np.int32)
        self.rotary_shifts = np.zeros((slots, context, 3), np.int32)
        self.pages = np.zeros((slots, -(-context // PAGE_TOKENS)), np.int32)
        self.page_table = torch.zeros(self.pages.shape, dtype=torch.int32, device=device)
        self.folded = [0] * slots  # positions that recurrent state has absorbed
        self._images: list[list[Image]] = [[] for _ in range(slots)]

    def admit(self, slot: int, admission: Admission) -> None:
        """Record the prefix that a request finds in place."""
        end = len(admission.prefix)
        if admission.images or self._images[slot]:
            fill_rotary_shifts(self.rotary_shifts[slot], admission.images)
        self._images[slot] = admission.images
        self.tokens[slot, :end] = self.readable(slot, admission.prefix)
        self.map_pages(slot, 0, admission.prefix_pages)
        # Without recurrent state no checkpoint is loaded, and the count is another request's.
        self.folded[slot] = min(self.folded[slot], end)

    def advance(self, segment: Segment, first_row: int) -> Span:
        """Record a segment, dropping whatever the slot held from its start on."""
        slot, start, end = segment.slot, segment.start, segment.end
        folded = self.folded[slot] if start else 0
        assert folded <= start < end, "settled rows cannot be rolled back"
        assert folded <= segment.settled <= end <= segment.settled + self._capacity.unsettled_rows
        self.folded[slot] = segment.settled
        self.tokens[slot, start:end] = self.readable(slot, segment.tokens)
        self.map_pages(slot, start // PAGE_TOKENS, segment.pages)
        return Span(slot, start, first_row, end - start, folded, segment.settled)

    def tokens_with_history(self, span: Span, history: int, padding: int) -> NDArray[np.int64]:
        """Return a span's tokens after the `history` ones that precede it."""
        tokens = np.full(history + span.rows, padding, np.int64)
        known = self.tokens[span.slot, max(span.start - history, 0) : span.end]
        tokens[-len(known) :] = known
        return tokens

    def readable(self, slot: int, tokens: list[int]) -> list[int]:
        """Return the tokens as the model reads them: all of an image's are the same one."""
        if not (images := self._images[slot]):
            return tokens
        return [token if token < self._vocab else images[0].token for token in tokens]

    def map_pages(self, slot: int, first: int, pages: list[int]) -> None:
        entries = slot, slice(first, first + len(pages))
        if self.pages[entries].tolist() != pages:
            self.pages[entries] = pages
            self.page_table[entries] = torch.from_numpy(self.pages[entries])
