"""A ring of the latest windows: when each crossed each stage, and what came of it.

It holds counts and times, never a token. Records are packed as they are made, so that a reader
takes the interpreter from the driver for one copy and no more.
"""

from __future__ import annotations

import struct
import uuid
from enum import IntEnum

import numpy as np

from stages.messages import Verdict
from strata.driver.protocol import Excerpt
from strata.driver.sequence import Flight, Kind

RING_WINDOWS = 1 << 16  # over two minutes of 2 ms windows


class Fate(IntEnum):
    PROMPT = 0
    VERIFIED = 1  # a decode step, with any drafts
    GUESSED = 2  # sent before the step ahead of it was back, and of use
    DISCARDED = 3  # a guess that failed, or a step whose requests had ended


def record_type(stages: int) -> np.dtype[np.void]:
    """`sent` and `back` are on the driver's clock, and each of `starts` is on its stage's."""
    counts = ("fate", "segments", "rows", "tokens", "drafted", "accepted")
    return np.dtype(
        [
            ("serial", "<i8"),
            *[(name, "<i4") for name in counts],
            ("sent", "<f8"),
            ("back", "<f8"),
            ("starts", "<f8", (stages,)),
            ("seconds", "<f8", (stages,)),
        ]
    )


class Timeline:
    """One thread records, and any may read."""

    def __init__(self, stages: int, size: int = RING_WINDOWS) -> None:
        self._run, self._stages, self._size = uuid.uuid4().hex, stages, size
        self._layout = struct.Struct(f"<q6i{2 + 2 * stages}d")
        self._ring = bytearray(size * self._layout.size)
        self._latest = 0

    def record(
        self, flight: Flight, verdict: Verdict, now: float, tokens: int, drafted: int, accepted: int
    ) -> None:
        """Windows come in the order of their serials, from 1."""
        if flight.kind is Kind.PROMPT:
            fate = Fate.PROMPT
        elif not tokens:
            fate = Fate.DISCARDED
        else:
            fate = Fate.GUESSED if flight.kind is Kind.GUESS else Fate.VERIFIED
        self._layout.pack_into(
            self._ring,
            (verdict.serial - 1) % self._size * self._layout.size,
            verdict.serial,
            fate,
            len(flight.checks),
            flight.rows,
            tokens,
            drafted,
            accepted,
            flight.sent_at,
            now,
            *verdict.stage_starts,
            *verdict.stage_seconds,
        )
        self._latest = verdict.serial

    def read(self, run: str, after: int, now: float) -> Excerpt:
        """Return the windows that followed serial `after` of `run`; of another run, all."""
        latest, width = self._latest, self._layout.size
        count = min(latest - (after if run == self._run else 0), self._size - 1)
        start, ring = (latest - count) % self._size * width, memoryview(self._ring)
        end = start + count * width
        records = b"".join((ring[start:end], ring[: max(end - len(ring), 0)]))
        # The driver went on meanwhile, and may be one record past `_latest`.
        overwritten = max(self._latest + 1 - latest + count - self._size, 0)
        return Excerpt(self._run, self._stages, now, records[overwritten * width :])
