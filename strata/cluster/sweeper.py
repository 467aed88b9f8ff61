"""A small process that kills some others and removes a folder once its parent is done or dead.

Ray alone is not enough: after a SIGKILL its agents spend a minute trying to report the loss.
"""

from __future__ import annotations

import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_EXIT_SECONDS = 30  # unmapping a large model takes a while


class Sweeper:
    def __init__(self, folder: Path, *, in_actor: bool = False) -> None:
        # Ray kills the children of an actor that it ends, but not their children.
        shield = ["sh", "-c", '"$@"; exit', "sh"] if in_actor else []
        self._process = subprocess.Popen(
            [*shield, sys.executable, "-P", __file__, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # out of reach of a signal to the parent's group
        )

    def watch(self, pids: Iterable[int]) -> None:
        with suppress(BrokenPipeError):  # Ray must still be stopped if the sweeper was killed
            print(*pids, file=self._process.stdin, flush=True)

    def sweep(self) -> None:
        self._process.communicate()


def _sweep_when_input_ends(folder: str) -> None:
    processes = set()  # psutil does not mistake a later process that has the same id for these
    for line in sys.stdin:
        for pid in line.split():
            with suppress(psutil.NoSuchProcess):
                processes.add(psutil.Process(int(pid)))
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + _EXIT_SECONDS
    while any(map(holds_memory, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)
    shutil.rmtree(folder, ignore_errors=True)


def is_running(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def holds_memory(process: psutil.Process) -> bool:
    """A killed process counts as a zombie while its other threads still free its devices."""
    with suppress(psutil.NoSuchProcess):
        return is_running(process) or (process.is_running() and process.num_threads() > 1)
    return False


if __name__ == "__main__":
    for number in STOP_SIGNALS:  # a service manager signals every process at once
        signal.signal(number, signal.SIG_IGN)
    _sweep_when_input_ends(sys.argv[1])
