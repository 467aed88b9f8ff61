"""Asks the actors how they are: only while someone looks, and once for all open pages."""

from __future__ import annotations

import asyncio
import time
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from msgspec.structs import replace

from strata.dashboard.records import Records, crossings, history
from strata.dashboard.status import Driver, Health, Stage, Status
from strata.driver.protocol import Excerpt
from strata.driver.timeline import RING_WINDOWS, record_type
from strata.server.faults import hide_key

if TYPE_CHECKING:
    from strata.cluster.engine import Engine

# Asking takes an actor's interpreter from its windows for a millisecond, so pages share an answer.
SHARED_SECONDS = 0.9
MOST_WINDOWS = 2048  # in one answer
HISTORY_SECONDS = 120
_CONTEXT_WINDOWS = 256  # earlier ones, that help to place another machine's clock


class Monitor:
    def __init__(self, engine: Engine, model_name: str) -> None:
        self._engine, self._model_name = engine, model_name
        self._asking, self._asked_at = asyncio.Lock(), -np.inf
        self._status: Status | None = None
        self._run, self._now = "", 0.0
        self._last_failure: str | None = None
        self._records: Records = np.empty(0, record_type(0))

    async def summary(self, max_age_seconds: float = 0) -> Status:
        """Return the status with no windows and no history."""
        async with self._asking:
            if not self._status or time.monotonic() - self._asked_at >= max_age_seconds:
                self._asked_at, self._status = time.monotonic(), await self._ask()
            return self._status

    async def status(self, run: str = "", after: int = 0) -> Status:
        """A caller that has seen `run` up to serial `after` gets only what has changed since."""
        status, records = await self.summary(SHARED_SECONDS if run else 0), self._records
        seen = int(np.count_nonzero(records["serial"] <= after)) if run == status.run else 0
        if seen == len(records):
            return status
        first = max(seen, len(records) - MOST_WINDOWS)
        lead = min(first, _CONTEXT_WINDOWS)
        since = int(max(records["back"][seen], records["back"][-1] - HISTORY_SECONDS))
        # One window more, to tell how long the first of that second had the stages to itself.
        recent = records[max(np.count_nonzero(records["back"] < since) - 1, 0) :]
        return replace(
            status,
            windows=crossings(records[first - lead :], skip=lead),
            history=[second for second in history(recent) if second.at >= since],
        )

    async def records(self) -> tuple[Status, Records]:
        """Return the summary, and all the windows that are kept."""
        return await self.summary(), self._records

    async def _ask(self) -> Status:
        engine, after = self._engine, int(self._records["serial"][-1:].sum())
        report, activity = await asyncio.gather(engine.stages(), engine.activity(self._run, after))
        if activity:
            self._keep(activity.excerpt)
        failure, driver = self._public(engine.failure), report["driver"]
        self._last_failure = failure or self._last_failure
        return Status(
            model=self._model_name,
            failure=failure,
            last_failure=self._last_failure,
            restarts=report["restarts"],
            stages=[self._stage(account, failure) for account in report["stages"]],
            driver=msgspec.convert(driver, Driver) if "slots" in driver else None,
            slots=activity.slots if activity else [],
            run=self._run,
            now=self._now,
            windows=[],
            history=[],
        )

    def _keep(self, excerpt: Excerpt) -> None:
        records = np.frombuffer(excerpt.records, record_type(excerpt.stages))
        if excerpt.run == self._run:
            records = np.concatenate((self._records, records))[-RING_WINDOWS:]
        self._records, self._run, self._now = records, excerpt.run, excerpt.now

    def _stage(self, account: dict[str, Any], failure: str | None) -> Stage:
        health: Health = "silent" if "error" in account else "serving"
        if failure:
            health = "dead" if failure.startswith(f"stage {account['index']} ") else "restarting"
        error = {"dead": failure, "silent": self._public(account.get("error"))}.get(health)
        held = account["planned_bytes"] | account.get("bytes", {})
        return msgspec.convert(account | {"health": health, "error": error, "bytes": held}, Stage)

    def _public(self, message: str | None) -> str | None:
        """The lines after the first are a traceback or a process's output, which may quote data."""
        api_key = self._engine.config.settings.api_key
        return message and hide_key(message.partition("\n")[0], api_key)
