"""The driver's process: the scheduler, between the front end's links and the stages'."""

from __future__ import annotations

import gc
import os

from stages.link import Receiver, Route, Sender, wait_for_any
from stages.messages import Capacity, Verdict
from strata.driver.protocol import Cancel, Job
from strata.driver.scheduler import Scheduler


class DriverActor:
    """`run` takes one thread for good; `describe` is called from another."""

    def __init__(self) -> None:
        self._scheduler: Scheduler | None = None

    def describe(self) -> dict[str, int]:
        return {"pid": os.getpid(), **(self._scheduler.describe() if self._scheduler else {})}

    def run(self, capacity: Capacity, ring: Route, jobs_address: str, outputs_address: str) -> None:
        scheduler = self._scheduler = Scheduler(capacity)
        commands: Receiver[Job | Cancel] = Receiver(jobs_address, Job | Cancel)
        verdicts: Receiver[Verdict] = Receiver(ring.inbound, Verdict)
        first_stage, front_end = Sender(ring.outbound), Sender(outputs_address)
        gc.freeze()
        while True:
            wait_for_any(verdicts, commands, spin=ring.spin and scheduler.windows_in_flight > 0)
            while commands.ready():
                command, _ = commands.receive()
                if isinstance(command, Job):
                    scheduler.add(command)
                else:
                    scheduler.cancel(command.id)
            outputs = scheduler.apply(verdicts.receive()[0]) if verdicts.ready() else []
            # The stages get their work before the front end gets its news.
            while window := scheduler.schedule():
                first_stage.send(window)
            if outputs:
                front_end.send(outputs)
