"""Who waits and who runs: gives sequences their slots and pages, and takes them back."""

from __future__ import annotations

import heapq
from bisect import insort
from operator import attrgetter

from stages.messages import PAGE_TOKENS, Admission, Capacity, Move
from strata.driver import cuts
from strata.driver.cache import Match, PromptCache, common_tokens
from strata.driver.pages import PagePool, pages_for
from strata.driver.policy import Policy
from strata.driver.sequence import Counts, Sequence

_ARRIVAL = attrgetter("arrival")


class Roster:
    """The oldest sequence is never preempted and always fits, so every job ends in its turn."""

    def __init__(self, capacity: Capacity, policy: Policy) -> None:
        self._recurrent = policy.recurrent
        self.moves: list[Move] = []  # they go ahead of the next window's rows
        self.pool = PagePool(capacity, self.moves)
        self.cache = PromptCache(capacity, policy, self.pool, self.moves)
        self.free_slots = list(range(capacity.slots))
        self.totals = Counts()
        self.preemptions = 0
        # All oldest first.
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.reading: list[Sequence] = []  # running, with prompt rows yet to send
        self.ready: dict[Sequence, None] = {}  # for a step; the longest wait first
        self._may_admit = False

    @property
    def streams(self) -> int:
        """How many sequences decode, or will once the windows in flight return."""
        return len(self.running) - len(self.reading)

    def add(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=_ARRIVAL)
        self._may_admit = True

    def remove(self, sequence: Sequence) -> None:
        """Its slot is free at once, even with rows in flight, since stages run windows in order."""
        self._may_admit = True
        if sequence.slot < 0:
            self.waiting.remove(sequence)
            return
        saving = sequence.computed - sequence.filed
        if self._caches(sequence) and saving >= (cuts.STEP_SAVING if self._recurrent else 1):
            self.cache.file(sequence)
        for check in sequence.checks:
            check.live = False
        self.pool.release(sequence.pages)
        heapq.heappush(self.free_slots, sequence.slot)
        sequence.slot, sequence.pages, sequence.checks = -1, [], []
        self.running.remove(sequence)
        self.ready.pop(sequence, None)
        if sequence in self.reading:
            self.reading.remove(sequence)

    def admit(self) -> None:
        """Start waiting sequences in order. Only one that waits for a prefix is passed over."""
        if not self._may_admit:
            return
        self._may_admit = False
        for sequence in self.waiting[:]:
            if not self.free_slots:
                return
            if self._follows(sequence):
                continue
            match = self.cache.match(sequence.text()) if self._caches(sequence) else Match()
            if self._find_leader(sequence, match):
                continue
            if not self._fits(sequence, match):
                return
            self._start(sequence, match)

    def cover(self, sequence: Sequence, tokens: int) -> int:
        """Take pages for `tokens` positions, as far as others spare them. Return how many."""
        if tokens <= len(sequence.pages) * PAGE_TOKENS:
            return tokens
        count = min(pages_for(tokens) - len(sequence.pages), self.pool.available)
        self.cache.make_room(count)
        sequence.pages += self.pool.take(count)
        return min(tokens, len(sequence.pages) * PAGE_TOKENS)

    def make_way(self, sequence: Sequence) -> bool:
        """Find the page for a sequence's next row, at the youngest's expense if need be.

        One with a window in flight is waited for: it could not resume from the state that the
        window leaves without the tokens that the window gives.
        """
        known = len(sequence.tokens)
        while sequence.slot >= 0 and self.cover(sequence, known) < known:
            youngest = self.running[-1]
            if youngest.checks:
                return False
            self.remove(youngest)
            self.add(youngest)
            self.preemptions += 1
        return sequence.slot >= 0

    def note_chunk(self, sequence: Sequence) -> None:
        """File the prefix that a chunk just sent has completed, if it is one to keep."""
        passed = [cut for cut in sequence.cuts if cut.position <= sequence.computed]
        if passed:
            del sequence.cuts[: len(passed)]
            self.cache.file(sequence, shared=passed[-1].shared and self._recurrent)
            self._may_admit = True
        elif self._recurrent and self._caches(sequence) and cuts.interval_has_passed(sequence):
            self.cache.file(sequence, spare=True)
        if not sequence.unread_tokens:
            self.reading.remove(sequence)

    def _caches(self, sequence: Sequence) -> bool:
        return sequence.job.cache_prompt and self.cache.limit > 0

    def _follows(self, sequence: Sequence) -> bool:
        if not sequence.leader:
            return False
        leader, position = sequence.leader
        return leader.slot >= 0 and leader.computed < position

    def _find_leader(self, sequence: Sequence, match: Match) -> bool:
        """Wait for a sequence that is reading the same new prefix, rather than read it twice."""
        if sequence.leader or not self._caches(sequence):
            sequence.leader = None
            return False
        for leader in filter(self._caches, self.reading):
            common = common_tokens(leader.text(), sequence.text()[:-1])
            if common - cuts.CHUNK_SAVING >= match.tokens and common > leader.computed:
                sequence.leader = leader, cuts.cut_for_follower(leader, common)
                return True
        return False

    def _fits(self, sequence: Sequence, match: Match) -> bool:
        """Leave a page for each running sequence, or the newcomer would soon be preempted."""
        in_use = sum(page.users > 0 for page in match.pages[: match.tokens // PAGE_TOKENS])
        needed = pages_for(len(sequence.tokens)) - in_use
        return needed + len(self.running) <= self.pool.available

    def _start(self, sequence: Sequence, match: Match) -> None:
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_ARRIVAL)
        insort(self.reading, sequence, key=_ARRIVAL)
        sequence.slot = heapq.heappop(self.free_slots)
        sequence.pages = self.cache.load(match, sequence.slot)
        sequence.computed = sequence.filed = match.tokens
        job, prefix_pages = sequence.job, [page.number for page in sequence.pages]
        prefix = sequence.tokens[: match.tokens]
        sequence.admission = Admission(
            job.sampling, len(job.prompt), prefix, prefix_pages, job.images, job.grammar
        )
        sequence.cuts = cuts.plan_cuts(sequence, match.fork) if self._caches(sequence) else []
        self.cover(sequence, len(sequence.tokens))
        if sequence.started_at is None:
            self.totals.cached_tokens += match.tokens - sequence.counts.cached_tokens
            sequence.counts.cached_tokens = match.tokens
