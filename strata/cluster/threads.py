"""Settles --pool-workers. What `auto` gives a stage depends on whether it has an expert cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from strata.cluster.plan import Plan
from strata.settings import Config
from strata.settings.kinds import by_stage

_GPU_STAGE_THREADS = 8  # without an expert cache they only read the model's file and n-gram rows
_SPINNING_CORES = 4  # for the stages' own threads, the driver and the front end


def _auto_threads(devices: Sequence[str], cores: int, *, caches: bool) -> int:
    """Return the CPU threads of a stage that has an expert cache, or that has none."""
    if caches:
        return max(1, (cores - _SPINNING_CORES) // len(devices))
    if "cpu" in devices:
        return max(1, cores // devices.count("cpu"))
    return max(1, min(cores // len(devices), _GPU_STAGE_THREADS))


def starting_threads(config: Config, cores: int) -> tuple[Config, int]:
    """Return the most that a stage may get, for processes that start before there is a plan."""
    names, asked = config.settings.devices, config.settings.pool_workers
    if isinstance(asked, int):
        reason = f"above the {cores} cores that can be used"
        return config.settle("pool-workers", min(asked, cores), reason), min(asked, cores)
    may_cache = config.settings.expert_cache is not None
    return config, max(_auto_threads(names, cores, caches=each) for each in (False, may_cache))


def settle_threads(plan: Plan, cores: int) -> Plan:
    names = plan.config.settings.devices
    if plan.config.settings.pool_workers != "auto":
        return plan
    threads = [_auto_threads(names, cores, caches=bool(cache)) for cache in plan.caches]
    return replace(plan, config=plan.config.settle("pool-workers", by_stage(threads)))
