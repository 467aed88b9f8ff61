"""Hands out the pages of the KV stores. A page has the same number on every stage."""

from __future__ import annotations

import heapq
from collections.abc import Iterable

from stages.messages import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PageAllocator:
    """Gives the lowest free page first, so that a CPU stage touches no more RAM than it needs."""

    def __init__(self, pages: int) -> None:
        self._free = list(range(pages))

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        return [heapq.heappop(self._free) for _ in range(count)]

    def give_back(self, pages: Iterable[int]) -> None:
        for page in pages:
            heapq.heappush(self._free, page)
