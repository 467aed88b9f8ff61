"""Runs servers as child processes, and always ends them."""

from __future__ import annotations

import ctypes
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Thread
from typing import IO

from rich.console import Console

from strata.bench.client import BenchError
from strata.settings import SettingsError
from strata.settings.report import print_line

SERVE = (sys.executable, "-m", "strata", "serve")
STOP_SECONDS = 60
_PR_SET_PDEATHSIG = 1


@contextmanager
def launched(commands: Sequence[Sequence[str]], console: Console) -> Iterator[list[str]]:
    """Starts `strata serve WORDS` for each command, side by side, and gives their URLs.

    Their logs go to the console.
    """
    children: list[subprocess.Popen[str]] = []
    queues: list[SimpleQueue[str | None]] = [SimpleQueue() for _ in commands]
    relays = []
    try:
        children.extend(map(_spawn, commands))
        for child, urls in zip(children, queues, strict=True):
            relay = Thread(target=_relay, args=(child.stdout, console, urls), daemon=True)
            relay.start()
            relays.append(relay)
        with console.status("starting the server"):
            ready = list(map(_await_url, children, queues))
        yield ready
    finally:
        stop(children)
        for relay in relays:
            relay.join(timeout=1)


def _spawn(words: Sequence[str]) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [*SERVE, *words],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,  # or Ctrl-C and our own signal would both reach it
        preexec_fn=end_with_parent,
    )


def _await_url(child: subprocess.Popen[str], urls: SimpleQueue[str | None]) -> str:
    if (url := urls.get()) is None:
        error = SettingsError if child.wait() == 2 else BenchError
        raise error(f"the server ended with code {child.returncode} before it was ready")
    return url


def stop(children: Sequence[subprocess.Popen[str]]) -> None:
    for child in children:
        child.terminate()
    for child in children:
        try:
            child.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()


def end_with_parent() -> None:
    """A benchmark that is killed must not leave a server holding the GPUs."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _relay(log: IO[str], console: Console, urls: SimpleQueue[str | None]) -> None:
    with log:
        for line in log:
            print_line(console, line.rstrip())
            if ready := re.match(r"Ready: .*(http://\S+:\d+)", line):
                urls.put(ready[1])
    urls.put(None)
