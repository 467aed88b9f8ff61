"""Starts and stops Ray so that neither a signal nor Ray's own handlers get in the way."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from typing import Any

from strata.cluster.sweeper import STOP_SIGNALS

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # a late call would start another Ray, and not a quiet one
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # would copy the working directory under `uv run`
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # would answer SIGTERM with a stack dump
}


@contextmanager
def ray_thread(
    variables: Mapping[str, str | None],
    start: Callable[[], None],
    stop: Callable[[], None],
    on_wait: Callable[[], None] = lambda: None,
) -> Iterator[None]:
    """Call `start` before the block and `stop` after it, even if `start` has failed.

    Nothing may import Ray before this is entered, because it reads its variables on import.
    """
    unhandled = [number for number in STOP_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    # Ray's processes die with the thread that starts them, however it ends. On a thread of its own
    # Ray leaves the signal handlers alone, and Ctrl-C cannot break off a start halfway.
    with (
        _handling(unhandled, lambda number, _: sys.exit(128 + number)),
        environment({**variables, **_SETTINGS}),
        ThreadPoolExecutor(1, "ray") as thread,
    ):
        try:
            starting = thread.submit(start)
            while wait([starting], 0.1).not_done:
                on_wait()
            starting.result()
            yield
        finally:
            with _handling(STOP_SIGNALS, lambda *_: None):
                thread.submit(stop).result()


@contextmanager
def environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in changes}
    apply(changes)
    try:
        yield
    finally:
        apply(before)


@contextmanager
def _handling(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
