"""A Ray cluster that others run: joining it, and reserving nodes and GPUs in a placement group."""

from __future__ import annotations

import logging
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from stages.errors import StrataError
from strata.cluster import devices, layout
from strata.cluster.actors import Actor, gather
from strata.cluster.errors import DroppedCallError, EngineError
from strata.cluster.layout import Group, Offer, ShortageError
from strata.cluster.nodes import Keeper, Lease, Node, private_folder
from strata.cluster.ray_thread import ray_thread
from strata.cluster.sweeper import Sweeper
from strata.settings import Config

_POLL_SECONDS = 0.2
_CONNECT_SECONDS = 10
_FREEING_SECONDS = 10  # for Ray to count what a job that has just ended gave back
_RESERVE_SECONDS = 30
_LEAVE_SECONDS = 30
_NODE_LABEL = "ray.io/node-id"
# By default actors give way to every other program.
_RUNTIME = {"runtime_env": {"env_vars": {"RAY_worker_niceness": "0"}}}


class JoinedRay:
    """`lay_out` comes first. Each lease then has the same stages together on a node."""

    def __init__(self, folder: Path, sweeper: Sweeper, say: Callable[[str], None]) -> None:
        import ray
        from ray._private.worker import global_worker

        self._say, self._home_id = say, ray.get_runtime_context().get_node_id()
        cores, usable = devices.survey_cores()
        self._home = Node(
            address=ray.util.get_node_ip_address(),
            folder=folder,
            cores=cores,
            usable_cores=usable,
            sweep_at_exit=sweeper.watch,
            logs=Path(global_worker.node.get_logs_dir_path()),
        )
        self._groups: list[Group] = []
        self._has_leased = False
        self._reservation: Any = None
        self._keepers: list[Actor] = []

    def failure(self) -> str | None:
        """Ray itself ends the launcher if its node or the cluster's head is lost."""
        return None

    def environment(self, placement: devices.Placement, threads: int) -> dict[str, str]:
        """Ray shows a stage the card that it has reserved."""
        hidden = {"CUDA_VISIBLE_DEVICES": ""} if placement.card is None else {}
        return hidden | devices.thread_environment(threads)

    def lay_out(self, config: Config) -> Config:
        """Settle the devices and the nodes. A cluster that is too small is not waited for."""
        whole = [o._replace(gpus=o.all_gpus, cpus=o.all_cpus) for o in self._offers()]
        end = time.monotonic() + _FREEING_SECONDS
        try:
            layout.lay_out(config, whole)
        except ShortageError:
            end = 0
        while True:
            try:
                config, self._groups = layout.lay_out(config, self._offers())
                return config
            except ShortageError:
                if time.monotonic() > end:
                    raise
            time.sleep(_POLL_SECONDS)

    def lease(self, on_wait: Callable[[], None]) -> Lease:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        if self._has_leased:
            self._await_nodes(on_wait)
        self._has_leased = True
        self._reserve(on_wait)
        nodes = [self._open(group.node, on_wait) for group in self._groups]
        bundles = [(n, bundle) for n, group in enumerate(self._groups) for bundle in group.bundles]
        seats = sorted(
            (stage, node, index)
            for index, (node, bundle) in enumerate(bundles)
            for stage in bundle.stages
        )
        strategies = (
            PlacementGroupSchedulingStrategy(self._reservation, index) for *_, index in seats
        )
        options = [_RUNTIME | {"scheduling_strategy": each} for each in strategies]
        stage_nodes = [node for _, node, _ in seats]
        return Lease(self._home, nodes, stage_nodes, [_pinned(self._home_id), *options])

    def release(self, on_wait: Callable[[], None]) -> None:
        """Wait until the other nodes' stages hold no memory, or Ray has given those nodes up."""
        import ray

        while self._keepers:
            try:
                gather([self._keepers[-1].call("sweep")], on_wait)
            except DroppedCallError:
                continue
            except EngineError:  # the keeper is gone, or the wait is over
                on_wait()
            self._keepers.pop().kill()
        if self._reservation:
            ray.util.remove_placement_group(self._reservation)
            self._reservation = None

    def _offers(self) -> list[Offer]:
        import ray
        from ray._private.state import available_resources_per_node

        free = available_resources_per_node()

        def offer(node: dict[str, Any]) -> Offer:
            name = node["NodeID"]
            pools = free.get(name, {}), node["Resources"]
            gpus, cpus, all_gpus, all_cpus = (
                int(pool.get(kind, 0)) for pool in pools for kind in ("GPU", "CPU")
            )
            address = node["NodeManagerAddress"]
            return Offer(name, address, gpus, cpus, all_gpus, all_cpus, name == self._home_id)

        return [offer(node) for node in ray.nodes() if node["Alive"]]

    def _await_nodes(self, on_wait: Callable[[], None]) -> None:
        tell_at = time.monotonic() + _FREEING_SECONDS
        while True:
            try:
                self._groups = layout.move(self._groups, self._offers())
                return
            except ShortageError as error:
                if time.monotonic() > tell_at:
                    self._say(f"Waiting: {error}")
                    tell_at = float("inf")
            time.sleep(_POLL_SECONDS)
            on_wait()

    def _reserve(self, on_wait: Callable[[], None]) -> None:
        import ray

        pairs = [(bundle, group.node) for group in self._groups for bundle in group.bundles]
        self._reservation = ray.util.placement_group(
            [{"CPU": len(bundle.stages), "GPU": bundle.gpus} for bundle, _ in pairs],
            bundle_label_selector=[{_NODE_LABEL: node.id} for _, node in pairs],
        )
        end = time.monotonic() + _RESERVE_SECONDS
        while not self._reservation.wait(1):
            on_wait()
            if time.monotonic() > end:
                raise ShortageError(
                    f"Ray did not reserve the stages' GPUs and CPUs in {_RESERVE_SECONDS} s; "
                    "another job may have taken them"
                )

    def _open(self, offer: Offer, on_wait: Callable[[], None]) -> Node:
        node = self._home
        if not offer.is_home:
            keeper = Actor(f"node {offer.address}", None, Keeper, **_pinned(offer.id))
            self._keepers.append(keeper)
            calls = keeper.call("folder"), keeper.call("run", devices.survey_cores)
            folder, (cores, usable) = gather(calls, on_wait)
            node = Node(
                address=offer.address,
                folder=folder,
                cores=cores,
                usable_cores=usable,
                sweep_at_exit=partial(keeper.call, "watch"),
                keeper=keeper,
            )
        return replace(node, usable_cores=min(node.usable_cores, offer.all_cpus))


