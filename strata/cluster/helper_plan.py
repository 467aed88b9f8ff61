"""Which card the helper gets, and how many of each stage's experts it holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from strata.cluster import sizing
from strata.cluster.caches import Cache, HelperPlan, dealt_bytes
from strata.cluster.fitter import MARGIN_SHARE, MIB, RUNTIME_BYTES, Device, budgets_of, format_bytes
from strata.cluster.plan import Plan
from strata.settings import Config

FLAG = "expert-cache-device1"
_WORKSPACE_BYTES = 384 * MIB  # the portable kernels widen an expert's matrices


def seat_helper(config: Config, cards: int) -> Config:
    """Settle --helper-device among so many cards, and leave the others to --devices auto."""
    assert config.spec
    settings, layers = config.settings, config.spec.layers
    present = [f"cuda:{card}" for card in range(cards)]
    if not settings.expert_cache_device1:
        return config
    name, names = settings.helper_device, settings.devices
    stages = 1 if settings.layer_split == "auto" else len(settings.layer_split) + 1
    if name == "auto":
        taken = present[:stages] if names == "auto" else names
        if not (free := [each for each in present if each not in taken]):
            return config.drop(FLAG, 0, "not possible with no GPU to spare (see --helper-device)")
        name = free[-1]
    config, others = config.settle("helper-device", name), [n for n in present if n != name]
    if names == "auto" and len(others) >= stages:
        config = config.settle("devices", tuple(others[:layers]))
    return config


def plan_helper(plan: Plan, device: Device | None) -> Plan:
    """On a card that has stages too, the helper gets what they leave."""
    config, asked = plan.config, plan.config.settings.expert_cache_device1
    if not (device and asked):
        return plan
    settings, needs = config.settings, [sum(parts) for parts in plan.stage_bytes]
    *_, budget = budgets_of(
        [*plan.devices, device], settings.vram_reserve_mib, settings.vram_limit_mib
    )
    sharers = [n for n, own in enumerate(plan.devices) if own.memory_name == device.memory_name]
    left = budget.shared_bytes - sum(needs[n] + needs[n] // MARGIN_SHARE for n in sharers)
    room = max(0, min(left, budget.own_bytes))
    lacking = [_lacking_slots(cache) if cache else 0 for cache in plan.caches]

    def helper_with(slots: int) -> HelperPlan:
        return _deal(plan.caches, lacking, slots, device)

    most = sum(lacking) if asked == "auto" else min(asked, sum(lacking))
    slots = sizing.largest(lambda n: helper_with(n).nbytes <= room, 0, most, 1)
    reason = f"too large for the {format_bytes(room)} that {device.memory_name} has left"
    if not slots:
        return replace(plan, config=config.drop(FLAG, 0, reason))
    if slots == most:
        reason = "more than the stages lack"
    config = _settle_beside(config.settle(FLAG, slots, None if asked == "auto" else reason))
    helper, allowed = helper_with(slots), list(plan.allowed_bytes)
    spare = budget.shared_bytes - helper.nbytes - sum(needs[n] for n in sharers)
    for n in sharers:
        own_spare = spare * needs[n] // sum(needs[each] for each in sharers)
        allowed[n] = min(allowed[n], needs[n] + own_spare - RUNTIME_BYTES)
    return replace(plan, config=config, allowed_bytes=allowed, helper=helper)


def _settle_beside(config: Config) -> Config:
    config = config.settle(
        "remote-expert-opt", True, "decided by the helper, which has no other mode"
    )
    if config.settings.pcie_frac == "auto":
        config = config.settle("pcie-frac", 0.0, "the helper and the CPU take the misses")
    return config


def _lacking_slots(cache: Cache) -> int:
    """Slots are dealt to the layers in turn, so only whole rounds make up for every layer."""
    layers = len(cache.sizes)
    return cache.experts - cache.slots // layers * layers


def _deal(
    caches: Sequence[Cache | None], lacking: Sequence[int], slots: int, device: Device
) -> HelperPlan:
    """Each stage gets slots in proportion to those that it lacks."""
    ends = (slots * count // max(1, sum(lacking)) for count in accumulate(lacking, initial=0))
    arenas, couriers = [], 0
    for cache, (first, end) in zip(caches, pairwise(ends), strict=True):
        arenas.append(dealt_bytes(cache.sizes, end - first) if cache else 0)
        if cache and end > first:
            couriers += cache.courier_bytes
    parts = {
        "expert_cache": sum(arenas) + couriers,
        "workspace": _WORKSPACE_BYTES,
        "runtime": RUNTIME_BYTES,
    }
    return HelperPlan(device.hardware.model, slots, arenas, parts, device.memory.context_bytes)
