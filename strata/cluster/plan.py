"""Fits a model to its devices, from headers and measurements alone, and settles the settings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from msgspec import structs

from stages.errors import DeviceError
from stages.messages import Capacity
from stages.probe import Memory
from stages.weights.checkpoint import Checkpoint
from stages.weights.vision import VisionCheckpoint
from strata.cluster import sizing
from strata.cluster import split as splits
from strata.cluster.caches import Cache, HelperPlan
from strata.cluster.fitter import (
    RUNTIME_BYTES,
    Device,
    Fitter,
    Sizes,
    StageBytes,
    budgets_of,
    format_bytes,
    policy_of,
)
from strata.cluster.ram import (
    GIVEN_PARKED_SHARE,
    RamBytes,
    Spare,
    parkable,
    plan_ram,
    pooled,
    within_limit,
)
from strata.driver.policy import Policy
from strata.settings import Config, Settings
from strata.settings.kinds import by_stage

FitterFor = Callable[[Config], Fitter]


@dataclass(frozen=True)
class Plan:
    config: Config  # with all settled but the threads, and what the stages find out as they load
    capacity: Capacity
    policy: Policy
    mtp_path: str | None  # of a block that is to be loaded, and is not the model's own
    layers: list[range]
    stage_bytes: list[StageBytes]
    allowed_bytes: list[int]  # the most that each stage may allocate through torch
    caches: list[Cache | None]
    devices: Sequence[Device]
    rams: Sequence[Memory]  # of each node
    node_bytes: list[RamBytes]
    vision: VisionCheckpoint | None = None  # that is to be loaded
    helper: HelperPlan | None = None

    @property
    def ram_bytes(self) -> RamBytes:
        """Of all nodes together."""
        return RamBytes(*map(sum, zip(*self.node_bytes, strict=True)))


def make_plan(
    checkpoint: Checkpoint,
    block: Checkpoint | None,
    config: Config,
    devices: Sequence[Device],
    rams: Sequence[Memory],
    tower: VisionCheckpoint | None = None,
) -> Plan:
    """`config` has its devices, and has been through `for_model`, `find_mtp` and `find_vision`."""
    spec, asked = checkpoint.spec, config.settings
    rams = [within_limit(ram, asked.ram_limit_mib) for ram in rams]
    devices = [
        d._replace(memory=within_limit(d.memory, asked.ram_limit_mib))
        if d.memory_name == "cpu"
        else d
        for d in devices
    ]
    budgets = budgets_of(devices, asked.vram_reserve_mib, asked.vram_limit_mib)

    def new_fitter(config: Config, may_cache: bool) -> Fitter:
        drafter = block if config.settings.mtp else None
        settings, vision = config.settings, tower.spec if tower else None
        return Fitter(checkpoint, drafter, settings, budgets, may_cache=may_cache, vision=vision)

    wanted = sizing.wanted_sizes(asked, new_fitter(config, False), spec.context, pooled(rams))
    if tower and asked.vision != "off":
        config = _place_tower(config, new_fitter, wanted, rams[0])
    is_lean = _needs_cache(config, new_fitter, wanted)
    if is_lean:
        wanted = sizing.lean_sizes(asked, wanted)
    fitter_for = partial(new_fitter, may_cache=is_lean)
    config = _drop_crowding_block(config, fitter_for, wanted)
    config, sizes = _settle_sizes(config, fitter_for, wanted, rams, is_lean=is_lean)
    fitter = fitter_for(config)
    caches, stage_bytes = fitter.caches(sizes), fitter.stage_bytes(sizes)
    config = _report_caches(config, caches)
    config, capacity, node_bytes = plan_ram(config, checkpoint, fitter, sizes, rams)
    split = config.settings.layer_split
    assert split != "auto"
    allowed = splits.allowed_bytes([sum(parts) for parts in stage_bytes], budgets)
    is_separate = block and capacity.drafts and block.path != checkpoint.path
    return Plan(
        config=config,
        capacity=capacity,
        policy=policy_of(config.settings, spec, sizes),
        mtp_path=str(block.path) if block and is_separate else None,
        layers=splits.layer_ranges(split, spec.layers),
        stage_bytes=stage_bytes,
        allowed_bytes=[each - RUNTIME_BYTES for each in allowed],
        caches=caches,
        devices=devices,
        rams=rams,
        node_bytes=node_bytes,
        vision=None if config.settings.vision == "off" else tower,
    )


def _place_tower(
    config: Config, new_fitter: Callable[[Config, bool], Fitter], wanted: Sizes, ram: Memory
) -> Config:
    """The tower gives way to the model, and as `auto` also to experts and a useful context."""
    asked, least, reason = config.settings.vision, sizing.least_sizes(wanted), None

    def fitter_with(place: str) -> Fitter:
        # Only a GPU that was left to our choice goes to the MTP block before the tower.
        mtp = config.settings.mtp if (asked, place) == ("auto", "gpu") else None
        trial = replace(config, settings=structs.replace(config.settings, vision=place, mtp=mtp))
        return new_fitter(trial, _needs_cache(trial, new_fitter, wanted))

    if asked != "cpu" and config.settings.devices[0] != "cpu":
        fitter = fitter_with("gpu")
        useful = sizing.useful_sizes(wanted, sizing.given_sizes(config.settings, wanted))
        if not fitter.fits(sizes := useful if asked == "auto" else least):
            reason = f"too large for the GPU ({fitter.shortfall(sizes)})"
        elif asked == "auto" and fitter.caches(useful)[0]:
            reason = "the first stage's VRAM goes to its expert cache"
        else:
            return config.settle("vision", "gpu")
    fitter = fitter_with("cpu")
    if fitter.vision_ram_bytes > ram.free_bytes:
        needed, free = format_bytes(fitter.vision_ram_bytes), format_bytes(ram.free_bytes)
        lack = f"it needs {needed}, and RAM has {free}"
    elif not fitter.fits(least) and fitter_with("off").fits(least):
        lack = fitter.shortfall(least)
    else:
        return config.settle("vision", "cpu", reason)
    return config.drop("vision", "off", f"too large for the memory ({lack}), so images are refused")


def _needs_cache(
    config: Config, new_fitter: Callable[[Config, bool], Fitter], wanted: Sizes
) -> bool:
    asked = config.settings.expert_cache
    if asked is None:
        return False
    whole, cached = new_fitter(config, False), new_fitter(config, True)
    useful = sizing.useful_sizes(wanted, sizing.given_sizes(config.settings, wanted))
    if not cached.fits(useful):  # a size that must be lowered in any case evicts no experts
        useful = sizing.useful_sizes(wanted, sizing.least_sizes(wanted))
    return not whole.fits(useful) or (asked != "auto" and any(cached.caches(useful)))


def _report_caches(config: Config, caches: Sequence[Cache | None]) -> Config:
    asked, counts = config.settings.expert_cache, [c.slots if c else None for c in caches]
    if not isinstance(asked, int):
        reason = "the experts do not all fit beside a useful context" if any(caches) else None
        return config.settle("expert-cache", by_stage(counts), reason)
    reasons = {
        "below the smallest cache, which holds one layer's experts": any(
            cache and cache.slots > asked for cache in caches
        ),
        "too large for the memory": any(cache and cache.slots < asked for cache in caches),
        "without effect when every expert is on its device": not any(caches),
    }
    reason = " and ".join(text for text, holds in reasons.items() if holds)
    return config.settle("expert-cache", by_stage(counts), reason)


def _drop_crowding_block(config: Config, fitter_for: FitterFor, wanted: Sizes) -> Config:
    """The MTP block gives way to the model itself, and to given sizes unless it was given too."""
    if not config.settings.mtp:
        return config
    fitter, sizes = fitter_for(config), sizing.least_sizes(wanted)
    if fitter.fits(sizes):
        sizes = sizing.given_sizes(config.settings, wanted)
        if fitter.fits(sizes) or config.requests["mtp"].source != "default":
            return config
    reason = f"too large for the memory ({fitter.shortfall(sizes)}), so only lookup can draft"
    without = config.drop("mtp", None, reason)
    helps = fitter_for(without).fits(sizes) or sizes == sizing.least_sizes(wanted)
    return without if helps else config


def _settle_sizes(
    config: Config, fitter_for: FitterFor, wanted: Sizes, rams: Sequence[Memory], *, is_lean: bool
) -> tuple[Config, Sizes]:
    settings, fitter, least = config.settings, fitter_for(config), sizing.least_sizes(wanted)
    if not fitter.fits(least):
        raise DeviceError(_too_large(fitter, settings, least))
    given = sizing.given_sizes(settings, wanted)
    if settings.prompt_cache != "auto":
        nodes = zip(fitter.tenants(least), rams, strict=True)
        spare = [Spare(node.layers, ram.free_bytes - node.stage_bytes) for node, ram in nodes]
        in_ram = parkable(fitter, spare, GIVEN_PARKED_SHARE)
        given = given._replace(checkpoints=max(0, wanted.checkpoints - in_ram))
    sizes = sizing.needed_sizes(fitter, wanted, given)
    config = config.settle("layer-split", fitter.split(sizes))
    placed = fitter_for(config)

    def fits_modestly(sizes: Sizes) -> bool:
        share = pooled(rams).total_bytes // sizing.CPU_STATE_SHARE
        return placed.leaves_room(sizes) and (
            "cpu" not in settings.devices or placed.state_bytes(sizes) <= share
        )

    if not is_lean:
        sizes = sizing.ample_sizes(fits_modestly, wanted, sizes)
    purpose = "kept small for the expert cache" if is_lean else "a modest share of RAM"
    return _report_sizes(config, fitter, wanted, sizes, purpose), sizes


def _report_sizes(
    config: Config, fitter: Fitter, wanted: Sizes, sizes: Sizes, purpose: str
) -> Config:
    """`purpose` says why less than the model's whole context was wanted."""
    assert config.spec
    for flag, name in (("prefill", "rows"), ("max-context", "context"), ("batch", "slots")):
        size, most, reason = getattr(sizes, name), getattr(wanted, name), None
        if size < most and config.effective[flag] == "auto":
            reason = "the most that the memory allows"
        elif size < most:
            shortfall = fitter.shortfall(sizing.resized(sizes, name, most))
            reason = f"too large for the memory ({shortfall})"
        elif config.effective[flag] == "auto" and name == "context" and size < config.spec.context:
            reason = f"{purpose}; the model takes up to {config.spec.context}"
        config = config.settle(flag, size, reason)
    return config


def _too_large(fitter: Fitter, settings: Settings, sizes: Sizes) -> str:
    bounds = ""
    if set(settings.devices) != {"cpu"}:
        bounds = f" free after --vram-reserve-mib {settings.vram_reserve_mib}"
        if settings.vram_limit_mib is not None:
            bounds += f" and within --vram-limit-mib {settings.vram_limit_mib}"
    if "cpu" in settings.devices and settings.ram_limit_mib is not None:
        bounds = f"{bounds or ' free'} within --ram-limit-mib {settings.ram_limit_mib}"
    return (
        f"the model does not fit in memory, even with a context of {sizes.context} tokens: "
        f"{fitter.shortfall(sizes)}{bounds or ' free'}"
    )
