"""Who gets the RAM: CPU stages and vision, then experts, n-gram rows, and parked prompt state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from stages.messages import Capacity
from stages.probe import Memory
from stages.weights.checkpoint import Checkpoint
from strata.cluster import sizing
from strata.cluster.caches import Cache
from strata.cluster.fitter import MIB, Fitter, Sizes, format_bytes
from strata.driver.pages import pages_for
from strata.settings import Config, Settings

AUTO_ROW_CACHE_SHARE = 32  # it takes at most one part in so many of RAM
AUTO_ROW_CACHE_ROWS = 1 << 23
ROW_KEY_BYTES = 8
# Parked state takes one part in so many of the RAM that is left: the second for a given count.
PARKED_SHARE, GIVEN_PARKED_SHARE = 4, 2
# Pinned and locked RAM cannot be paged out, so the processes and the system need some beside it.
HEADROOM_BYTES, STAGE_HEADROOM_BYTES = 2048 * MIB, 1024 * MIB


Home = Literal["pinned", "mapped", "resident"]


class RamBytes(NamedTuple):
    cpu_stages: int
    experts: int
    ngram_rows: int
    parked_checkpoints: int
    parked_pages: int
    vision: int  # a tower on the CPU that serves a GPU stage


def within_limit(ram: Memory, limit_mib: int | None) -> Memory:
    if limit_mib is None:
        return ram
    return Memory(min(ram.free_bytes, limit_mib * MIB), min(ram.total_bytes, limit_mib * MIB))


def home_of(settings: Settings) -> Home:
    if settings.resident_experts:
        return "resident"
    return "mapped" if settings.mmap_experts else "pinned"


def plan_ram(
    config: Config, checkpoint: Checkpoint, fitter: Fitter, sizes: Sizes, ram: Memory
) -> tuple[Config, Capacity, RamBytes]:
    stage_bytes, expert_bytes, headroom = fitter.ram_bytes(sizes), 0, 0
    left_bytes = max(0, ram.free_bytes - stage_bytes - fitter.vision_ram_bytes)
    if caches := [cache for cache in fitter.caches(sizes) if cache]:
        config, expert_bytes = _settle_home(config, caches, left_bytes)
        left_bytes -= expert_bytes
        headroom = min(left_bytes, _headroom_bytes(caches))
    config, row_bytes = _settle_row_cache(config, checkpoint, ram, left_bytes - headroom)
    # With no checkpoint, every turn would read its whole conversation again through the cache.
    # So at worst parked state takes its share of the headroom.
    spare_bytes = max(left_bytes - headroom - row_bytes, headroom)
    config, capacity = _settle_prompt_cache(config, fitter, sizes, spare_bytes)
    checkpoints = fitter.parked_bytes(checkpoints=capacity.parked_checkpoints)
    pages = fitter.parked_bytes(pages=capacity.parked_pages)
    parts = stage_bytes, expert_bytes, row_bytes, checkpoints, pages, fitter.vision_ram_bytes
    return config, capacity, RamBytes(*parts)


def _headroom_bytes(caches: Sequence[Cache]) -> int:
    return HEADROOM_BYTES + len(caches) * STAGE_HEADROOM_BYTES


def _settle_home(config: Config, caches: Sequence[Cache], free_bytes: int) -> tuple[Config, int]:
    """Also return the bytes that the experts take, if only in the page cache."""
    pinned = sum(cache.pinned_bytes for cache in caches)
    absent = sum(cache.absent_bytes for cache in caches)
    asked, headroom = home_of(config.settings), _headroom_bytes(caches)
    room = max(0, free_bytes - headroom)
    if asked == "pinned" and pinned <= room:
        return config, pinned
    has = f"RAM has {format_bytes(free_bytes)}"
    lack = f"the experts that no GPU holds take {format_bytes(absent)}, and {has}"
    if asked == "resident" and absent <= free_bytes:
        return config, absent
    if asked == "resident":  # locking them would get a stage killed
        config = config.settle("resident-experts", False, f"too large for the RAM ({lack})")
        config = config.settle("mmap-experts", True, _short_of_ram(lack))
    elif asked == "pinned":
        spared = f", of which {format_bytes(headroom)} stay free"
        if absent <= room:
            lack = f"a pinned copy of the experts takes {format_bytes(pinned)}, and {has}"
        is_refused = config.requests["resident-experts"].source != "default"
        name = "mmap-experts" if absent > room or is_refused else "resident-experts"
        config = config.settle(name, True, _short_of_ram(lack + spared))
    return config, min(absent, room)


def _short_of_ram(lack: str) -> str:
    return f"decided by the RAM ({lack})"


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


def parkable(fitter: Fitter, spare_bytes: int, share: int) -> int:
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
        room = parkable(fitter, spare_bytes, PARKED_SHARE if is_auto else GIVEN_PARKED_SHARE)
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
