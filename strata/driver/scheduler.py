"""Decides which window goes next, and takes in the verdicts.

Stages run windows in the order they are sent. So a rollback, a cancellation or a move of state
never waits for a window in flight: it only has to be sent after it.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict
from itertools import count
from typing import Any, Literal

from stages.messages import STEP_ROWS, Capacity, Draft, Sample, Verdict, Window
from strata.driver.acceptance import score
from strata.driver.costs import ChunkCosts, Timing, step_of
from strata.driver.pages import pages_for
from strata.driver.policy import Policy
from strata.driver.protocol import Activity, Job, Output, SlotUse
from strata.driver.roster import Roster
from strata.driver.sequence import Check, Flight, Kind, Sequence
from strata.driver.timeline import Timeline
from strata.driver.windows import Composer

_STALL_SECONDS = 0.33  # the longest that a stream should wait for a token while a prompt is read


class Scheduler:
    def __init__(
        self, capacity: Capacity, policy: Policy, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        assert capacity.pages >= pages_for(capacity.context_tokens)
        assert capacity.unsettled_rows >= policy.unsettled_rows
        self._capacity, self._policy, self._clock = capacity, policy, clock
        self._roster = Roster(capacity, policy)
        self._composer = Composer(capacity, policy, self._roster)
        self._chunk_costs = ChunkCosts(policy.stages)
        self._sequences: dict[int, Sequence] = {}  # by job id
        self._arrivals = count()
        self._flights: deque[Flight] = deque()
        self._lessons: deque[tuple[Flight, Verdict, float]] = deque()
        self._free_groups = list(reversed(range(policy.groups)))
        self._chunks_in_flight = 0
        self._step_seconds = 0.0  # what the latest window of steps took
        self._serial = self._chunk_serial = 0  # of the latest window, and the latest of prompts
        self._prompt_windows = self._prompt_tokens = self._generated_tokens = 0
        self._timeline = Timeline(policy.stages)
        self._windows_by_group = [0] * policy.groups

    @property
    def windows_in_flight(self) -> int:
        return len(self._flights)

    def describe(self) -> dict[str, Any]:
        """Another thread may call this: it reads numbers and lengths, and walks nothing."""
        capacity, roster, cache = self._capacity, self._roster, self._roster.cache
        held_pages = capacity.pages - len(roster.pool.free.device)
        return {
            "waiting": len(roster.waiting),
            "slots": capacity.slots,
            "free_slots": len(roster.free_slots),
            "pages": capacity.pages,
            "free_pages": roster.pool.available,
            "cached_pages": held_pages - (capacity.pages - roster.pool.available),
            "cached_prefixes": len(cache.prefixes),
            "windows": self._serial,
            "prompt_windows": self._prompt_windows,
            "windows_by_group": self._windows_by_group.copy(),
            "prompt_tokens": self._prompt_tokens,
            "generated_tokens": self._generated_tokens,
            **asdict(roster.totals),
            "preemptions": roster.preemptions,
            "parked_checkpoints": cache.parked_checkpoints,
            "parked_pages": cache.parked_pages,
        }

    def activity(self, run: str, after: int) -> Activity:
        """Another thread may call this too. See `Timeline.read`."""
        slots = [
            SlotUse(each.slot, len(each.job.prompt), len(each.tokens), each.computed)
            for each in self._roster.running.copy()
        ]
        held = [use for use in slots if use.slot >= 0]  # one may have left since the copy
        return Activity(held, self._timeline.read(run, after, self._clock()))

    def add(self, job: Job) -> None:
        limit = min(len(job.prompt) + job.max_tokens, self._capacity.context_tokens)
        sequence = Sequence(job, next(self._arrivals), list(job.prompt), limit)
        self._sequences[job.id] = sequence
        self._roster.add(sequence)

    def cancel(self, job_id: int) -> None:
        """Forget a job, which may have finished already."""
        if sequence := self._sequences.pop(job_id, None):
            self._roster.remove(sequence)

    def schedule(self) -> Window | None:
        """Return the next window to send, if there is work and room for it."""
        self._roster.admit()
        window = None
        if self._policy.pipeline_windows:
            window = self._steps() or self._chunks() or self._guesses()
        elif len(self._flights) < self._policy.groups:
            window = self._chunks() or self._steps()
        window = window or self._sequels()
        # Learning waits until the stages have all their work.
        while not window and self._lessons:
            self._learn_steps(*self._lessons.popleft())
        return window

    def apply(self, verdict: Verdict) -> list[Output]:
        """Take in the oldest window's samples, and return what the front end has to hear."""
        assert verdict.serial == self._serial - len(self._flights) + 1
        flight, now = self._flights.popleft(), self._clock()
        if flight.kind is Kind.PROMPT:
            self._chunks_in_flight -= 1
            self._prompt_tokens += flight.rows
            self._learn_chunks(flight, verdict)
        elif self._policy.spec_rows:
            self._lessons.append((flight, verdict, now))
        if flight.kind is Kind.STEP:
            self._free_groups.append(flight.group)
            self._step_seconds = sum(verdict.stage_seconds)
        totals = self._roster.totals
        tokens = self._generated_tokens
        drafted, accepted = totals.drafted_tokens, totals.accepted_tokens
        outputs = self._hear(flight, verdict, now)
        self._timeline.record(
            flight,
            verdict,
            now,
            self._generated_tokens - tokens,
            totals.drafted_tokens - drafted,
            totals.accepted_tokens - accepted,
        )
        return outputs

    def _hear(self, flight: Flight, verdict: Verdict, now: float) -> list[Output]:
        outputs, drafts = [], verdict.drafts or [[]] * len(flight.checks)
        for check, samples, proposed in zip(flight.checks, verdict.samples, drafts, strict=True):
            if check.live:
                flight.credits.append(check.sequence.credits)
                outputs.append(self._extend(check, samples, proposed, now))
            elif check.segment.guess:
                check.sequence.guessing = False
        return outputs

    def _steps(self) -> Window | None:
        roster = self._roster
        while roster.ready and self._free_groups:
            streams = len(roster.ready)
            if checks := self._composer.steps():
                group = self._free_groups.pop()
                self._windows_by_group[group] += 1
                return self._send(Flight(Kind.STEP, checks, group))
            if len(roster.ready) == streams:  # else one was preempted, and the next may fit
                break
        return None

    def _chunks(self) -> Window | None:
        roster, policy = self._roster, self._policy
        # Every stream that is ready has a window between two chunks.
        if not roster.reading or (
            roster.ready and next(iter(roster.ready)).serial <= self._chunk_serial
        ):
            return None
        others_decode = roster.streams > 0
        # Alone, one more chunk than stages hides the links.
        most = policy.stages + (not others_decode) if policy.pipeline_windows else 1
        if self._chunks_in_flight >= most:
            return None
        rows = self._capacity.window_rows
        if others_decode:
            depth = max(sequence.computed for sequence in roster.reading)
            seconds = max(_STALL_SECONDS - self._step_seconds, _STALL_SECONDS / 2)
            rows = min(rows, self._chunk_costs.rows_within(seconds, depth, most))
        checks = self._composer.chunks(rows)
        window = self._send(Flight(Kind.PROMPT, checks))
        self._chunks_in_flight += 1
        self._prompt_windows += 1
        self._chunk_serial = window.serial
        for check in checks:
            if check.sequence.started_at is None:
                check.sequence.started_at = self._clock()
            roster.note_chunk(check.sequence)
        return window

    def _guesses(self) -> Window | None:
        roster, policy = self._roster, self._policy
        if len(self._flights) >= policy.stages or not policy.guesses:
            return None
        if roster.ready or roster.reading:
            return None
        for flight in self._flights:
            if flight.weighed or flight.kind is Kind.PROMPT:
                continue
            firsts = [check for check in flight.checks if check.live]
            if not firsts or any(check.sequence.guessing for check in firsts):
                continue
            flight.weighed = True
            first = step_of(len(flight.checks), flight.rows, flight.draft_steps)
            if checks := self._composer.guesses(firsts, first):
                flight.followed = True
                for check in checks:
                    check.sequence.guessing = True
                    check.sequence.counts.guesses += 1
                roster.totals.guesses += len(checks)
                return self._send(Flight(Kind.GUESS, checks))
        return None

    def _sequels(self) -> Window | None:
        """The stage then need not wait for a verdict to come here and a window to go back."""
        roster = self._roster
        if not self._policy.sequels or len(self._flights) != 1 or roster.ready or roster.reading:
            return None
        (flight,) = self._flights
        if flight.kind is Kind.PROMPT:
            return None
        if not (checks := self._composer.sequels([each for each in flight.checks if each.live])):
            return None
        self._windows_by_group[flight.group] += 1
        return self._send(Flight(Kind.SEQUEL, checks, flight.group))

    def _send(self, flight: Flight) -> Window:
        self._serial += 1
        segments = []
        for check in flight.checks:
            segment = check.segment
            segments.append(segment)
            check.sequence.serial = self._serial
            flight.rows += len(segment.tokens)
            flight.draft_steps = max(flight.draft_steps, segment.drafts)
        moves = self._roster.moves.copy()
        self._roster.moves.clear()
        flight.moved = bool(moves)
        flight.sent_at, flight.alone = self._clock(), not self._flights
        self._flights.append(flight)
        return Window(self._serial, segments, moves=moves)

    def _extend(
        self, check: Check, samples: list[Sample], drafts: list[Draft], now: float
    ) -> Output:
        sequence, segment = check.sequence, check.segment
        del sequence.checks[0]
        samples, finish = _append(sequence, samples)
        sequence.computed = len(sequence.tokens) - 1
        self._generated_tokens += len(samples)
        counts, totals = sequence.counts, self._roster.totals
        if drafted := segment.outputs - 1:
            counts.drafted_tokens += drafted
            totals.drafted_tokens += drafted
            counts.accepted_tokens += len(samples) - 1
            totals.accepted_tokens += len(samples) - 1
        if finish:
            self.cancel(sequence.job.id)
        else:
            if self._policy.spec_rows:
                self._composer.drafter.hear(sequence, drafts, segment.drafts)
            self._go_on(sequence)
        if sequence.first_token_at is None:
            sequence.first_token_at = now
        assert sequence.started_at is not None
        return Output(
            id=sequence.job.id,
            samples=samples,
            finish=finish,
            prompt_seconds=sequence.first_token_at - sequence.started_at,
            decode_seconds=now - sequence.first_token_at,
            cached_tokens=counts.cached_tokens,
            drafted_tokens=counts.drafted_tokens,
            accepted_tokens=counts.accepted_tokens,
            guesses=counts.guesses,
            held_guesses=counts.held_guesses,
        )

    def _go_on(self, sequence: Sequence) -> None:
        """A sequel, or a guess that holds, is the next step. Else one has to be sent."""
        if sequence.checks:
            ahead = sequence.checks[0].segment
            if not ahead.guess:
                sequence.computed += 1
                return
            if ahead.start == sequence.computed and ahead.tokens[0] == sequence.tokens[-1]:
                sequence.computed += 1
                sequence.guessing = False
                sequence.counts.held_guesses += 1
                self._roster.totals.held_guesses += 1
                return
            sequence.checks.pop().live = False
        self._roster.ready[sequence] = None

    def _learn_chunks(self, flight: Flight, verdict: Verdict) -> None:
        spans = [(check.segment.start, len(check.segment.tokens)) for check in flight.checks]
        if verdict.stage_seconds and max(rows for _, rows in spans) > STEP_ROWS:
            depths = sum(rows * (start + rows / 2) for start, rows in spans)
            self._chunk_costs.learn(flight.rows, depths, verdict.stage_seconds)

    def _learn_steps(self, flight: Flight, verdict: Verdict, arrived_at: float) -> None:
        for check in flight.checks:
            score(check.sequence.forecasts, check.sequence.tokens)
        if self._policy.always or not all(verdict.samples):
            return
        segments = len(flight.checks)
        step = step_of(segments, flight.rows, flight.draft_steps)
        prices = self._composer.prices(segments)
        prices.count(step, sum(map(len, verdict.samples)))
        prices.credit(flight.credits)
        if verdict.stage_seconds and not flight.moved:
            latency = arrived_at - flight.sent_at if flight.alone else None
            timing = Timing(
                verdict.stage_seconds, latency, flight.kind is Kind.GUESS, flight.followed
            )
            prices.costs.learn(step, timing)


def _append(
    sequence: Sequence, samples: list[Sample]
) -> tuple[list[Sample], Literal["stop", "length"] | None]:
    """Add samples to the text as far as the reply goes. Return those, and why it ends."""
    tokens, stops = sequence.tokens, sequence.job.stop_tokens
    for kept, sample in enumerate(samples, 1):
        tokens.append(sample.token)
        if sample.token in stops:
            return samples[:kept], "stop"
        if len(tokens) >= sequence.limit:
            return samples[:kept], "length"
    return samples, None
