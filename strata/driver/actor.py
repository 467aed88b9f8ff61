"""The driver's process: the scheduler, between the front end's links and the stages'."""

from __future__ import annotations

import gc
import os
from functools import partial
from typing import Any

from stages.link import Receiver, Route, Sender
from stages.messages import Capacity, Verdict
from strata.driver.policy import Policy
from strata.driver.protocol import Activity, Cancel, Job
from strata.driver.scheduler import Scheduler


class DriverActor:
    """`run` takes one thread for good; the others are called from another."""

    def __init__(self) -> None:
        self._scheduler: Scheduler | None = None
        self._listening = True
        self._failure: Exception | None = None

    def describe(self) -> dict[str, Any]:
        return {"pid": os.getpid(), **(self._scheduler.describe() if self._scheduler else {})}

    def activity(self, run: str, after: int) -> Activity | None:
        return self._scheduler.activity(run, after) if self._scheduler else None

    def pulse(self) -> tuple[int, bool]:
        """Return the windows sent, and whether there is work that is not done."""
        if self._failure:
            raise self._failure
        if not self._scheduler:
            return 0, False
        account = self._scheduler.describe()
        has_jobs = account["waiting"] > 0 or account["free_slots"] < account["slots"]
        in_flight = self._scheduler.windows_in_flight > 0
        return account["windows"], has_jobs or in_flight or not self._listening

    def run(self, capacity: Capacity, policy: Policy, route: Route, outputs_address: str) -> None:
        try:
            self._loop(capacity, policy, route, outputs_address)
        except Exception as error:
            self._failure = error
            raise

    def _loop(self, capacity: Capacity, policy: Policy, route: Route, outputs_address: str) -> None:
        """The front end and the last stage share one inbound link, so there is nothing to poll."""
        scheduler = self._scheduler = Scheduler(capacity, policy)
        inbound: Receiver[Job | Cancel | Verdict] = Receiver(route.inbound, Job | Cancel | Verdict)
        first_stage = Sender(route.outbound, partial(setattr, self, "_failure"))
        front_end = Sender(outputs_address)
        gc.freeze()
        while True:
            outputs = []
            self._listening = True
            message = inbound.receive(spin=route.spin and scheduler.windows_in_flight > 0)
            self._listening = False
            match message:
                case Verdict() as verdict:
                    outputs = scheduler.apply(verdict)
                case Job() as job:
                    scheduler.add(job)
                case Cancel(job_id):
                    scheduler.cancel(job_id)
            # The stages get their work before the front end gets its news.
            while window := scheduler.schedule():
                first_stage.send(window)
            if outputs:
                front_end.send(outputs)
