"""Decides what each window holds.

There are no phases. A job has tokens that are known and a count of those computed, and a window
closes as much of the gaps as its rows allow. A prompt chunk and a decode step differ only in size.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from stages.messages import PAGE_TOKENS, Admission, Capacity, Sample, Segment, Verdict, Window
from strata.driver.pages import PageAllocator, pages_for
from strata.driver.protocol import Job, Output

MAX_WINDOWS_IN_FLIGHT = 1


@dataclass(slots=True)
class _Sequence:
    """A job that holds a slot."""

    job: Job
    slot: int
    tokens: list[int]  # the prompt, then the reply
    computed_tokens: int = 0  # those in flight count
    pages: list[int] = field(default_factory=list)
    started_at: float = 0.0
    first_token_at: float | None = None

    @property
    def pending_tokens(self) -> int:
        return len(self.tokens) - self.computed_tokens


class Scheduler:
    def __init__(self, capacity: Capacity, clock: Callable[[], float] = time.perf_counter) -> None:
        assert capacity.pages >= capacity.slots * pages_for(capacity.context_tokens)
        self._capacity = capacity
        self._clock = clock
        self._allocator = PageAllocator(capacity.pages)
        self._waiting: dict[int, Job] = {}  # by id, oldest first
        self._slots: list[_Sequence | None] = [None] * capacity.slots
        self._in_flight: dict[int, list[_Sequence]] = {}  # by serial, one for each segment
        self._serial = 0

    @property
    def windows_in_flight(self) -> int:
        return len(self._in_flight)

    def describe(self) -> dict[str, int]:
        return {
            "waiting": len(self._waiting),
            "slots": self._capacity.slots,
            "free_slots": self._slots.count(None),
            "pages": self._capacity.pages,
            "free_pages": self._allocator.free_pages,
        }

    def add(self, job: Job) -> None:
        self._waiting[job.id] = job

    def cancel(self, job_id: int) -> None:
        """Forget a job, which may have finished already.

        Its slot is free at once, even with rows in flight, since stages run windows in order.
        """
        self._waiting.pop(job_id, None)
        for sequence in self._slots:
            if sequence and sequence.job.id == job_id:
                self._release(sequence)

    def schedule(self) -> Window | None:
        """Return the next window to send, if there is work and room for it."""
        if len(self._in_flight) >= MAX_WINDOWS_IN_FLIGHT:
            return None
        self._admit()
        # The shortest gaps go first, so that a long prompt takes only the rows that are left.
        behind = [sequence for sequence in self._slots if sequence and sequence.pending_tokens]
        behind.sort(key=lambda sequence: sequence.pending_tokens)
        segments, free_rows = [], self._capacity.window_rows
        for sequence in behind:
            if rows := min(free_rows, sequence.pending_tokens):
                segments.append(self._advance(sequence, rows))
                free_rows -= rows
        if not segments:
            return None
        self._serial += 1
        self._in_flight[self._serial] = behind[: len(segments)]
        return Window(self._serial, segments)

    def apply(self, verdict: Verdict) -> list[Output]:
        """Take in a window's samples, and return what the front end has to hear."""
        sequences = self._in_flight.pop(verdict.serial)
        return [
            self._extend(sequence, samples)
            for sequence, samples in zip(sequences, verdict.samples, strict=True)
            if samples and self._slots[sequence.slot] is sequence
        ]

    def _admit(self) -> None:
        while self._waiting and None in self._slots:
            job = self._waiting.pop(next(iter(self._waiting)))
            slot = self._slots.index(None)
            self._slots[slot] = _Sequence(job, slot, list(job.prompt))

    def _advance(self, sequence: _Sequence, rows: int) -> Segment:
        start, end = sequence.computed_tokens, sequence.computed_tokens + rows
        sequence.pages += self._allocator.take(pages_for(end) - len(sequence.pages))
        sequence.computed_tokens = end
        admission = None
        if start == 0:
            admission = Admission(sequence.job.sampling, len(sequence.job.prompt))
            sequence.started_at = self._clock()
        return Segment(
            slot=sequence.slot,
            start=start,
            tokens=sequence.tokens[start:end],
            settled=end,
            pages=sequence.pages[start // PAGE_TOKENS :],
            outputs=0 if sequence.pending_tokens else 1,
            admission=admission,
        )

    def _extend(self, sequence: _Sequence, samples: list[Sample]) -> Output:
        now = self._clock()
        if sequence.first_token_at is None:
            sequence.first_token_at = now
        sequence.tokens += [sample.token for sample in samples]
        if finish := self._finish_reason(sequence):
            self._release(sequence)
        return Output(
            id=sequence.job.id,
            samples=samples,
            finish=finish,
            prompt_seconds=sequence.first_token_at - sequence.started_at,
            decode_seconds=now - sequence.first_token_at,
        )

    def _finish_reason(self, sequence: _Sequence) -> Literal["stop", "length"] | None:
        job = sequence.job
        if sequence.tokens[-1] in job.stop_tokens:
            return "stop"
        limit = min(len(job.prompt) + job.max_tokens, self._capacity.context_tokens)
        return "length" if len(sequence.tokens) >= limit else None

    def _release(self, sequence: _Sequence) -> None:
        self._allocator.give_back(sequence.pages)
        self._slots[sequence.slot] = None
