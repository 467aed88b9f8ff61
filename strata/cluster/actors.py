"""The actors as the launcher sees them: calls that end in a result or in one clear error."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from stages.errors import StrataError
from strata.cluster.errors import DroppedCallError, EngineError
from strata.cluster.sweeper import holds_memory

_POLL_SECONDS = 0.1


class Actor:
    """`shell` is a plain class, so that it needs no Ray to be tested. `options` are Ray's.

    `logs` is Ray's folder of them, or None for an actor on another node than the launcher's.
    """

    def __init__(
        self, title: str, logs: Path | None, shell: type, *arguments: Any, **options: Any
    ) -> None:
        import ray

        self.title, self._logs = title, logs
        remote: Any = ray.remote(shell)
        # One call runs for good, and the others must get past it.
        placed = remote.options(**{"num_cpus": 1, "max_concurrency": 2} | options)
        self._handle = placed.remote(*arguments)
        self.pid: int | None = None
        self._process: psutil.Process | None = None

    @property
    def is_far(self) -> bool:
        return self._logs is None

    def identify(self, pid: int) -> None:
        self.pid = pid
        with suppress(psutil.NoSuchProcess):  # the next call will say so
            self._process = None if self.is_far else psutil.Process(pid)

    def kill(self) -> None:
        import ray

        if self._process:  # Ray would only ask it to leave, which a suspended process cannot
            with suppress(psutil.NoSuchProcess):
                self._process.kill()
        else:
            ray.kill(self._handle)

    def holds_memory(self) -> bool:
        return self._process is not None and holds_memory(self._process)

    def call(self, method: str, *arguments: Any) -> futures.Future[Any]:
        result: futures.Future[Any] = futures.Future()
        result.set_running_or_notify_cancel()

        def finish(call: futures.Future[Any]) -> None:
            if error := call.exception():
                result.set_exception(self._explain(error))
            else:
                result.set_result(call.result())

        getattr(self._handle, method).remote(*arguments).future().add_done_callback(finish)
        return result

    async def describe(self, timeout_seconds: float) -> dict[str, Any]:
        """Return the actor's own account, or why it gives none."""
        try:
            async with asyncio.timeout(timeout_seconds):
                return await asyncio.wrap_future(self.call("describe"))
        except TimeoutError:
            return {"pid": self.pid, "error": f"{self.title} does not answer"}
        except StrataError as error:
            return {"pid": self.pid, "error": str(error)}

    def _explain(self, error: BaseException) -> StrataError:
        from ray.exceptions import ActorUnavailableError, RayTaskError

        if isinstance(error, RayTaskError):
            if isinstance(error.cause, StrataError):
                return type(error.cause)(f"{self.title}: {error.cause}")
            return EngineError(f"{self.title}: internal error\n{error}")
        if isinstance(error, ActorUnavailableError) and (self.is_far or self.holds_memory()):
            return DroppedCallError(f"{self.title} could not be reached")
        if self.pid is None:
            return EngineError(f"{self.title} could not start: {error}")
        lost = f"{self.title} was lost: process {self.pid} crashed or was killed"
        if self._logs is None:
            return EngineError(f"{lost}, or its node has left the cluster")
        if words := _last_words(self._logs, self.pid):
            return EngineError(f"{lost}. It last wrote:\n{words}")
        return EngineError(f"{lost}, perhaps for lack of RAM")


def _last_words(logs: Path, pid: int) -> str:
    """Return the end of what an actor wrote to its standard error."""
    files = logs.glob(f"worker-*-{pid}.err")
    lines = [line for file in files for line in file.read_text(errors="replace").splitlines()]
    return "\n".join([line for line in lines if not line.startswith(":")][-20:])  # ":" is Ray's


def gather(
    calls: Sequence[futures.Future[Any]], on_wait: Callable[[], None] = lambda: None
) -> list[Any]:
    """Return all results, or raise the first error without waiting for the other calls."""
    while True:
        done, pending = futures.wait(calls, _POLL_SECONDS, futures.FIRST_EXCEPTION)
        results = [call.result() for call in calls if call in done]
        on_wait()
        if not pending:
            return results


def kill(actors: Sequence[Actor], on_wait: Callable[[], None]) -> None:
    for actor in actors:
        actor.kill()
    while any(actor.holds_memory() for actor in actors):
        time.sleep(_POLL_SECONDS)
        on_wait()
