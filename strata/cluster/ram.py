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


class Spare(NamedTuple):
    """The RAM that a node has left for the parked state of its layers."""

    layers: list[int]
    nbytes: int


def within_limit(ram: Memory, limit_mib: int | None) -> Memory:
    if limit_mib is None:
        return ram
    return Memory(min(ram.free_bytes, limit_mib * MIB), min(ram.total_bytes, limit_mib * MIB))


def home_of(settings: Settings) -> Home:
    if settings.resident_experts:
        return "resident"
    return "mapped" if settings.mmap_experts else "pinned"


def pooled(rams: Sequence[Memory]) -> Memory:
    return Memory(sum(ram.free_bytes for ram in rams), sum(ram.total_bytes for ram in rams))


def plan_ram(
    config: Config, checkpoint: Checkpoint, fitter: Fitter, sizes: Sizes, rams: Sequence[Memory]
) -> tuple[Config, Capacity, list[RamBytes]]:
    """A setting has one value for all nodes, so the node that is shortest of RAM decides it."""
    nodes, ngram = fitter.tenants(sizes), checkpoint.spec.ngram
    free = [
        max(0, ram.free_bytes - node.stage_bytes - node.vision_bytes)
        for ram, node in zip(rams, nodes, strict=True)
    ]
    caching = [(node.caches, n) for node, n in zip(nodes, free, strict=True) if node.caches]
    for caches, free_bytes in sorted(caching, key=lambda pair: _margin_bytes(*pair)):
        config = _settle_home(config, caches, free_bytes)
    uses, spare = [], []
    for node, ram, free_bytes in zip(nodes, rams, free, strict=True):
        expert_bytes = _expert_bytes(config.settings, node.caches, free_bytes)
        left_bytes, row_bytes = free_bytes - expert_bytes, 0
        headroom = min(left_bytes, _headroom_bytes(node.caches)) if node.caches else 0
        if ngram and ngram.layer in node.layers:
            config, row_bytes = _settle_row_cache(config, checkpoint, ram, left_bytes - headroom)
        # With no checkpoint, every turn would read its whole conversation again through the cache.
        # So at worst parked state takes its share of the headroom.
        spare.append(Spare(node.layers, max(left_bytes - headroom - row_bytes, headroom)))
        uses.append(RamBytes(node.stage_bytes, expert_bytes, row_bytes, 0, 0, node.vision_bytes))
    config, room = _settle_prompt_cache(config, fitter, sizes, spare)
    uses = [
        use._replace(
            parked_checkpoints=fitter.parked_bytes(layers, checkpoints=room.parked_checkpoints),
            parked_pages=fitter.parked_bytes(layers, pages=room.parked_pages),
        )
        for use, (layers, _) in zip(uses, spare, strict=True)
    ]
    return config, room, uses


def _headroom_bytes(caches: Sequence[Cache]) -> int:
    return HEADROOM_BYTES + len(caches) * STAGE_HEADROOM_BYTES


def _margin_bytes(caches: Sequence[Cache], free_bytes: int) -> int:
    """Return what stays free beside the headroom and the experts that no GPU holds."""
    return free_bytes - _headroom_bytes(caches) - sum(cache.absent_bytes for cache in caches)


def _settle_home(config: Config, caches: Sequence[Cache], free_bytes: int) -> Config:
    pinned = sum(cache.pinned_bytes for cache in caches)
    absent = sum(cache.absent_bytes for cache in caches)
    asked, headroom = home_of(config.settings), _headroom_bytes(caches)
    room = max(0, free_bytes - headroom)
    if asked == "pinned" and pinned <= room:
        return config
    has = f"RAM has {format_bytes(free_bytes)}"
    lack = f"the experts that no GPU holds take {format_bytes(absent)}, and {has}"
    if asked == "resident" and absent <= free_bytes:
        return config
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
    return config


def _expert_bytes(settings: Settings, caches: Sequence[Cache], free_bytes: int) -> int:
    """Return the bytes that the experts take, if only in the page cache."""
    if home_of(settings) == "pinned":
        return sum(cache.pinned_bytes for cache in caches)
    absent = sum(cache.absent_bytes for cache in caches)
    lack = 0 if settings.resident_experts else max(0, -_margin_bytes(caches, free_bytes))
    return max(0, absent - lack)


def _short_of_ram(lack: str) -> str:
    return f"decided by the RAM ({lack})"


def _settle_row_cache(
    config: Config, checkpoint: Checkpoint, ram: Memory, spare_bytes: int
) -> tuple[Config, int]:
    """Also return the bytes that it takes."""
    ngram, asked = checkpoint.spec.ngram, config.settings.ple_row_cache
    assert ngram
    row_bytes = checkpoint.ngram_shards[0].data.shape[-1] + ROW_KEY_BYTES
    if asked == "auto":
        rows = min(ram.total_bytes // AUTO_ROW_CACHE_SHARE, spare_bytes // 2) // row_bytes
        rows, reason = min(rows, AUTO_ROW_CACHE_ROWS, sum(ngram.head_sizes)), None
    else:
        rows = min(asked, spare_bytes // row_bytes)
        reason = f"too large for the {format_bytes(spare_bytes)} of RAM that is left"
    return config.settle("ple-row-cache", rows, reason), rows * row_bytes


def parkable(fitter: Fitter, spare: Sequence[Spare], share: int) -> int:
    """Return how many checkpoints a share of the spare RAM holds, on every node."""
    counts = (
        max(0, nbytes) // share // max(1, fitter.parked_bytes(layers, checkpoints=1))
        for layers, nbytes in spare
    )
    return min(*counts, sizing.MAX_CHECKPOINTS)


def _settle_prompt_cache(
    config: Config, fitter: Fitter, sizes: Sizes, spare: Sequence[Spare]
) -> tuple[Config, Capacity]:
    """RAM takes the checkpoints that the devices do not hold, and then pages."""
    prefixes, parked, reason = sizing.wanted_prefixes(config.settings), 0, None
    is_auto = config.settings.prompt_cache == "auto"
    if each_bytes := fitter.parked_bytes(checkpoints=1):
        room = parkable(fitter, spare, PARKED_SHARE if is_auto else GIVEN_PARKED_SHARE)
        parked = min(prefixes - sizes.checkpoints, room)
        prefixes = sizes.checkpoints + parked
        if prefixes < sizing.wanted_prefixes(config.settings):
            reason = (
                f"{'limited by' if is_auto else 'too large for'} the memory (at "
                f"{format_bytes(each_bytes)} each, the devices hold {sizes.checkpoints} "
                f"and RAM {parked})"
            )
    pages = min(
        max(0, nbytes // PARKED_SHARE - fitter.parked_bytes(layers, checkpoints=parked))
        // max(1, fitter.parked_bytes(layers, pages=1))
        for layers, nbytes in spare
    )
    pages = min(pages, prefixes * pages_for(sizes.context), sizing.AMPLE_PAGES)
    capacity = replace(fitter.capacity(sizes), parked_checkpoints=parked, parked_pages=pages)
    return config.settle("prompt-cache", prefixes, reason), capacity
