"""Hands out the pages of the KV stores. A page has the same number on every stage."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from stages.messages import PAGE_TOKENS, Capacity, CopyPages, Move


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Places:
    """Free numbers of pages or checkpoints: first those on the device, then those in RAM.

    The lowest is given first, so that a CPU stage touches no more memory than it needs.
    """

    def __init__(self, on_device: int, in_ram: int) -> None:
        self._on_device = on_device
        self.device = list(range(on_device))
        self.ram = list(range(on_device, on_device + in_ram))

    def is_parked(self, number: int) -> bool:
        return number >= self._on_device

    def take(self, *, parked: bool = False) -> int:
        return heapq.heappop(self.ram if parked else self.device)

    def give_back(self, number: int) -> None:
        heapq.heappush(self.ram if self.is_parked(number) else self.device, number)


@dataclass(slots=True, eq=False)
class Page:
    number: int  # changes when it is parked or fetched, for all who hold it
    users: int = 1  # running sequences
    keepers: int = 0  # cached prefixes


class PagePool:
    """Counts who holds each page.

    Stages run windows and their moves in order, so a page may be given out again at once, even if
    a window in flight still writes to it.
    """

    def __init__(self, capacity: Capacity, moves: list[Move]) -> None:
        self.free = Places(capacity.pages, capacity.parked_pages)
        self.available = capacity.pages  # those without users: free, or the cache's to give up
        self._moves = moves

    def take(self, count: int) -> list[Page]:
        self.available -= count
        return [Page(self.free.take()) for _ in range(count)]

    def use(self, pages: Iterable[Page]) -> None:
        for page in pages:
            self.available -= not page.users
            page.users += 1

    def release(self, pages: Iterable[Page]) -> None:
        for page in pages:
            page.users -= 1
            self.available += not page.users
            self._free_if_unheld(page)

    def keep(self, pages: Iterable[Page]) -> None:
        for page in pages:
            page.keepers += 1

    def forget(self, pages: Iterable[Page]) -> None:
        for page in pages:
            page.keepers -= 1
            self._free_if_unheld(page)

    def copy(self, page: Page) -> Page:
        """Exchange a shared page for a copy that its user may write to."""
        (own,) = self.take(1)
        self._moves.append(CopyPages([page.number], [own.number]))
        self.release([page])
        return own

    def move(self, pages: Sequence[Page], *, parked: bool) -> None:
        """Take pages from the device to RAM, or back."""
        sources = [page.number for page in pages]
        for page in pages:
            self.free.give_back(page.number)
            page.number = self.free.take(parked=parked)
        self._moves.append(CopyPages(sources, [page.number for page in pages]))

    def _free_if_unheld(self, page: Page) -> None:
        if not page.users and not page.keepers:
            self.free.give_back(page.number)
