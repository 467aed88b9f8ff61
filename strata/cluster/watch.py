"""Tells a stall from slow work. Nothing here knows Ray or reads a clock."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from stages.messages import StagePlan
from strata.cluster.errors import DroppedCallError

SILENCE_SECONDS = 10  # for a process to answer a call that does no work
FAST_WINDOW_SECONDS = 60
SLOW_WINDOW_SECONDS = 1800  # a healthy CPU can take minutes over one chunk of a prompt


class Watched(Protocol):
    title: str

    @property
    def is_far(self) -> bool: ...

    def call(self, method: str) -> Future[Any]: ...


def window_limit_seconds(plan: StagePlan, portable: bool) -> int:
    """Return the longest that a stage may take over a window."""
    reads_disk = plan.experts is not None and plan.experts.home != "pinned"
    sees_on_cpu = plan.vision_path is not None and plan.vision_on_cpu
    slow = portable or reads_disk or sees_on_cpu or not plan.device.startswith("cuda")
    return SLOW_WINDOW_SECONDS if slow else FAST_WINDOW_SECONDS


class Watch:
    """`actors` are the driver, the stages and any helper. `limits_seconds` are the stages'."""

    def __init__(self, actors: Sequence[Watched], limits_seconds: Sequence[int]) -> None:
        self._actors, self._limits_seconds = actors, [FAST_WINDOW_SECONDS, *limits_seconds]
        self._pulses: list[Future[Any]] = []
        self._windows: list[int] = []  # sent by the driver, and then finished by each stage
        self._deliveries = 0
        self._silent_seconds = self._stuck_seconds = 0.0

    def check(self, seconds: float, deliveries: int) -> str | None:
        """Return the cause of a stall, if there is one, `seconds` after the last check.

        `deliveries` counts the driver's messages to the front end. While it rises the whole ring
        works, and no actor is disturbed with a call.
        """
        if deliveries != self._deliveries:
            self._deliveries, self._pulses = deliveries, []
            self._silent_seconds = self._stuck_seconds = 0.0
            return None
        self._silent_seconds += seconds
        self._stuck_seconds += seconds
        for index, pulse in enumerate(self._pulses):
            actor = self._actors[index]
            answered = pulse.done()
            if answered and isinstance(pulse.exception(), DroppedCallError):
                answered, self._pulses[index] = False, actor.call("pulse")
            if not answered:
                if self._silent_seconds < SILENCE_SECONDS:
                    return None
                hint = "; its node may be down or cut off" if actor.is_far else ""
                return f"{actor.title} stalled: it has not answered for {SILENCE_SECONDS} s{hint}"
            if error := pulse.exception():
                return str(error)
        cause = self._check_progress() if self._pulses else None
        self._pulses, self._silent_seconds = [actor.call("pulse") for actor in self._actors], 0.0
        return cause

    def _check_progress(self) -> str | None:
        in_ring = self._pulses[: len(self._limits_seconds)]
        (sent, has_work), *finished = (pulse.result() for pulse in in_ring)
        if [sent, *finished] != self._windows or not has_work:
            self._windows, self._stuck_seconds = [sent, *finished], 0.0
        # The first stage that lags holds the others up. If none does, the driver does.
        index = next((index for index, count in enumerate(self._windows) if count < sent), 0)
        if self._stuck_seconds < (limit := self._limits_seconds[index]):
            return None
        return f"{self._actors[index].title} stalled: it has finished no window for {limit} s"
