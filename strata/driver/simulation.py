"""Runs the real scheduler on a simulated clock, against stages that only take time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from stages.messages import STEP_ROWS, Capacity, Verdict, Window
from strata.driver.policy import Policy
from strata.driver.protocol import Output
from strata.driver.scheduler import Scheduler


class StageTimes(NamedTuple):
    """What one stage takes, in seconds."""

    window: float  # of one row
    extra_row: float
    draft_step: float  # on the last stage
    chunk: float  # a window of prompt rows, before its first row
    prompt_row: float
    link: float  # each hop: to the first stage, between stages, and back

    def of(self, window: Window, verdict: Verdict, stages: int) -> list[float]:
        if any(len(segment.tokens) > STEP_ROWS for segment in window.segments):
            layers = self.chunk + self.prompt_row * window.rows
        else:
            layers = self.window + self.extra_row * (window.rows - 1)
        drafting = self.draft_step * max(segment.drafts for segment in window.segments)
        skipped = window.segments[0].guess and not any(verdict.samples)
        return [*[layers] * (stages - 1), 0.0 if skipped else layers + drafting]


class Simulation:
    """`answer` gives each window's verdict. If that has no stage times, they come from `times`."""

    def __init__(
        self,
        capacity: Capacity,
        policy: Policy,
        times: StageTimes,
        answer: Callable[[Window], Verdict],
    ) -> None:
        self.now = 0.0
        self.scheduler = Scheduler(capacity, policy, lambda: self.now)
        self._times, self._answer = times, answer
        self._free_at = [0.0] * policy.stages
        self._verdicts: deque[tuple[float, Verdict]] = deque()  # with their times of arrival

    def send(self) -> bool:
        """Send what the scheduler has to send. Return whether anything is in flight."""
        while window := self.scheduler.schedule():
            verdict, at = self._answer(window), self.now
            seconds = verdict.stage_seconds or self._times.of(window, verdict, len(self._free_at))
            starts = []
            for stage, busy in enumerate(seconds):
                starts.append(max(at + self._times.link, self._free_at[stage]))
                at = self._free_at[stage] = starts[-1] + busy
            timed = replace(verdict, stage_starts=starts, stage_seconds=seconds)
            self._verdicts.append((at + self._times.link, timed))
        return bool(self._verdicts)

    def receive(self) -> list[Output]:
        """Go on to the next verdict."""
        self.now, verdict = self._verdicts.popleft()
        return self.scheduler.apply(verdict)

    def run(self) -> Iterator[Output]:
        """Run until no job is left. Jobs may be added and cancelled on the way."""
        while self.send():
            yield from self.receive()
