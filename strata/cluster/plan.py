"""Fits a model to its devices, from headers and measurements alone, and settles the settings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from stages.errors import DeviceError
from stages.messages import Capacity
from stages.probe import Memory
from stages.weights.checkpoint import Checkpoint
from strata.cluster import sizing
from strata.cluster import split as splits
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
from strata.driver.pages import pages_for
from strata.driver.policy import Policy
from strata.settings import Config, Settings

AUTO_ROW_CACHE_SHARE = 32  # it takes at most one part in so many of RAM
AUTO_ROW_CACHE_ROWS = 1 << 23
ROW_KEY_BYTES = 8
# Parked state takes one part in so many of the RAM that is left: the second for a given count.
PARKED_SHARE, GIVEN_PARKED_SHARE = 4, 2

FitterFor = Callable[[Config], Fitter]


@dataclass(frozen=True)
class Plan:
    config: Config  # with nothing left to settle
    capacity: Capacity
    policy: Policy
    mtp_path: str | None  # of a block that is to be loaded, and is not the model's own
    layers: list[range]
    stage_bytes: list[StageBytes]
    allowed_bytes: list[int]  # the most that each stage may allocate through torch


def make_plan(
    checkpoint: Checkpoint,
    block: Checkpoint | None,
    config: Config,
    devices: Sequence[Device],
    ram: Memory,
) -> Plan:
    """`config` has been through `for_model` and `find_mtp`, and its devices are settled."""
    spec, asked = checkpoint.spec, config.settings
    budgets = budgets_of(devices, asked.vram_reserve_mib, asked.vram_limit_mib)

    def fitter_for(config: Config) -> Fitter:
        return Fitter(checkpoint, block if config.settings.mtp else None, config.settings, budgets)

    wanted = sizing.wanted_sizes(asked, fitter_for(config), spec.context, ram)
    config = _drop_crowding_block(config, fitter_for, wanted)
    config, sizes = _settle_sizes(config, fitter_for, wanted, ram)
    fitter = fitter_for(config)
    spare_bytes = max(0, ram.free_bytes - fitter.ram_bytes(sizes))
    config, row_cache_bytes = _settle_row_cache(config, checkpoint, ram, spare_bytes)
    config, capacity = _settle_prompt_cache(config, fitter, sizes, spare_bytes - row_cache_bytes)
    stage_bytes, split = fitter.stage_bytes(sizes), config.settings.layer_split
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
    )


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
    config: Config, fitter_for: FitterFor, wanted: Sizes, ram: Memory
) -> tuple[Config, Sizes]:
    settings, fitter, least = config.settings, fitter_for(config), sizing.least_sizes(wanted)
    if not fitter.fits(least):
        raise DeviceError(_too_large(fitter, settings, least))
    given = sizing.given_sizes(settings, wanted)
    if settings.prompt_cache != "auto":
        in_ram = _parkable(fitter, ram.free_bytes - fitter.ram_bytes(least), GIVEN_PARKED_SHARE)
        given = given._replace(checkpoints=max(0, wanted.checkpoints - in_ram))
    sizes = sizing.needed_sizes(fitter.fits, wanted, given)
    config = config.settle("layer-split", fitter.split(sizes))
    placed = fitter_for(config)

    def fits_modestly(sizes: Sizes) -> bool:
        share = ram.total_bytes // sizing.CPU_STATE_SHARE
        return placed.leaves_room(sizes) and (
            "cpu" not in settings.devices or placed.state_bytes(sizes) <= share
        )

    sizes = sizing.ample_sizes(fits_modestly, wanted, sizes)
    return _report_sizes(config, fitter, wanted, sizes), sizes


def _report_sizes(config: Config, fitter: Fitter, wanted: Sizes, sizes: Sizes) -> Config:
    assert config.spec
    for flag, name in (("prefill", "rows"), ("max-context", "context"), ("batch", "slots")):
        size, most, reason = getattr(sizes, name), getattr(wanted, name), None
        if size < most and config.effective[flag] == "auto":
            reason = "the most that the memory allows"
        elif size < most:
            shortfall = fitter.shortfall(sizing.resized(sizes, name, most))
            reason = f"too large for the memory ({shortfall})"
        elif config.effective[flag] == "auto" and name == "context" and size < config.spec.context:
            reason = f"a modest share of RAM; the model takes up to {config.spec.context}"
        config = config.settle(flag, size, reason)
    return config


def _too_large(fitter: Fitter, settings: Settings, sizes: Sizes) -> str:
    bounds = ""
    if set(settings.devices) != {"cpu"}:
        bounds = f" free after --vram-reserve-mib {settings.vram_reserve_mib}"
        if settings.vram_limit_mib is not None:
            bounds += f" and within --vram-limit-mib {settings.vram_limit_mib}"
    return (
        f"the model does not fit in memory, even with a context of {sizes.context} tokens: "
        f"{fitter.shortfall(sizes)}{bounds or ' free'}"
    )


def _settle_row_cache(
    config: Config, checkpoint: Checkpoint, ram: Memory, spare_bytes: int
) -> tuple[Config, int]:
    """Also return the bytes that it takes."""
    ngram, asked = checkpoint.spec.ngram, config.settings.ple_row_cache
    if ngram is None:
        return config, 0
    row_bytes = checkpoint.ngram_shards[0].data.shape[-1] + ROW_KEY_BYTES
    if asked == "auto":
        rows = min(ram.total_bytes // AUTO_ROW_CACHE_SHARE, spare_bytes // 2) // row_bytes
        rows, reason = min(rows, AUTO_ROW_CACHE_ROWS, sum(ngram.head_sizes)), None
    else:
        rows = min(asked, spare_bytes // row_bytes)
        reason = f"too large for the {format_bytes(spare_bytes)} of RAM that is left"
    return config.settle("ple-row-cache", rows, reason), rows * row_bytes


def _parkable(fitter: Fitter, spare_bytes: int, share: int) -> int:
    """Return how many checkpoints a share of the spare RAM holds."""
    each_bytes = max(1, fitter.parked_bytes(checkpoints=1))
    return min(max(0, spare_bytes) // share // each_bytes, sizing.MAX_CHECKPOINTS)


def _settle_prompt_cache(
    config: Config, fitter: Fitter, sizes: Sizes, spare_bytes: int
) -> tuple[Config, Capacity]:
    """RAM takes the checkpoints that the devices do not hold, and then pages."""
    prefixes, parked, reason = sizing.wanted_prefixes(config.settings), 0, None
    is_auto = config.settings.prompt_cache == "auto"
    if each_bytes := fitter.parked_bytes(checkpoints=1):
        room = _parkable(fitter, spare_bytes, PARKED_SHARE if is_auto else GIVEN_PARKED_SHARE)
        parked = min(prefixes - sizes.checkpoints, room)
        prefixes = sizes.checkpoints + parked
        if prefixes < sizing.wanted_prefixes(config.settings):
            reason = (
                f"{'limited by' if is_auto else 'too large for'} the memory (at "
                f"{format_bytes(each_bytes)} each, the devices hold {sizes.checkpoints} "
                f"and RAM {parked})"
            )
    room_bytes = max(0, spare_bytes // PARKED_SHARE - parked * each_bytes)
    pages = room_bytes // max(1, fitter.parked_bytes(pages=1))
    pages = min(pages, prefixes * pages_for(sizes.context), sizing.AMPLE_PAGES)
    capacity = replace(fitter.capacity(sizes), parked_checkpoints=parked, parked_pages=pages)
    return config.settle("prompt-cache", prefixes, reason), capacity
