"""A private Ray on this machine, which talks to loopback alone and leaves nothing behind."""

from __future__ import annotations

import logging
import os
import secrets
import site
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from strata.cluster import devices
from strata.cluster.errors import EngineError
from strata.cluster.nodes import Lease, Node, private_folder
from strata.cluster.ray_thread import environment, ray_thread
from strata.cluster.sweeper import Sweeper, is_running

_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray listens on every interface
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # one for the process, since Ray keeps the first
    # Ray would give a stage any free card, and not the one that the user named.
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    "RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES": "1",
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


class LocalRay:
    """A running Ray. Only this user can enter `folder`, which goes when Ray does."""

    def __init__(self, folder: Path, sweeper: Sweeper, stages: int) -> None:
        cores, usable = devices.survey_cores()
        node = Node(
            address=None,
            folder=folder,
            cores=cores,
            usable_cores=usable,
            sweep_at_exit=lambda _: sweeper.watch(_ray_pids(folder)),  # the actors are among them
            logs=folder / "ray/session_latest/logs",
        )
        self._lease = Lease(node, [node], [0] * stages, [{}] * (stages + 1))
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

    def lease(self, on_wait: Callable[[], None]) -> Lease:
        return self._lease

    def release(self, on_wait: Callable[[], None]) -> None:
        """This Ray has no other user to give anything back to."""

    def environment(self, placement: devices.Placement, threads: int) -> dict[str, str]:
        return devices.stage_environment(placement, threads, os.environ)


@contextmanager
def local_ray(stages: int, gpus: int) -> Iterator[LocalRay]:
    """Run Ray for the length of the block."""
    folder = private_folder()
    sweeper = Sweeper(folder)
    # The user's own variables could point at another cluster, or open this one.
    inherited = dict.fromkeys(name for name in os.environ if name.startswith("RAY_"))
    start, stop = partial(_start, folder, stages + 1, gpus), partial(_stop, folder, sweeper)
    with ray_thread(inherited | _SETTINGS, start, stop, lambda: sweeper.watch(_ray_pids(folder))):
        yield LocalRay(folder, sweeper, stages)


def _start(folder: Path, actors: int, gpus: int) -> None:
    # Where HOME lacks this file, Ray asks the clouds' metadata addresses where it is running.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    import ray
    from ray._private import ray_constants, worker

    assert not ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before its settings were made"
    worker._worker_logs_enabled = False  # or Ray's account of a lost actor lands in stdout
    with environment({"PYTHONUSERBASE": site.getuserbase(), "HOME": str(folder)}):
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
