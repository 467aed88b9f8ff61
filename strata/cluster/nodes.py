"""The machines that a crew runs on, and what it is given there."""

from __future__ import annotations

import socket
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from strata.cluster.actors import Actor
from strata.cluster.devices import Core, Placement
from strata.cluster.sweeper import Sweeper

# A socket's path holds 103 bytes on macOS, and up to 84 are added to the temporary folder's.
_MAX_TEMP_ROOT_BYTES = 19


@dataclass(frozen=True, kw_only=True)
class Node:
    address: str | None  # None on the private Ray
    folder: Path  # private, for the links within the node
    cores: Sequence[Core]
    usable_cores: int
    sweep_at_exit: Callable[[list[int]], object]  # has these processes killed, come what may
    logs: Path | None = None  # Ray's, on the launcher's node
    keeper: Actor | None = None  # on any other

    def run(self, work: Callable[..., Any], *arguments: Any) -> Future[Any]:
        if self.keeper:
            return self.keeper.call("run", work, *arguments)
        done: Future[Any] = Future()
        done.set_result(work(*arguments))
        return done


class Lease(NamedTuple):
    home: Node  # of the launcher and the driver
    nodes: list[Node]  # that hold stages
    stage_nodes: list[int]  # for each stage, an index of `nodes`
    options: list[Mapping[str, Any]]  # Ray's, for the driver and then each stage


class Ray(Protocol):
    """The private Ray, or a cluster. It gives one lease at a time."""

    def lease(self, on_wait: Callable[[], None]) -> Lease: ...

    def release(self, on_wait: Callable[[], None]) -> None: ...

    def environment(self, placement: Placement, threads: int) -> dict[str, str]: ...

    def failure(self) -> str | None: ...


class Keeper:
    """The actor that does on another node what the launcher does on its own."""

    def __init__(self) -> None:
        self._folder = private_folder()
        self._sweeper = Sweeper(self._folder, in_actor=True)

    def folder(self) -> Path:
        return self._folder

    def run(self, work: Callable[..., Any], *arguments: Any) -> Any:
        return work(*arguments)

    def watch(self, pids: list[int]) -> None:
        self._sweeper.watch(pids)

    def sweep(self) -> None:
        self._sweeper.sweep()


def private_folder() -> Path:
    short = len(tempfile.gettempdirb()) <= _MAX_TEMP_ROOT_BYTES
    return Path(tempfile.mkdtemp(prefix="strata-", dir=None if short else "/tmp"))


def free_port(address: str) -> int:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((address, 0), family=family) as probe:
        return probe.getsockname()[1]