@contextmanager
def joined_ray(address: str, say: Callable[[str], None]) -> Iterator[JoinedRay]:
    """Be a driver of the cluster for the length of the block. This must be one of its nodes."""
    if address != "auto":
        _check_reachable(address)
    folder = private_folder()
    sweeper, joined = Sweeper(folder), None

    def leave() -> None:
        import ray

        try:
            if joined:
                with suppress(StrataError):  # Ray ends the actors of a driver that has gone
                    joined.release(_deadline(_LEAVE_SECONDS))
            ray.shutdown()
        finally:
            sweeper.sweep()

    with ray_thread({}, partial(_join, address), leave):
        yield (joined := JoinedRay(folder, sweeper, say))


def _check_reachable(address: str) -> None:
    """Ray would try for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port) or parts.path:
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except ValueError:
        raise EngineError(
            f"--ray-address needs the head's HOST:PORT, auto or local, not {address!r:.200}"
        ) from None
    except OSError as error:
        raise EngineError(f"no Ray head answers at {address}: {error}") from None


def _join(address: str) -> None:
    import ray
    from ray._private import worker

    worker._worker_logs_enabled = False  # or Ray's account of a lost actor lands in stdout
    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.CRITICAL)
    except Exception as error:
        raise EngineError(f"the Ray cluster at {address} could not be joined: {error}") from error


def _pinned(node_id: str) -> dict[str, Any]:
    """Return the options of an actor that reserves nothing, and dies with that node."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return _RUNTIME | {"num_cpus": 0, "scheduling_strategy": strategy}


def _deadline(seconds: float) -> Callable[[], None]:
    end = time.monotonic() + seconds

    def on_wait() -> None:
        if time.monotonic() > end:
            raise EngineError(f"a node did not answer in {seconds} s")

    return on_wait
