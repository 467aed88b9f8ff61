"""The prompt cache: prefixes, each filed under exactly the tokens that its state has absorbed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from stages.messages import PAGE_TOKENS, Capacity, CopyState, LoadState, Move, SaveState
from strata.driver.pages import Page, PagePool, Places, pages_for
from strata.driver.policy import Policy
from strata.driver.sequence import Sequence, Text

_MOVED_PAGES = 32  # at a time, so that a growing reply does not park a page every 64 tokens


def common_tokens(one: Text, other: Text) -> int:
    """Return the length of the common prefix. Most texts part early, and cost little."""
    start, length = 0, min(len(one), len(other))
    while start < length:
        end = min(16 * start + 1024, length)
        differs = one[start:end] != other[start:end]
        if differs[first := int(differs.argmax())]:
            return start + first
        start = end
    return length


@dataclass(slots=True, eq=False)
class Prefix:
    text: Text
    pages: list[Page]
    turn: int  # a prompt that repeats this many tokens goes on with the same conversation
    used_at: int  # counted in admissions
    shared: bool  # by several conversations, so that none of them supersedes it
    spare: bool  # superseded, or filed on the way through a prompt: the first to go
    parent: Prefix | None = None  # the longest cached prefix of it
    checkpoint: int | None = None

    def __len__(self) -> int:
        return len(self.text)


class Match(NamedTuple):
    prefix: Prefix | None = None
    tokens: int = 0  # how many can be reused
    fork: int = 0  # where the text parts from the known prompt that is most like it

    @property
    def pages(self) -> list[Page]:
        return self.prefix.pages[: pages_for(self.tokens)] if self.prefix else []


class PromptCache:
    def __init__(
        self, capacity: Capacity, policy: Policy, pool: PagePool, moves: list[Move]
    ) -> None:
        self._pool, self._moves, self._recurrent = pool, moves, policy.recurrent
        self.checkpoints = Places(capacity.checkpoints, capacity.parked_checkpoints)
        room = capacity.checkpoints + capacity.parked_checkpoints
        self.limit = min(policy.prompt_cache, room) if policy.recurrent else policy.prompt_cache
        self.prefixes: list[Prefix] = []
        self.parked_checkpoints = self.parked_pages = 0  # totals
        self._admissions = 0

    def match(self, text: Text) -> Match:
        """Find the most that can be reused, leaving one token to compute."""
        best, reused, fork = None, 0, 0
        for prefix in self.prefixes:
            common = common_tokens(prefix.text, text[:-1])
            if common < prefix.turn:
                fork = max(fork, common)
            if common > reused and (common == len(prefix) or not self._recurrent):
                best, reused = prefix, common
        return Match(best, reused, fork)

    def load(self, match: Match, slot: int) -> list[Page]:
        """Put a prefix's state in a slot, and return its pages. The last may be written to."""
        self._admissions += 1
        prefix, pages, pool = match.prefix, match.pages, self._pool
        if not prefix:
            return []
        prefix.used_at = self._admissions
        if self._recurrent:
            assert prefix.checkpoint is not None
            self._moves.append(LoadState(prefix.checkpoint, slot))
            prefix.shared |= prefix.spare  # a second conversation goes on from it
            prefix.spare = False
        pool.use(pages)
        parked = [page for page in pages if pool.free.is_parked(page.number)]
        # In parts, since the room that one part leaves in RAM lets others be parked.
        for first in range(0, len(parked), _MOVED_PAGES):
            part = parked[first : first + _MOVED_PAGES]
            self.make_room(len(part))
            pool.move(part, parked=False)
        if match.tokens % PAGE_TOKENS:
            pages[-1] = self._own(pages[-1], len(pages) - 1)
        return pages

    def file(self, sequence: Sequence, *, shared: bool = False, spare: bool = False) -> None:
        """Keep what a sequence has computed, as its slot stands after the windows sent so far."""
        length = sequence.filed = sequence.computed
        text, pages = sequence.text()[:length], sequence.pages[: pages_for(length)]
        new = Prefix(text, pages, min(length, sequence.turn), self._admissions, shared, spare)
        commons = [(other, common_tokens(other.text, text)) for other in self.prefixes]
        for other, common in commons:
            if common == length and (len(other) == length or not self._recurrent):
                other.used_at, other.shared = new.used_at, other.shared or shared
                other.spare &= spare
                return
        self._pool.keep(pages)
        self.prefixes.append(new)
        for other, common in commons:
            self._relate(new, other, common)
        if new.parent and length > sequence.turn:
            new.parent.used_at = new.used_at  # a long reply must not age its own prompt
        if len(self.prefixes) > self.limit:
            self._drop(min(self.prefixes, key=self._value))
        if self._recurrent and new in self.prefixes:
            new.checkpoint = self._take_checkpoint()
            self._moves.append(SaveState(sequence.slot, new.checkpoint))

    def make_room(self, count: int) -> None:
        """Free `count` pages on the device, which the pool must have available."""
        free = self._pool.free
        while (short := count - len(free.device)) > 0:
            # A sequence that uses a prefix's last page uses all the others too.
            idle = [prefix for prefix in self.prefixes if not prefix.pages[-1].users]
            idle.sort(key=self._value)
            if not free.ram:
                self._drop(idle[0])
                continue
            movable = next(filter(None, map(self._movable_pages, idle)))
            pages = movable[-min(max(short, _MOVED_PAGES), len(free.ram)) :]
            self._pool.move(pages, parked=True)
            self.parked_pages += len(pages)

    def _movable_pages(self, prefix: Prefix) -> list[Page]:
        is_parked = self._pool.free.is_parked
        return [page for page in prefix.pages if not page.users and not is_parked(page.number)]

    def _own(self, page: Page, index: int) -> Page:
        """Others rely on the rows of a partly filled page that its new user would overwrite."""
        if self._pool.available:
            self.make_room(1)
            return self._pool.copy(page)
        # The pool has no page for a copy, so the cache gives this one up.
        for prefix in [each for each in self.prefixes if page in each.pages[index : index + 1]]:
            self._drop(prefix)
        return page

    def _relate(self, new: Prefix, other: Prefix, common: int) -> None:
        # A reply often comes back changed, as without its reasoning, so only a prompt supersedes.
        reliable = len(new) == new.turn or not self._recurrent
        if reliable and not new.spare and not other.shared and other.turn <= common:
            other.spare |= other.turn < new.turn
        if common == len(other) and not self._recurrent:
            self._drop(other)
        elif common == len(other) and common > len(new.parent or ()):
            new.parent = other
        elif common == len(new) and common > len(other.parent or ()):
            other.parent = new

    def _value(self, prefix: Prefix) -> tuple[bool, float]:
        """Weigh the tokens that only this prefix saves against the time since it was used.

        By age alone a few side requests would push out a long conversation. One that has been
        silent for long has probably ended, and must not keep shorter ones out.
        """
        parent = prefix.parent
        while parent and parent.spare:
            parent = parent.parent
        age = 1 + self._admissions - prefix.used_at
        silence = max(age / (2 * self.limit), 1.0)
        return not prefix.spare, (len(prefix) - len(parent or ())) / (age * silence**3)

    def _take_checkpoint(self) -> int:
        """Return a free checkpoint: on the device if that has any, by parking another."""
        free = self.checkpoints
        if not free.device:
            residents = [
                prefix
                for prefix in self.prefixes
                if prefix.checkpoint is not None and not free.is_parked(prefix.checkpoint)
            ]
            self.parked_checkpoints += 1
            if not residents:
                return free.take(parked=True)
            victim = min(residents, key=self._value)
            source, victim.checkpoint = victim.checkpoint, free.take(parked=True)
            assert source is not None
            self._moves.append(CopyState(source, victim.checkpoint))
            return source
        return free.take()

    def _drop(self, prefix: Prefix) -> None:
        self.prefixes.remove(prefix)
        self._pool.forget(prefix.pages)
        if prefix.checkpoint is not None:
            self.checkpoints.give_back(prefix.checkpoint)
        for other in self.prefixes:
            if other.parent is prefix:
                other.parent = prefix.parent
