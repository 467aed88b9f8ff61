"""How large a stage's expert cache is, given the memory that is left for its routed experts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from stages.experts.arena import Arena, courier_bytes, expert_offsets, least_bytes
from stages.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class Experts:
    """The routed experts of some layers. The MTP block counts as one more layer."""

    sizes: tuple[int, ...]  # of one expert in each layer, as the cache and pinned RAM hold it
    layer_bytes: tuple[int, ...]  # of all in each layer, as a stage without a cache holds them
    count: int  # in a layer
    used: int  # by a token, in a layer

    def part(self, layers: slice) -> Experts:
        return Experts(self.sizes[layers], self.layer_bytes[layers], self.count, self.used)

    @cached_property
    def total_bytes(self) -> int:
        return sum(self.layer_bytes)

    @cached_property
    def floor_bytes(self) -> int:
        """The least of the device that serves them: the smallest cache, or else all of them."""
        smallest = least_bytes(self.sizes, self.count) + courier_bytes(self.sizes, self.count)
        return min(smallest, self.total_bytes)

    def missed_bytes(self, held_bytes: int) -> int:
        """Return what a token is expected to miss.

        A cache keeps the busiest, so the share of misses is taken as the absent share squared.
        """
        absent = max(0, self.total_bytes - held_bytes)
        return absent * absent * self.used // (self.total_bytes * self.count)


class Cache(NamedTuple):
    arena_bytes: int
    courier_bytes: int
    slots: int
    experts: int  # in all of the stage's layers
    pinned_bytes: int  # of all those
    absent_bytes: int  # of those without a slot
    sizes: tuple[int, ...]  # of one expert in each layer


class HelperPlan(NamedTuple):
    device_model: str
    slots: int
    arena_bytes: list[int]  # for each stage; 0 for one that it does not serve
    parts: dict[str, int]  # its bytes, by use
    context_bytes: int

    @property
    def nbytes(self) -> int:
        return sum(self.parts.values())


def experts_of(checkpoint: Checkpoint, block: Checkpoint | None) -> Experts:
    spec = checkpoint.spec
    assert spec.moe
    layers = [(checkpoint, layer) for layer in range(spec.layers)]
    layers += [(block, spec.layers)] if block else []
    return Experts(
        sizes=tuple(expert_offsets(*layer)[-1] for layer in layers),
        layer_bytes=tuple(owner.layer_expert_bytes(layer) for owner, layer in layers),
        count=spec.moe.experts,
        used=spec.moe.experts_used,
    )


def size_cache(
    experts: Experts, room_bytes: int, margin_bytes: int, asked_slots: int | None
) -> Cache | None:
    """Return None if all experts stay on the device. The room is at least their floor."""
    sizes, count = experts.sizes, experts.count
    courier, least, pinned = courier_bytes(sizes, count), least_bytes(sizes, count), sum(sizes)
    wanted = count * pinned if asked_slots is None else max(least, dealt_bytes(sizes, asked_slots))
    holds_all = wanted >= count * pinned and room_bytes >= experts.total_bytes
    if holds_all or room_bytes < least + courier:
        return None
    nbytes = max(least, min(wanted, room_bytes - courier - margin_bytes))
    arena = Arena(sizes, count, nbytes)
    absent = sum((count - len(own)) * size for own, size in zip(arena.places, sizes, strict=True))
    return Cache(nbytes, courier, arena.slots, count * len(sizes), count * pinned, absent, sizes)


def dealt_bytes(sizes: Sequence[int], slots: int) -> int:
    rounds, rest = divmod(slots, len(sizes))
    return rounds * sum(sizes) + sum(sizes[:rest])
