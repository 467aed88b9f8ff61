"""Runs a server as a child process, and always ends it."""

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
def launched(words: Sequence[str], console: Console) -> Iterator[str]:
    """Gives the URL of `strata serve WORDS` once it is ready. Its log goes to the console."""
    child = subprocess.Popen(
        [*SERVE, *words],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,  # or Ctrl-C and our own signal would both reach it
        preexec_fn=_end_with_parent if sys.platform == "linux" else None,
    )
    urls: SimpleQueue[str | None] = SimpleQueue()
    relay = Thread(target=_relay, args=(child.stdout, console, urls), daemon=True)
    try:
        relay.start()
        with console.status("starting the server"):
            url = urls.get()
        if url is None:
            error = SettingsError if child.wait() == 2 else BenchError
            raise error(f"the server ended with code {child.returncode} before it was ready")
        yield url
    finally:
        child.terminate()
        try:
            child.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()
        relay.join(timeout=1)


def _end_with_parent() -> None:
    """A benchmark that is killed must not leave a server holding the GPUs."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _relay(log: IO[str], console: Console, urls: SimpleQueue[str | None]) -> None:
    with log:
        for line in log:
            print_line(console, line.rstrip())
            if ready := re.match(r"Ready: .*(http://\S+:\d+)", line):
                urls.put(ready[1])
    urls.put(None)
