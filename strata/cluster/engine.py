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
from stages.weights.vision_spec import VisionSpec
from strata.cluster import devices
from strata.cluster.actors import Actor, gather
from strata.cluster.client import DriverClient
from strata.cluster.display import LoadingBars, describe_plan, print_ram, print_stage
from strata.cluster.expert_settings import expert_plans, settle_loaded, settle_profile
from strata.cluster.fitter import Device
from strata.cluster.local_ray import local_ray
from strata.cluster.mtp import find_mtp
from strata.cluster.plan import Plan, make_plan
from strata.cluster.threads import settle_threads, starting_threads
from strata.cluster.vision import find_vision
from strata.driver.actor import DriverActor
from strata.driver.protocol import Job, Output
from strata.settings import Config
from strata.settings.kinds import of_stage
from strata.settings.report import print_line

_DESCRIBE_SECONDS = 5


@dataclass(frozen=True)
class Engine:
    config: Config
    vision: VisionSpec | None  # None: images are refused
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
    """Give an engine that is ready to answer.

    `on_settled` is called before any weight is read, and again with what loading has settled.
    """
    cores = devices.host_cores()
    core_count = devices.usable_cores(cores)
    config = config.for_model(checkpoint.spec)
    if (names := config.settings.devices) == "auto":
        names = devices.default_devices()[: checkpoint.spec.layers]
    config, threads = starting_threads(config.settle("devices", names), core_count)
    placements = devices.place_stages(names, cores, threads)
    config, block = find_mtp(config, checkpoint, download=True)
    config, tower = find_vision(config, checkpoint, download=True)
    cards = {placement.card for placement in placements} - {None}
    with local_ray(actors=len(placements) + 1, gpus=len(cards)) as folder:
        driver, stages = _start_actors(folder, placements, threads)
        measured = _measure(stages, placements)
        plan = make_plan(checkpoint, block, config, measured, host_memory(), tower)
        plan = settle_profile(settle_threads(plan, core_count), checkpoint)
        on_settled(plan.config)
        print_ram(console, describe_plan(plan)["ram"])
        _load(stages, stage_plans(checkpoint, plan, placements), plan, console)
        accounts = gather([stage.call("describe") for stage in stages])
        facts = _introduce(accounts, placements, plan, console)
        config = settle_loaded(plan.config, accounts)
        on_settled(config)
        spin = devices.may_spin(names, core_count)
        with closing(_run(driver, stages, plan, folder, spin)) as client:
            vision = plan.vision.spec if plan.vision else None
            yield Engine(config, vision, plan.capacity, client, driver, stages, facts)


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
    checkpoint: Checkpoint, plan: Plan, placements: Sequence[devices.Placement]
) -> list[StagePlan]:
    settings = plan.config.settings
    parts = zip(placements, plan.layers, expert_plans(plan), strict=True)
    return [
        StagePlan(
            model_path=str(checkpoint.path),
            device=placement.device,
            first_layer=layers.start,
            end_layer=layers.stop,
            capacity=plan.capacity,
            exact=settings.dtype == "float32",
            threads=of_stage(settings.pool_workers, index),
            ngram_cache_rows=int(settings.ple_row_cache),
            mtp_path=plan.mtp_path,
            experts=experts,
            vision_path=str(plan.vision.path) if plan.vision else None,
            vision_on_cpu=settings.vision == "cpu",
        )
        for index, (placement, layers, experts) in enumerate(parts)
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
    accounts: Sequence[dict[str, Any]],
    placements: Sequence[devices.Placement],
    plan: Plan,
    console: Console,
) -> list[dict[str, Any]]:
    """Print each loaded stage, and return the facts about it that do not change."""
    facts = []
    stages = zip(describe_plan(plan)["stages"], accounts, placements, plan.devices, strict=True)
    for planned, account, placement, device in stages:
        held = {"kernels": account["kernels"], "bytes": planned["bytes"] | account["bytes"]}
        print_stage(console, planned | held, asdict(plan.capacity))
        if account["notice"]:
            print_line(console, f"stage {planned['index']}: {account['notice']}", "yellow")
        facts.append(
            {name: planned[name] for name in ("index", "device", "device_model", "layers")}
            | {
                "pid": account["pid"],
                "node": account["node"],
                "cpus": list(placement.cpus),
                "read_bytes_per_second": device.hardware.read_bytes_per_second,
            }
        )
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
