"""Watches a running crew from a thread, and replaces it when it fails."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from typing import Self

from rich.console import Console

from stages.errors import StrataError
from strata.cluster.crew import Crew
from strata.cluster.errors import EngineError
from strata.cluster.watch import Watch
from strata.settings.report import print_line

_TICK_SECONDS = 0.5
_MAX_ATTEMPTS = 3  # at one restart
_PAUSES_SECONDS = (0, 0, 1, 2, 4, 8, 16, 30)  # before each start, by the failures in a row
_STABLE_SECONDS = 60  # a failure after this much service is not a repeated one
_RESTART_SECONDS = 1800  # for one attempt

Prepare = Callable[[Crew, Callable[[], None]], None]


class _Ended(BaseException):
    """There will be no restart: the launcher is leaving, or has to."""


class Supervisor:
    """`prepare` loads and runs a new crew, and calls its second argument while it waits.

    If the engine cannot be restarted, this process gets SIGTERM, and leaving the block raises.
    """

    def __init__(
        self, crew: Crew, prepare: Prepare, limits_seconds: Sequence[int], console: Console
    ) -> None:
        self.crew, self.restarts = crew, 0
        self._prepare, self._limits_seconds, self._console = prepare, limits_seconds, console
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._supervise, name="supervisor", daemon=True)
        self._last_cause: str | None = None
        self._recent_failures = 0
        self._awake_seconds, self._ticked = 0.0, time.monotonic()

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()
        self._thread.join()
        self.crew.client.close()
        if self._last_cause:
            raise EngineError(self._last_cause) from None

    def _supervise(self) -> None:
        try:
            while True:
                self._report(self._await_failure(), "Restarting the engine")
                self._restart()
        except (_Ended, Exception) as error:
            if not self._leaving.is_set():
                self._last_cause = str(error) if isinstance(error, _Ended) else repr(error)
                self.crew.client.fail(self._last_cause)
                os.kill(os.getpid(), signal.SIGTERM)

    def _await_failure(self) -> str:
        client, began = self.crew.client, self._awake_seconds
        watch = Watch(self.crew.actors, self._limits_seconds)
        while not client.failure:
            self._leaving.wait(_TICK_SECONDS)
            if cause := watch.check(self._tick(), client.deliveries):
                client.fail(cause)
        if self._awake_seconds - began >= _STABLE_SECONDS:
            self._recent_failures = 0
        return client.failure

    def _restart(self) -> None:
        began, crew = self._awake_seconds, self.crew
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            try:
                on_wait = self._within(_RESTART_SECONDS)
                crew.dismiss(on_wait)
                self._back_off()
                crew = crew.successor(on_wait)
                self._prepare(crew, on_wait)
                break
            except StrataError as error:
                if attempt == _MAX_ATTEMPTS:
                    raise _Ended(f"the engine failed to restart {attempt} times: {error}") from None
                self._report(str(error), "The restart failed; trying again")
            except _Ended:
                crew.client.close()
                raise
        self.crew, self.restarts = crew, self.restarts + 1
        seconds = self._awake_seconds - began
        print_line(self._console, f"Serving again after {seconds:.0f} s (restart {self.restarts})")

    def _back_off(self) -> None:
        end = self._awake_seconds + _PAUSES_SECONDS[self._recent_failures]
        self._recent_failures = min(self._recent_failures + 1, len(_PAUSES_SECONDS) - 1)
        while self._awake_seconds < end:
            self._leaving.wait(_TICK_SECONDS)
            self._tick()

    def _within(self, seconds: int) -> Callable[[], None]:
        end = self._awake_seconds + seconds

        def on_wait() -> None:
            self._tick()
            if self._awake_seconds > end:
                raise EngineError(f"the restart did not finish in {seconds} s")

        return on_wait

    def _tick(self) -> float:
        """Return the time since the last tick, less any for which this process was suspended."""
        if self._leaving.is_set():
            raise _Ended
        if cause := self.crew.ray.failure():
            raise _Ended(cause)
        before, self._ticked = self._ticked, time.monotonic()
        seconds = min(self._ticked - before, 2 * _TICK_SECONDS)
        self._awake_seconds += seconds
        return seconds

    def _report(self, cause: str, action: str) -> None:
        first, *details = cause.splitlines()
        for line in (f"{action}: {first}", *details):
            print_line(self._console, line, "red")
