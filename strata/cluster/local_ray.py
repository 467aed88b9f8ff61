"""A private Ray on this machine, which talks to loopback alone and leaves nothing behind."""

from __future__ import annotations

import logging
import os
import secrets
import signal
import site
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from strata.cluster.errors import EngineError
from strata.cluster.sweeper import STOP_SIGNALS, Sweeper, is_running

_SETTINGS = {
    # Without these two, Ray listens on every interface and reports on its use.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # a late call would start another Ray, and not a quiet one
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # one for the process, since Ray keeps the first
    # Ray would give a stage any free card, and not the one that the user named.
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    "RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES": "1",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # would copy the working directory under `uv run`
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # would answer SIGTERM with a stack dump
    # Ctrl-Z does not suspend the actors, whose pings would go unanswered and end their calls.
    "RAY_grpc_keepalive_time_ms": str(2**31 - 1),
    "RAY_grpc_client_keepalive_time_ms": str(2**31 - 1),
    "RAY_worker_niceness": "0",  # by default actors give way to every other program
    "RAY_memory_monitor_refresh_ms": "0",  # would kill a stage that fills RAM as planned
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_gpu_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
}
_OBJECT_STORE_BYTES = 80 << 20  # about the least that Ray takes; nothing is stored there
# A socket's path holds 103 bytes on macOS, and up to 84 are added to the temporary folder's.
_MAX_TEMP_ROOT_BYTES = 19


class LocalRay:
    """A running Ray. Only this user can enter `folder`, which goes when Ray does."""

    def __init__(self, folder: Path, sweeper: Sweeper) -> None:
        self.folder, self._sweeper = folder, sweeper
        self._vital = {
            name: process
            for process in _ray_processes(folder)
            if (name := _name(process)) in ("raylet", "gcs_server")
        }

    def failure(self) -> str | None:
        for name, process in self._vital.items():
            if not is_running(process):
                return f"Ray's {name} was lost: process {process.pid} crashed or was killed"
        return None

    def sweep_at_exit(self) -> None:
        """Have today's processes killed even if the launcher is, and they are suspended."""
        self._sweeper.watch(_ray_pids(self.folder))


@contextmanager
def local_ray(actors: int, gpus: int) -> Iterator[LocalRay]:
    """Run Ray for the length of the block.

    Nothing may import Ray before this is entered, because it reads its settings on import.
    """
    short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_ROOT_BYTES
    folder = Path(tempfile.mkdtemp(prefix="strata-", dir=None if short else "/tmp"))
    sweeper = Sweeper(folder)
    # The user's own variables could point at another cluster, or open this one.
    inherited = dict.fromkeys(name for name in os.environ if name.startswith("RAY_"))
    unhandled = [number for number in STOP_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    # Ray's processes die with the thread that starts them, however it ends. On a thread of its own
    # Ray leaves the signal handlers alone, and Ctrl-C cannot break off a start halfway.
    with (
        _handling(unhandled, lambda number, _: sys.exit(128 + number)),
        _environment(inherited | _SETTINGS),
        ThreadPoolExecutor(1, "ray") as thread,
    ):
        try:
            start = thread.submit(_start, folder, actors, gpus)
            while wait([start], 0.1).not_done:
                sweeper.watch(_ray_pids(folder))
            start.result()
            yield LocalRay(folder, sweeper)
        finally:
            with _handling(STOP_SIGNALS, lambda *_: None):
                thread.submit(_stop, folder, sweeper).result()


def actor_last_words(folder: Path, pid: int) -> str:
    """Return the end of what an actor wrote to its standard error."""
    logs = folder.glob(f"ray/session_latest/logs/worker-*-{pid}.err")
    lines = [line for log in logs for line in log.read_text(errors="replace").splitlines()]
    return "\n".join([line for line in lines if not line.startswith(":")][-20:])  # ":" is Ray's


def _start(folder: Path, actors: int, gpus: int) -> None:
    # Where HOME lacks this file, Ray asks the clouds' metadata addresses where it is running.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    import ray
    from ray._private import ray_constants, worker

    assert not ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before its settings were made"
    worker._worker_logs_enabled = False  # or Ray's account of a lost actor lands in stdout
    with _environment({"PYTHONUSERBASE": site.getuserbase(), "HOME": str(folder)}):
        try:
            ray.init(
                address="local",
                num_cpus=actors,  # Ray starts this many workers ahead of need
                num_gpus=gpus,
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.CRITICAL,
                _temp_dir=str(folder / "ray"),  # Ray opens its own folder to all users
            )
        except Exception as error:
            raise EngineError(f"Ray could not start: {error}") from error


def _stop(folder: Path, sweeper: Sweeper) -> None:
    try:
        import ray

        sweeper.watch(_ray_pids(folder))
        ray.shutdown()
    finally:
        sweeper.sweep()


def _name(process: psutil.Process) -> str | None:
    with suppress(psutil.Error):
        return process.name()
    return None


def _ray_pids(folder: Path) -> list[int]:
    return [process.pid for process in _ray_processes(folder)]


def _ray_processes(folder: Path) -> list[psutil.Process]:
    """Return this process's children that name Ray's folder in their command, and all theirs."""
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if any(str(folder / "ray") in argument for argument in child.cmdline()):
                found += [child, *child.children(recursive=True)]
    return found


@contextmanager
def _environment(changes: Mapping[str, str | None]) -> Iterator[None]:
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
