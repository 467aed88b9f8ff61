"""The host's record of each slot: what it holds, and how much of that is final."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray

from stages.batch import Span
from stages.messages import PAGE_TOKENS, Admission, Capacity, Image, Segment


def rotary_positions(indices: NDArray[np.int64], images: list[Image]) -> NDArray[np.int64]:
    """Return the time, height and width positions of the tokens at some indices, or one for all.

    An image's tokens share a time and lie on its grid. Text goes on after its longer side.
    """
    if not images:
        return indices[:, None]
    positions, saved = indices[:, None].repeat(3, 1), 0
    for image in images:
        inside, after = (indices >= image.start) & (indices < image.end), indices >= image.end
        rows, columns = np.divmod(indices[inside] - image.start, image.columns)
        positions[inside] = image.start - saved + np.stack([0 * rows, rows, columns], 1)
        saved += image.rows * image.columns - max(image.rows, image.columns)
        positions[after] = indices[after, None] - saved
    return positions


class Slots:
    def __init__(self, capacity: Capacity, vocab: int, device: torch.device) -> None:
        self._capacity, self._vocab = capacity, vocab
        slots, context = capacity.slots, capacity.context_tokens
        self.tokens = np.zeros((slots, context), np.int32)
        self.rotary_positions = np.zeros((slots, context, 3), np.int32)
        self.pages = np.zeros((slots, -(-context // PAGE_TOKENS)), np.int32)
        self.page_table = torch.zeros(self.pages.shape, dtype=torch.int32, device=device)
        self.folded = [0] * slots  # positions that recurrent state has absorbed
        self._images: list[list[Image]] = [[] for _ in range(slots)]

    def admit(self, slot: int, admission: Admission) -> None:
        """Record the prefix that a request finds in place."""
        end = len(admission.prefix)
        self._images[slot] = admission.images
        self._record(slot, 0, admission.prefix, end)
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
        self._record(slot, start, segment.tokens, end + segment.drafts)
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

    def _record(self, slot: int, start: int, tokens: list[int], rotary_end: int) -> None:
        self.tokens[slot, start : start + len(tokens)] = self.readable(slot, tokens)
        rotary = self.rotary_positions[slot, start:rotary_end]
        rotary[:] = rotary_positions(np.arange(start, start + len(rotary)), self._images[slot])

    def map_pages(self, slot: int, first: int, pages: list[int]) -> None:
        entries = slot, slice(first, first + len(pages))
        if self.pages[entries].tolist() != pages:
            self.pages[entries] = pages
            self.page_table[entries] = torch.from_numpy(self.pages[entries])
