"""Composes windows of prompt chunks, of steps, and of the guesses or sequels behind steps."""

from __future__ import annotations

from itertools import islice

from stages.messages import LATEST_SAMPLE, PAGE_TOKENS, STEP_ROWS, Capacity, Segment
from strata.driver.costs import Step, step_of
from strata.driver.drafts import NO_CHOICE, Choice, Drafter
from strata.driver.pages import pages_for
from strata.driver.policy import Policy
from strata.driver.prices import Prices
from strata.driver.roster import Roster
from strata.driver.sequence import Check, Sequence

_SEQUEL = Choice([LATEST_SAMPLE])


class Composer:
    """Each method records its segments as sent, so the caller must send them."""

    def __init__(self, capacity: Capacity, policy: Policy, roster: Roster) -> None:
        self._capacity, self._policy, self._roster = capacity, policy, roster
        self.drafter = Drafter(policy)
        steps = min(policy.mtp_drafts, capacity.drafts)
        sizes = range(capacity.slots.bit_length())
        self._prices = [Prices(policy, steps, capacity.step_rows) for _ in sizes]

    def prices(self, segments: int) -> Prices:
        """Rows cost more in a fuller batch, so each doubling of it has prices of its own."""
        return self._prices[segments.bit_length() - 1]

    def chunks(self, rows: int) -> list[Check]:
        """Fill a window with prompts, the shortest first. The oldest gets at least half."""
        oldest, *others = self._roster.reading
        free, sizes = rows - min(self._next_rows(oldest), -(-rows // 2)), {}
        for sequence in sorted(others, key=self._next_rows):
            if size := min(self._next_rows(sequence), free):
                sizes[sequence] = size
                free -= size
        sizes = {oldest: min(self._next_rows(oldest), rows - sum(sizes.values()))} | sizes
        # Short segments alone make a window of steps, which has a limit of its own.
        free = rows if max(sizes.values()) > STEP_ROWS else self._capacity.step_rows
        checks = []
        for sequence, wanted in sizes.items():
            if size := min(wanted, free):
                checks.append(self._chunk(sequence, size))
                free -= size
        return checks

    def steps(self) -> list[Check]:
        """Fill a window with one group: its share of the streams, those that waited longest.

        No stream belongs to a group, so the groups stay even as requests come and go.
        """
        roster, free = self._roster, self._capacity.step_rows
        share = -(-roster.streams // self._policy.groups)
        members = list(islice(roster.ready, min(share, free)))
        prices, drafting = self.prices(len(members)), self._drafts_allowed()
        draft_steps = probe_rows = 0
        if drafting:
            prices.refresh(len(members), roster.streams)
            draft_steps, probe_rows = prices.probe(len(members)) or (prices.draft_steps, 0)
            if members[0].probe_rows < 0:
                draft_steps = 0  # this is the bare window that a probe asked for
        checks = []
        for sequence in members:
            if not free or not roster.make_way(sequence):
                break
            del roster.ready[sequence]
            start, choice = sequence.computed, NO_CHOICE
            if drafting:
                room = self._room(sequence, start, free)
                choice = self.drafter.drafts(sequence, room, prices, alone=len(roster.running) == 1)
                sequence.probe_rows = probe_rows or sequence.probe_rows
            sequence.computed += 1
            checks.append(self._step(sequence, start, choice, draft_steps))
            free -= 1 + len(choice.tokens)
        return checks

    def guesses(self, firsts: list[Check], first: Step) -> list[Check]:
        """Fill a window with a guess behind each of `firsts`, if that is expected to pay."""
        if not self._drafts_allowed():
            return []
        prices, free = self.prices(len(firsts)), self._capacity.step_rows
        # A probe needs a step, and one for the bare cost of a window needs it to run alone.
        if prices.probe_is_due or firsts[0].sequence.probe_rows < 0:
            return []
        prices.refresh(len(firsts), self._roster.streams)
        choices = {}
        for check in firsts:
            sequence, segment = check.sequence, check.segment
            if (room := self._room(sequence, segment.end, free)) >= 0:
                choice = self.drafter.guess(sequence, segment.tokens[1:], room, prices)
                if choice.tokens:
                    choices[check] = choice
                    free -= len(choice.tokens)
        if not self._policy.always and not (
            len(choices) == len(firsts) and self._pays(choices, first, prices)
        ):
            return []
        return [
            self._step(check.sequence, check.segment.end, choice, prices.draft_steps)
            for check, choice in choices.items()
        ]

    def sequels(self, firsts: list[Check]) -> list[Check]:
        """Fill a window with the step after each of `firsts`, unless that could have drafts."""
        if self._drafts_allowed() or any(len(check.segment.tokens) > 1 for check in firsts):
            return []
        return [
            self._step(check.sequence, check.segment.end, _SEQUEL, 0)
            for check in firsts
            if self._room(check.sequence, check.segment.end, 1) >= 0
        ]

    def _pays(self, choices: dict[Check, Choice], first: Step, prices: Prices) -> bool:
        """Streams that share a window wait for one another, so all their guesses have to hold."""
        chance, tokens, rows = 1.0, 0.0, 0
        for check, choice in choices.items():
            chance *= check.chance * choice.hold_chance
            tokens += 1 + choice.accepted
            rows += len(choice.tokens)
        guess = step_of(len(choices), rows, prices.draft_steps)
        if (gain := prices.guess_gain(first, guess, chance, tokens)) <= 0:
            return False
        for check, choice in choices.items():
            ahead = len(check.segment.tokens) - 1
            self.drafter.credit_guess(check.sequence, ahead, choice, gain / len(choices))
        return True

    def _drafts_allowed(self) -> bool:
        policy = self._policy
        return policy.spec_rows > 0 and (policy.batch_drafts or self._roster.streams <= 1)

    def _next_rows(self, sequence: Sequence) -> int:
        """Return how many prompt rows may go in one segment."""
        if sequence.cuts and self._policy.recurrent:
            return sequence.cuts[0].position - sequence.computed
        return sequence.unread_tokens

    def _room(self, sequence: Sequence, start: int, free_rows: int) -> int:
        """Return how many drafts may follow a row at `start`: -1 if even that row has no use."""
        rows = min(free_rows, self._policy.segment_rows, sequence.limit - 1 - start)
        return self._roster.cover(sequence, start + rows) - start - 1

    def _chunk(self, sequence: Sequence, rows: int) -> Check:
        start = sequence.computed
        end = sequence.computed = start + rows
        last, drafts = end == len(sequence.tokens), 0
        if last and self._drafts_allowed():
            streams = self._roster.streams + 1
            wanted = self.prices(-(-streams // self._policy.groups)).draft_steps
            drafts = self._draft_steps(sequence, end, end, wanted)
        segment = Segment(
            slot=sequence.slot,
            start=start,
            tokens=sequence.tokens[start:end],
            settled=end,
            pages=_page_numbers(sequence, start, end + drafts),
            outputs=int(last),
            next_token=None if last else sequence.tokens[end],
            drafts=drafts,
            admission=sequence.admission,
        )
        sequence.admission = None
        check = Check(sequence, segment, live=last)
        if last:
            sequence.checks.append(check)
        return check

    def _step(self, sequence: Sequence, start: int, choice: Choice, draft_steps: int) -> Check:
        tokens = choice.tokens if sequence.checks else [sequence.tokens[-1], *choice.tokens]
        end = start + len(tokens)
        drafts = draft_steps and self._draft_steps(sequence, start + 1, end, draft_steps)
        segment = Segment(
            slot=sequence.slot,
            start=start,
            tokens=tokens,
            settled=sequence.computed,
            pages=_page_numbers(sequence, start, end + drafts),
            outputs=len(tokens),
            drafts=drafts,
            guess=bool(sequence.checks) and choice is not _SEQUEL,
        )
        check = Check(sequence, segment, choice.chance)
        sequence.checks.append(check)
        return check

    def _draft_steps(self, sequence: Sequence, first_sample: int, end: int, wanted: int) -> int:
        """Ask for no MTP draft that could never get a row, or whose own KV has no page."""
        count = min(wanted, sequence.limit - first_sample - 2, self._capacity.context_tokens - end)
        return self._roster.cover(sequence, end + count) - end if count > 0 else 0


def _page_numbers(sequence: Sequence, start: int, end: int) -> list[int]:
    return [page.number for page in sequence.pages[start // PAGE_TOKENS : pages_for(end)]]
