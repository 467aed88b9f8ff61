"""Starts the driver and the stages, and stands for them in the front end."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict
from rich.console import Console

from stages.messages import Capacity, StagePlan, Vocabulary
from stages.probe import host_memory
from stages.weights.checkpoint import Checkpoint
from stages.weights.vision_spec import VisionSpec
from strata.cluster import devices
from strata.cluster.actors import Actor, gather
from strata.cluster.crew import Crew
from strata.cluster.display import LoadingBars, describe_plan, print_ram, print_stage
from strata.cluster.expert_settings import expert_plans, settle_loaded, settle_profile
from strata.cluster.fitter import Device
from strata.cluster.local_ray import local_ray
from strata.cluster.mtp import find_mtp
from strata.cluster.plan import Plan, make_plan
from strata.cluster.supervisor import Supervisor
from strata.cluster.threads import settle_threads, starting_threads
from strata.cluster.vision import find_vision
from strata.cluster.watch import window_limit_seconds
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
    _supervisor: Supervisor
    _facts: Sequence[dict[str, Any]]  # what is known of each stage, even a lost one

    @property
    def failure(self) -> str | None:
        """Why the engine cannot answer; None while it can."""
        return self._supervisor.crew.client.failure

    def generate(self, job: Job) -> AsyncGenerator[Output, None]:
        """Run a job. Closing the generator cancels it, and a lost actor raises `EngineError`."""
        return self._supervisor.crew.client.generate(job)

    async def stages(self) -> dict[str, Any]:
        actors, restarts = self._supervisor.crew.actors, self._supervisor.restarts
        driver, *stages = await asyncio.gather(*(a.describe(_DESCRIBE_SECONDS) for a in actors))
        merged = [facts | stage for facts, stage in zip(self._facts, stages, strict=True)]
        capacity = asdict(self._capacity)
        return {"stages": merged, "driver": driver, "capacity": capacity, "restarts": restarts}


@contextmanager
def start_engine(
    checkpoint: Checkpoint,
    config: Config,
    console: Console,
    on_settled: Callable[[Config], None],
    vocabulary: Vocabulary | None = None,
) -> Iterator[Engine]:
    """Give an engine that is ready to answer.

    `on_settled` is called before any weight is read, and again with what loading has settled.
    """
    cores = devices.host_cores()
    core_count = devices.usable_cores(cores)
    config = config.for_model(checkpoint.spec)
    if (names := config.settings.devices) == "auto":
        names = devices.default_devices()[: checkpoint.spec.layers]
    config, (threads,) = starting_threads(
        config.settle("devices", names), [0] * len(names), [core_count]
    )
    placements = devices.place_stages(names, cores, threads)
    config, block = find_mtp(config, checkpoint, download=True)
    config, tower = find_vision(config, checkpoint, download=True)
    cards = {placement.card for placement in placements} - {None}
    with (
        local_ray(actors=len(placements) + 1, gpus=len(cards)) as ray,
        closing((crew := Crew(ray, placements, threads)).client),
    ):
        crew.greet()
        stages = crew.stages
        measured = _measure(stages, placements)
        plan = make_plan(checkpoint, block, config, measured, [host_memory()], tower)
        plan = settle_profile(settle_threads(plan, [core_count]), checkpoint)
        on_settled(plan.config)
        print_ram(console, describe_plan(plan)["ram"])
        plans = stage_plans(checkpoint, plan, placements, vocabulary)
        _load(stages, plans, plan, console)
        accounts = gather([stage.call("describe") for stage in stages])
        facts = _introduce(accounts, placements, plan, console)
        config = settle_loaded(plan.config, accounts)
        on_settled(config)
        spin = devices.may_spin(names, core_count)
        with _supervise(crew, plans, plan, accounts, spin, console) as supervisor:
            vision = plan.vision.spec if plan.vision else None
            yield Engine(config, vision, plan.capacity, supervisor, facts)


def _measure(stages: Sequence[Actor], placements: Sequence[devices.Placement]) -> list[Device]:
    pairs = list(zip(stages, placements, strict=True))
    hardware = gather([stage.call("open", placement.device) for stage, placement in pairs])
    # Only now has every stage on a shared card taken the memory for its context.
    memory = gather([stage.call("memory", placement.device) for stage, placement in pairs])
    names = [placement.memory_name for placement in placements]
    return [Device(*each) for each in zip(names, hardware, memory, strict=True)]


def stage_plans(
    checkpoint: Checkpoint,
    plan: Plan,
    placements: Sequence[devices.Placement],
    vocabulary: Vocabulary | None = None,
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
            vocabulary=vocabulary if index == len(placements) - 1 else None,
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
                "node": account["node"],
                "cpus": list(placement.cpus),
                "read_bytes_per_second": device.hardware.read_bytes_per_second,
            }
        )
    return facts


def _supervise(
    crew: Crew,
    plans: Sequence[StagePlan],
    plan: Plan,
    accounts: Sequence[dict[str, Any]],
    spin: bool,
    console: Console,
) -> Supervisor:
    def prepare(successor: Crew, on_wait: Callable[[], None]) -> None:
        successor.greet(on_wait)
        successor.reload(plans, plan, on_wait)
        successor.run(plan, spin)

    crew.run(plan, spin)
    portable = (account["notice"] is not None for account in accounts)
    return Supervisor(crew, prepare, list(map(window_limit_seconds, plans, portable)), console)
