"""What the front end counts of its own requests, for /metrics."""

from __future__ import annotations

import time
from bisect import bisect_left
from collections import Counter
from contextlib import aclosing

from strata.server.core import Deltas

BUCKET_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Durations:
    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKET_SECONDS) + 1)  # the last has no limit
        self.total_seconds = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKET_SECONDS, seconds)] += 1
        self.total_seconds += seconds


class Traffic:
    def __init__(self) -> None:
        self.outcomes = Counter(completed=0, abandoned=0, failed=0)
        self.first_token, self.whole_request = Durations(), Durations()

    async def watch(self, deltas: Deltas, arrived_at: float) -> Deltas:
        """Pass one request's deltas on. `arrived_at` is on `time.monotonic`."""
        outcome, begun = "abandoned", False
        try:
            async with aclosing(deltas):
                async for delta in deltas:
                    if not begun:
                        self.first_token.add(time.monotonic() - arrived_at)
                        begun = True
                    yield delta
            outcome = "completed"
            self.whole_request.add(time.monotonic() - arrived_at)
        except Exception:
            outcome = "failed"
            raise
        finally:
            self.outcomes[outcome] += 1
