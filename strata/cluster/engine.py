"""Starts the driver and the stages, and stands for them in the front end."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict
from rich.console import Console

from stages.errors import StrataError
from stages.messages import Capacity, StagePlan, Vocabulary
from stages.probe import Memory, host_memory
from stages.weights.checkpoint import Checkpoint
from stages.weights.vision_spec import VisionSpec
from strata.cluster import devices
from strata.cluster.actors import gather
from strata.cluster.crew import Crew
from strata.cluster.display import (
    LoadingBars,
    describe_plan,
    describe_ram,
    print_helper,
    print_ram,
    print_stage,
)
from strata.cluster.expert_settings import expert_plans, settle_loaded, settle_profile
from strata.cluster.fitter import Device
from strata.cluster.helper_plan import plan_helper
from strata.cluster.mtp import find_mtp
from strata.cluster.nodes import Lease
from strata.cluster.plan import Plan, make_plan
from strata.cluster.supervisor import Supervisor
from strata.cluster.threads import settle_threads, starting_threads
from strata.cluster.venue import open_venue
from strata.cluster.vision import find_vision
from strata.cluster.watch import window_limit_seconds
from strata.driver.protocol import Activity, Job, Output
from strata.settings import Config
from strata.settings.kinds import as_text, of_stage
from strata.settings.report import print_line

_DESCRIBE_SECONDS = 5


@dataclass(frozen=True)
class Engine:
    config: Config
    vision: VisionSpec | None  # None: images are refused
    _capacity: Capacity
    _supervisor: Supervisor
    _facts: Sequence[dict[str, Any]]  # what is known of each stage, even a lost one
    _helper_facts: dict[str, Any] | None

    @property
    def failure(self) -> str | None:
        """Why the engine cannot answer; None while it can."""
        return self._supervisor.crew.client.failure

    def generate(self, job: Job) -> AsyncGenerator[Output, None]:
        """Run a job. Closing the generator cancels it, and a lost actor raises `EngineError`."""
        return self._supervisor.crew.client.generate(job)

    async def stages(self) -> dict[str, Any]:
        crew, restarts = self._supervisor.crew, self._supervisor.restarts
        accounts = (actor.describe(_DESCRIBE_SECONDS) for actor in crew.actors)
        driver, *stages = await asyncio.gather(*accounts)
        helper = self._helper_facts and self._helper_facts | stages.pop()
        parts = zip(self._facts, crew.whereabouts, stages, strict=True)
        merged = [facts | where | stage for facts, where, stage in parts]
        actors = {"stages": merged, "driver": driver, "helper": helper}
        return actors | {"capacity": asdict(self._capacity), "restarts": restarts}

    async def activity(self, run: str, after: int) -> Activity | None:
        """Return the driver's slots and latest windows; None if it does not answer."""
        with suppress(TimeoutError, StrataError):
            call = self._supervisor.crew.driver.call("activity", run, after)
            return await asyncio.wait_for(asyncio.wrap_future(call), _DESCRIBE_SECONDS)
        return None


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
    config, block = find_mtp(config.for_model(checkpoint.spec), checkpoint, download=True)
    config, tower = find_vision(config, checkpoint, download=True)
    with open_venue(config, console) as (ray, config), ExitStack() as stack:
        lease = ray.lease(lambda: None)
        cores = [node.usable_cores for node in lease.nodes]
        config, threads = starting_threads(config, lease.stage_nodes, cores)
        crew = Crew(ray, lease, config.settings.devices, threads, config.settings.helper_device)
        stack.callback(crew.client.close)
        crew.greet()
        found, rams = _measure(crew, lease)
        helper = found.pop() if crew.helper else None
        plan = plan_helper(make_plan(checkpoint, block, config, found, rams, tower), helper)
        plan = settle_profile(settle_threads(plan, cores), checkpoint)
        on_settled(plan.config)
        _print_nodes(console, plan, lease)
        plans = stage_plans(checkpoint, plan, crew.placements, vocabulary)
        _load(crew, plans, plan, console)
        accounts = gather([stage.call("describe") for stage in crew.stages])
        facts = _introduce(accounts, crew.placements, plan, console)
        helper_facts = _introduce_helper(crew, plan, console)
        config = settle_loaded(plan.config, accounts)
        on_settled(config)
        with _supervise(crew, plans, plan, accounts, console) as supervisor:
            vision = plan.vision.spec if plan.vision else None
            yield Engine(config, vision, plan.capacity, supervisor, facts, helper_facts)


def _measure(crew: Crew, lease: Lease) -> tuple[list[Device], list[Memory]]:
    """Return the stages' devices and then any helper's, and each node's RAM."""
    hardware, nodes = crew.open(), [*lease.stage_nodes, 0]
    # Only now has every stage on a shared card taken the memory for its context.
    memory = gather([actor.call("memory", placement.device) for actor, placement in crew.seats])
    names = [placement.memory_name for _, placement in crew.seats]
    found = [Device(*each) for each in zip(names, hardware, memory, nodes, strict=False)]
    return found, gather([node.run(host_memory) for node in lease.nodes])


def _print_nodes(console: Console, plan: Plan, lease: Lease) -> None:
    if lease.home.address:
        print_line(console, f"The front end and the driver run on {lease.home.address}")
    for number, node in enumerate(lease.nodes):
        stages = as_text(tuple(n for n, own in enumerate(lease.stage_nodes) if own == number))
        where = f" of node {number} ({node.address}, with stage {stages})" if node.address else ""
        print_ram(console, describe_ram(plan, plan.rams[number], plan.node_bytes[number]), where)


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


def _load(crew: Crew, plans: Sequence[StagePlan], plan: Plan, console: Console) -> None:
    def show_progress() -> None:
        for index, phases in enumerate(gather([stage.call("progress") for stage in crew.stages])):
            bars.update(index, phases)

    if far := {node.address: None for node in crew.nodes if node.keeper}:
        print_line(console, f"Finding the model on {', '.join(map(str, far))}")
    with LoadingBars(console) as bars:
        crew.load(plans, plan, show_progress)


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
                "planned_bytes": planned["bytes"],
                "cpus": list(placement.cpus),
                "read_bytes_per_second": device.hardware.read_bytes_per_second,
            }
        )
    return facts


def _introduce_helper(crew: Crew, plan: Plan, console: Console) -> dict[str, Any] | None:
    if not crew.helper:
        return None
    planned, (account,) = describe_plan(plan)["helper"], gather([crew.helper.call("describe")])
    print_helper(console, planned | account)
    if account["notice"]:
        print_line(console, f"the helper: {account['notice']}", "yellow")
    return planned


def _supervise(
    crew: Crew,
    plans: Sequence[StagePlan],
    plan: Plan,
    accounts: Sequence[dict[str, Any]],
    console: Console,
) -> Supervisor:
    def prepare(successor: Crew, on_wait: Callable[[], None]) -> None:
        successor.greet(on_wait)
        successor.open(on_wait)
        successor.load(plans, plan, on_wait)
        successor.run(plan, on_wait)

    crew.run(plan)
    portable = (account["notice"] is not None for account in accounts)
    return Supervisor(crew, prepare, list(map(window_limit_seconds, plans, portable)), console)
