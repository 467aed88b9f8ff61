"""Starts the driver and the stages, and stands for them in the front end."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from msgspec.structs import asdict
from rich.console import Console

from stages.actor import StageActor
from stages.link import Route
from stages.messages import Capacity, StagePlan
from stages.probe import host_memory
from stages.weights.checkpoint import Checkpoint
from strata.cluster import devices
from strata.cluster.actors import Actor, gather
from strata.cluster.client import DriverClient
from strata.cluster.display import LoadingBars, print_stage
from strata.cluster.fitter import Device
from strata.cluster.local_ray import local_ray
from strata.cluster.mtp import find_mtp
from strata.cluster.plan import Plan, make_plan
from strata.driver.actor import DriverActor
from strata.driver.protocol import Job, Output
from strata.settings import Config

_DESCRIBE_SECONDS = 5
_GPU_STAGE_THREADS = 8  # they only read the model's file and its n-gram rows


@dataclass(frozen=True)
class Engine:
    config: Config
    _capacity: Capacity
    _client: DriverClient
    _driver: Actor
    _stages: Sequence[Actor]
    _facts: Sequence[dict[str, Any]]  # what is known of each stage, even a lost one

    @property
    def failure(self) -> str | None:
        """Why the engine cannot answer; None while it can."""
        return self._client.failure

    def generate(self, job: Job) -> AsyncGenerator[Output, None]:
        """Run a job. Closing the generator cancels it, and a lost actor raises `EngineError`."""
        return self._client.generate(job)

    async def stages(self) -> dict[str, Any]:
        actors = (self._driver, *self._stages)
        driver, *stages = await asyncio.gather(*(a.describe(_DESCRIBE_SECONDS) for a in actors))
        merged = [facts | stage for facts, stage in zip(self._facts, stages, strict=True)]
        return {"stages": merged, "driver": driver, "capacity": asdict(self._capacity)}


@contextmanager
def start_engine(
    checkpoint: Checkpoint, config: Config, console: Console, on_settled: Callable[[Config], None]
) -> Iterator[Engine]:
    """Give an engine that is ready to answer. `on_settled` is called before any weight is read."""
    cores = devices.host_cores()
    core_count = devices.usable_cores(cores)
    config, names, threads = _settle_devices(config.for_model(checkpoint.spec), core_count)
    placements = devices.place_stages(names, cores, threads)
    config, block = find_mtp(config, checkpoint, download=True)
    cards = {placement.card for placement in placements} - {None}
    with local_ray(actors=len(placements) + 1, gpus=len(cards)) as folder:
        driver, stages = _start_actors(folder, placements, threads)
        measured = _measure(stages, placements)
        plan = make_plan(checkpoint, block, config, measured, host_memory())
        on_settled(plan.config)
        _load(stages, stage_plans(checkpoint, plan, placements, threads), plan, console)
        facts = _introduce(stages, placements, measured, plan, console)
        spin = devices.may_spin(names, core_count)
        with closing(_run(driver, stages, plan, folder, spin)) as client:
            yield Engine(plan.config, plan.capacity, client, driver, stages, facts)


def _settle_devices(config: Config, cores: int) -> tuple[Config, tuple[str, ...], int]:
    assert config.spec
    names, asked = config.settings.devices, config.settings.pool_workers
    if names == "auto":
        names = devices.default_devices()[: config.spec.layers]
    if asked != "auto":
        threads = min(asked, cores)
    elif "cpu" in names:
        threads = max(1, cores // names.count("cpu"))
    else:
        threads = max(1, min(cores // len(names), _GPU_STAGE_THREADS))
    reason = None if asked == "auto" else f"above the {cores} cores that can be used"
    return config.settle("devices", names).settle("pool-workers", threads, reason), names, threads


def _start_actors(
    folder: Path, placements: Sequence[devices.Placement], threads: int
) -> tuple[Actor, list[Actor]]:
    stages = [
        Actor(
            f"stage {index} ({placement.name})",
            folder,
            StageActor,
            devices.stage_environment(placement, threads, os.environ),
            placement.cpus,
            gpu_share=placement.gpu_share,
        )
        for index, placement in enumerate(placements)
    ]
    driver = Actor("the driver", folder, DriverActor)
    actors = [driver, *stages]
    for actor, account in zip(actors, gather([a.call("describe") for a in actors]), strict=True):
        actor.pid = account["pid"]
    return driver, stages


def _measure(stages: Sequence[Actor], placements: Sequence[devices.Placement]) -> list[Device]:
    pairs = list(zip(stages, placements, strict=True))
    hardware = gather([stage.call("open", placement.device) for stage, placement in pairs])
    # Only now has every stage on a shared card taken the memory for its context.
    memory = gather([stage.call("memory", placement.device) for stage, placement in pairs])
    names = [placement.memory_name for placement in placements]
    return [Device(*each) for each in zip(names, hardware, memory, strict=True)]


def stage_plans(
    checkpoint: Checkpoint, plan: Plan, placements: Sequence[devices.Placement], threads: int
) -> list[StagePlan]:
    settings = plan.config.settings
    return [
        StagePlan(
            model_path=str(checkpoint.path),
            device=placement.device,
            first_layer=layers.start,
            end_layer=layers.stop,
            capacity=plan.capacity,
            exact=settings.dtype == "float32",
            threads=threads,
            ngram_cache_rows=int(settings.ple_row_cache),
            mtp_path=plan.mtp_path,
        )
        for placement, layers in zip(placements, plan.layers, strict=True)
    ]


def _load(
    stages: Sequence[Actor], plans: Sequence[StagePlan], plan: Plan, console: Console
) -> None:
    def show_progress() -> None:
        for index, phases in enumerate(gather([stage.call("progress") for stage in stages])):
            bars.update(index, phases)

    orders = zip(stages, plans, plan.allowed_bytes, strict=True)
    with LoadingBars(console) as bars:
        gather([stage.call("load", *order) for stage, *order in orders], show_progress)


def _introduce(
    stages: Sequence[Actor],
    placements: Sequence[devices.Placement],
    measured: Sequence[Device],
    plan: Plan,
    console: Console,
) -> list[dict[str, Any]]:
    """Print each loaded stage, and return the facts about it that do not change."""
    facts = []
    for index, account in enumerate(gather([stage.call("describe") for stage in stages])):
        hardware, layers = measured[index].hardware, plan.layers[index]
        fact = {
            "index": index,
            "pid": account["pid"],
            "node": account["node"],
            "device": placements[index].name,
            "device_model": hardware.model,
            "layers": [layers[0], layers[-1]],
            "cpus": list(placements[index].cpus),
            "read_bytes_per_second": hardware.read_bytes_per_second,
        }
        print_stage(console, fact | account, plan.stage_bytes[index], plan.capacity)
        facts.append(fact)
    return facts


def _run(
    driver: Actor, stages: Sequence[Actor], plan: Plan, folder: Path, spin: bool
) -> DriverClient:
    """Join the actors in a ring and start their loops, which end only if something fails."""
    outputs, *inbound = (f"ipc://{folder}/link{index}" for index in range(len(stages) + 2))
    ring, *routes = (Route(own, onward, spin) for own, onward in pairwise([*inbound, inbound[0]]))
    client = DriverClient(ring.inbound, outputs)
    loops = [stage.call("run", route) for stage, route in zip(stages, routes, strict=True)]
    for loop in (*loops, driver.call("run", plan.capacity, plan.policy, ring, outputs)):
        loop.add_done_callback(lambda ended: client.fail(str(ended.exception())))
    return client
