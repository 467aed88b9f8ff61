"""Settles --pool-workers. What `auto` gives a stage depends on whether it has an expert cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from strata.cluster.plan import Plan
from strata.settings import Config
from strata.settings.kinds import by_stage

_GPU_STAGE_THREADS = 8  # without an expert cache they only read the model's file and n-gram rows
_SPINNING_CORES = 4  # for the stages' own threads, the driver and the front end
_HELPED_CORES = 2  # for a stage's relay, and its thread in the helper


def _auto_threads(devices: Sequence[str], cores: int, *, caches: bool) -> int:
    """Return the CPU threads of a stage that has an expert cache, or that has none."""
    if caches:
        return max(1, (cores - _SPINNING_CORES) // len(devices))
    if "cpu" in devices:
        return max(1, cores // devices.count("cpu"))
    return max(1, min(cores // len(devices), _GPU_STAGE_THREADS))


def on_node(devices: Sequence[str], nodes: Sequence[int], node: int) -> list[str]:
    return [name for name, own in zip(devices, nodes, strict=True) if own == node]


def starting_threads(
    config: Config, nodes: Sequence[int], cores: Sequence[int]
) -> tuple[Config, list[int]]:
    """Return the most that a stage of each node may get: processes start before there is a plan.

    `nodes` has each stage's node, and `cores` each node's cores.
    """
    names, asked = config.settings.devices, config.settings.pool_workers
    if isinstance(asked, int):
        count, reason = min(asked, *cores), f"above the {min(cores)} cores that can be used"
        return config.settle("pool-workers", count, reason), [count] * len(cores)
    choices = False, config.settings.expert_cache is not None
    return config, [
        max(_auto_threads(on_node(names, nodes, node), count, caches=each) for each in choices)
        for node, count in enumerate(cores)
    ]


def settle_threads(plan: Plan, cores: Sequence[int]) -> Plan:
    names, nodes = plan.config.settings.devices, [device.node for device in plan.devices]
    if plan.config.settings.pool_workers != "auto":
        return plan
    taken = _HELPED_CORES * sum(map(bool, plan.helper.arena_bytes)) if plan.helper else 0
    threads = [
        _auto_threads(on_node(names, nodes, node), cores[node] - taken, caches=bool(cache))
        for node, cache in zip(nodes, plan.caches, strict=True)
    ]
    return replace(plan, config=plan.config.settle("pool-workers", by_stage(threads)))
