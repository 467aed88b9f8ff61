"""The front end's side of its links with the driver."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncGenerator
from contextlib import suppress

from stages.link import Receiver, Sender
from strata.cluster.errors import EngineError
from strata.driver.protocol import Cancel, Job, Output


class DriverClient:
    """Serves one event loop at a time. Other threads may call `fail` and `close`."""

    def __init__(self, driver_address: str, outputs_address: str) -> None:
        self.failure: str | None = None
        self.deliveries = 0  # messages from the driver
        self._commands = Sender(driver_address)
        self._outputs: Receiver[list[Output]] = Receiver(outputs_address, list[Output])
        self._descriptor = self._outputs.fileno()
        self._queues: dict[int, asyncio.Queue[Output | None]] = {}  # None: the engine has failed
        self._loop: asyncio.AbstractEventLoop | None = None
        self._reading = False
        self._failing = threading.Lock()

    async def generate(self, job: Job) -> AsyncGenerator[Output, None]:
        assert job.id not in self._queues
        self._loop = loop = asyncio.get_running_loop()
        if self.failure:
            raise EngineError(self.failure)
        queue = self._queues[job.id] = asyncio.Queue()
        if len(self._queues) == 1:
            loop.add_reader(self._descriptor, self._deliver)
            self._reading = True
        finished = False
        try:
            self._commands.send(job)
            self._deliver()
            while not finished:
                output = await queue.get()
                if output is None:
                    raise EngineError(self.failure)
                finished = output.finish is not None
                yield output
        finally:
            del self._queues[job.id]
            if not self._queues:
                self._stop_reading()
            if not finished and not self.failure:
                self._commands.send(Cancel(job.id))

    def fail(self, cause: str) -> None:
        """End every open job and refuse new ones. The first cause is the one that is kept."""
        with self._failing:
            self.failure = self.failure or cause
        if self._loop:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._end_jobs)

    def close(self) -> None:
        self.fail("the engine has stopped")
        if self._loop and self._loop.is_running():  # its thread may be using the sockets
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._close_links)
                return
        self._close_links()

    def _stop_reading(self) -> None:
        # Once the link has closed, its descriptor's number may be another's.
        if self._loop and self._reading:
            self._reading = False
            self._loop.remove_reader(self._descriptor)

    def _close_links(self) -> None:
        self._stop_reading()
        self._commands.close()
        self._outputs.close()

    def _deliver(self) -> None:
        while self._outputs.ready():
            self.deliveries += 1
            for output in self._outputs.receive():
                if queue := self._queues.get(output.id):
                    queue.put_nowait(output)

    def _end_jobs(self) -> None:
        for queue in self._queues.values():
            queue.put_nowait(None)
