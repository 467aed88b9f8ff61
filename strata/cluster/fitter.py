"""What a model takes at given sizes, and whether its devices hold that. Headers are enough."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from stages.messages import MAX_STEP_ROWS, STEP_ROWS, Capacity
from stages.probe import Hardware, Memory
from stages.state.sizes import parked_bytes, sampler_bytes, state_bytes, workspace_bytes
from stages.weights.checkpoint import Checkpoint
from stages.weights.spec import ModelSpec
from stages.weights.vision_spec import VisionSpec
from strata.cluster import split as splits
from strata.cluster.caches import Cache, Experts, experts_of, size_cache
from strata.cluster.split import Budget, Costs, Split
from strata.driver.pages import pages_for
from strata.driver.policy import Policy
from strata.settings import Settings

MIB = 1 << 20
RUNTIME_BYTES = 256 * MIB  # what torch's allocator does not see: compiled kernels and graphs
MARGIN_SHARE = 32
FLOOR_MARGIN_SHARE = 4  # a cache is near its floor within one part in so many of it
SLOT_TOKENS = 256  # a slot without this much KV to its name could only wait


class Device(NamedTuple):
    memory_name: str
    hardware: Hardware
    memory: Memory
    node: int = 0  # among those that hold a stage, in the order of their first stages


class StageBytes(NamedTuple):
    weights: int
    state: int
    draft_state: int
    checkpoints: int
    workspace: int
    runtime: int
    expert_cache: int = 0
    vision: int = 0  # the tower's weights and workspace


class Tenants(NamedTuple):
    """What the stages of one node bring to its RAM."""

    layers: list[int]  # the MTP block counts as one more
    caches: list[Cache]
    stage_bytes: int  # of the CPU stages
    vision_bytes: int


class Sizes(NamedTuple):
    """What a plan may trade against each other."""

    context: int
    rows: int
    slots: int = 1
    pages: int = 0  # raised to hold a whole context
    checkpoints: int = 0  # on the devices


def format_bytes(count: int) -> str:
    return f"{count / MIB:,.0f} MiB" if count < 1 << 30 else f"{count / (1 << 30):,.2f} GiB"


def budgets_of(devices: Sequence[Device], reserve_mib: int, limit_mib: int | None) -> list[Budget]:
    budgets = []
    for name, hardware, memory, node in devices:
        sharers = (d for d in devices if (d.node, d.memory_name) == (node, name))
        shared = own = min(device.memory.free_bytes for device in sharers)
        if name != "cpu":
            shared = own = max(0, shared - reserve_mib * MIB)
            if limit_mib is not None:
                own = min(shared, max(0, limit_mib * MIB - memory.context_bytes))
        # Equal devices count as equally fast, so that noise does not move the split between starts.
        alike = (device.hardware for device in devices if device.hardware.model == hardware.model)
        speed = max(each.read_bytes_per_second for each in alike)
        budgets.append(Budget(name, shared, own, speed, node))
    return budgets


def _less_ram(budget: Budget, nbytes: int) -> Budget:
    """Take bytes from the RAM of the first stage's node."""
    if (budget.node, budget.memory_name) != (0, "cpu"):
        return budget
    left_bytes = max(0, budget.shared_bytes - nbytes)
    return replace(budget, shared_bytes=left_bytes, own_bytes=left_bytes)


def policy_of(settings: Settings, spec: ModelSpec, sizes: Sizes) -> Policy:
    """The devices and the MTP block are settled. A prompt cache still to be sized counts as off."""
    stages = len(settings.devices)
    groups = stages if settings.batch_groups == "auto" else settings.batch_groups
    return Policy(
        stages=stages,
        pipeline_windows=int(settings.pipeline_windows),
        groups=min(groups, sizes.slots),
        # On a CPU the wait that a sequel saves is less than the work that it adds.
        sequels=stages == 1 and settings.devices[0] != "cpu",
        spec_rows=settings.spec,
        mtp_rows=(settings.mtp_max_t or settings.spec) if settings.mtp else 0,
        min_draft_probability=settings.spec_min_p,
        suffix_tokens=settings.suffix_draft,
        lookup_chain=settings.lookup_chain,
        always=settings.spec_policy == "always",
        batch_drafts=settings.batch_mtp,
        prompt_cache=0 if settings.prompt_cache == "auto" else settings.prompt_cache,
        recurrent=bool(spec.delta or spec.ngram or spec.attention.indexer),
    )


class Fitter:
    """Answers whether some sizes fit, and with which split. `block` is the MTP block.

    If it `may_cache`, a GPU stage fits as soon as its smallest expert cache does.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        block: Checkpoint | None,
        settings: Settings,
        budgets: list[Budget],
        *,
        may_cache: bool,
        vision: VisionSpec | None = None,
    ) -> None:
        self._experts = experts_of(checkpoint, block) if may_cache else None
        self._spec = spec = checkpoint.spec
        self._settings, self._budgets, self._exact = settings, budgets, settings.dtype == "float32"
        self._layers = layers = range(spec.layers)
        self._draft_layers = [spec.layers] if block else []
        self._weight_bytes = [checkpoint.layer_bytes(layer) for layer in layers]
        self._read_bytes = tuple(checkpoint.layer_bytes_per_token(layer) for layer in layers)
        # What the first and last stages hold beside their layers. A tied head is the embedding.
        self._end_bytes = [0] * len(budgets)
        self._end_bytes[-1] = self._head_read_bytes = checkpoint.head_bytes
        for stage in {0, len(budgets) - 1} if block else {0}:
            if not (spec.tied_head and stage == len(budgets) - 1):
                self._end_bytes[stage] += checkpoint.embedding_bytes
        if block:  # a token is drafted about once, which reads the head again
            self._end_bytes[-1] += block.layer_bytes(spec.layers)
            self._head_read_bytes += (
                block.layer_bytes_per_token(spec.layers) + checkpoint.head_bytes
            )
        # The tower counts with the first stage, or apart if it is in RAM and that stage is not.
        self._vision_bytes, self.vision_ram_bytes = [0] * len(budgets), 0
        if vision and settings.vision != "off":
            self._add_tower(vision, on_gpu=settings.vision == "gpu")

    def _add_tower(self, vision: VisionSpec, *, on_gpu: bool) -> None:
        half = on_gpu and not self._exact
        nbytes = vision.weight_bytes(half=half) + vision.workspace_bytes(half=half)
        if on_gpu or self._budgets[0].memory_name == "cpu":
            self._vision_bytes[0] = nbytes
            return
        self.vision_ram_bytes = nbytes
        self._budgets = [_less_ram(budget, nbytes) for budget in self._budgets]

    def capacity(self, sizes: Sizes) -> Capacity:
        policy = policy_of(self._settings, self._spec, sizes)
        group_rows = -(-sizes.slots // policy.groups) * policy.segment_rows
        slot_pages = sizes.slots * pages_for(min(SLOT_TOKENS, sizes.context))
        return Capacity(
            slots=sizes.slots,
            pages=max(sizes.pages, pages_for(sizes.context), slot_pages),
            context_tokens=sizes.context,
            window_rows=sizes.rows,
            step_rows=min(MAX_STEP_ROWS, max(STEP_ROWS, group_rows)),
            unsettled_rows=policy.unsettled_rows,
            drafts=policy.mtp_drafts,
            checkpoints=sizes.checkpoints,
            kv_int8=self._settings.kv == "int8",
        )

    def state_bytes(self, sizes: Sizes) -> int:
        """Return the bytes of slots, pages and checkpoints on all devices together."""
        return self._state_bytes([*self._layers, *self._draft_layers], self.capacity(sizes))

    def parked_bytes(
        self, layers: Sequence[int] | None = None, *, checkpoints: int = 0, pages: int = 0
    ) -> int:
        capacity = self.capacity(Sizes(1, 1))
        capacity = replace(capacity, parked_checkpoints=checkpoints, parked_pages=pages)
        layers = [*self._layers, *self._draft_layers] if layers is None else layers
        return sum(parked_bytes(self._spec, n, capacity, exact=self._exact) for n in layers)

    def split(self, sizes: Sizes) -> Split | None:
        if (given := self._settings.layer_split) == "auto":
            return splits.fastest_split(self._costs(sizes), self._budgets)
        overfull = splits.overfull_pool(self._needs(sizes, given), self._budgets)
        return None if overfull else given

    def fits(self, sizes: Sizes) -> bool:
        return self.split(sizes) is not None

    def leaves_room(self, sizes: Sizes) -> bool:
        """Whether they fit with a margin, which the allocator's fragments and graphs may want."""
        if (split := self.split(sizes)) is None:
            return False
        needs = [n + n // MARGIN_SHARE for n in self._needs(sizes, split)]
        return not splits.overfull_pool(needs, self._budgets)

    def clears_floor(self, sizes: Sizes) -> bool:
        """Whether they fit, and leave no expert cache near its floor."""
        return self.fits(sizes) and all(
            room >= min(own.total_bytes, own.floor_bytes + own.floor_bytes // FLOOR_MARGIN_SHARE)
            for own, room, _ in self._rooms(sizes)
            if own
        )

    def caches(self, sizes: Sizes) -> list[Cache | None]:
        asked = self._settings.expert_cache
        slots = asked if isinstance(asked, int) else None
        return [
            size_cache(own, room, (need - own.floor_bytes) // MARGIN_SHARE, slots) if own else None
            for own, room, need in self._rooms(sizes)
        ]

    def stage_bytes(self, sizes: Sizes) -> list[StageBytes]:
        split, capacity = self.split(sizes), self.capacity(sizes)
        assert split is not None
        stages, ranges = [], splits.layer_ranges(split, len(self._layers))
        parts = zip(ranges, self._cacheable(sizes, split), self.caches(sizes), strict=True)
        for stage, (layers, experts, cache) in enumerate(parts):
            state = self._state_bytes(layers, replace(capacity, checkpoints=0))
            weights = self._end_bytes[stage] + sum(self._weight_bytes[n] for n in layers)
            stages.append(
                StageBytes(
                    weights=weights - experts.total_bytes if experts and cache else weights,
                    state=state,
                    draft_state=self._draft_bytes(stage, capacity),
                    checkpoints=self._state_bytes(layers, capacity) - state,
                    workspace=self._workspace_bytes(stage, capacity),
                    runtime=RUNTIME_BYTES,
                    expert_cache=cache.arena_bytes + cache.courier_bytes if cache else 0,
                    vision=self._vision_bytes[stage],
                )
            )
        return stages

    def tenants(self, sizes: Sizes) -> list[Tenants]:
        """Return what each node's RAM has to serve."""
        split = self.split(sizes)
        assert split is not None
        layers = list(map(list, splits.layer_ranges(split, len(self._layers))))
        layers[-1] += self._draft_layers
        held, caches, budgets = self.stage_bytes(sizes), self.caches(sizes), self._budgets

        def of_node(node: int) -> Tenants:
            stages = [stage for stage, budget in enumerate(budgets) if budget.node == node]
            return Tenants(
                layers=[layer for stage in stages for layer in layers[stage]],
                caches=[cache for stage in stages if (cache := caches[stage])],
                stage_bytes=sum(sum(held[n]) for n in stages if budgets[n].memory_name == "cpu"),
                vision_bytes=self.vision_ram_bytes if node == 0 else 0,
            )

        return list(map(of_node, sorted({budget.node for budget in budgets})))

    def shortfall(self, sizes: Sizes) -> str:
        """Say, in numbers, why these do not fit."""
        given = self._settings.layer_split
        least = "with the smallest expert cache, " if self._experts else ""
        if given == "auto":
            stages, layers = range(len(self._budgets)), len(self._layers)
            need = sum(self._needs(sizes, tuple(n * layers // len(stages) for n in stages[1:])))
            subject = "it needs" if len(stages) == 1 else "cut between whole layers, it needs"
            return f"{least}{subject} {format_bytes(need)}, and {self._room(stages)}"
        needs = self._needs(sizes, given)
        pool = splits.overfull_pool(needs, self._budgets)
        assert pool
        need, names = sum(needs[stage] for stage in pool.stages), ", ".join(map(str, pool.stages))
        subject = f"stage {names} needs" if len(pool.stages) == 1 else f"stages {names} need"
        room = self._room(pool.stages)
        return f"{least}with this --layer-split, {subject} {format_bytes(need)}, and {room}"

    def _needs(self, sizes: Sizes, split: Split) -> list[int]:
        return splits.needed_bytes(self._costs(sizes), split, self._budgets)

    def _cacheable(self, sizes: Sizes, split: Split) -> list[Experts | None]:
        costs, ranges = self._costs(sizes), splits.layer_ranges(split, len(self._layers))
        return [splits.cacheable(costs, *pair) for pair in zip(self._budgets, ranges, strict=True)]

    def _rooms(self, sizes: Sizes) -> list[tuple[Experts | None, int, int]]:
        """Return the experts that each stage may cache, its bytes for them, and its least need."""
        split = self.split(sizes)
        assert split is not None
        experts, needs = self._cacheable(sizes, split), self._needs(sizes, split)
        rooms = splits.expert_rooms(needs, experts, self._budgets)
        return list(zip(experts, rooms, needs, strict=True))

    def _room(self, stages: Sequence[int]) -> str:
        rooms = []
        for pool in splits.pools_of(self._budgets):
            if budgets := [self._budgets[stage] for stage in pool.stages if stage in stages]:
                size = min(pool.size_bytes, sum(budget.own_bytes for budget in budgets))
                where = f" of node {budgets[0].node}" if any(b.node for b in self._budgets) else ""
                rooms.append(f"{budgets[0].memory_name}{where} has {format_bytes(size)}")
        return ", ".join(rooms)

    def _state_bytes(self, layers: Sequence[int], capacity: Capacity) -> int:
        return sum(state_bytes(self._spec, layer, capacity, exact=self._exact) for layer in layers)

    def _draft_bytes(self, stage: int, capacity: Capacity) -> int:
        is_last = stage == len(self._budgets) - 1
        return self._state_bytes(self._draft_layers, capacity) if is_last else 0

    def _workspace_bytes(self, stage: int, capacity: Capacity) -> int:
        is_last = stage == len(self._budgets) - 1
        return workspace_bytes(self._spec, capacity) + is_last * sampler_bytes(self._spec, capacity)

    def _costs(self, sizes: Sizes) -> Costs:
        capacity = self.capacity(sizes)
        return Costs(
            layer_bytes=tuple(
                weights + self._state_bytes([layer], capacity)
                for layer, weights in enumerate(self._weight_bytes)
            ),
            layer_read_bytes=self._read_bytes,
            stage_bytes=tuple(
                weights
                + self._draft_bytes(stage, capacity)
                + self._workspace_bytes(stage, capacity)
                + self._vision_bytes[stage]
                + RUNTIME_BYTES
                for stage, weights in enumerate(self._end_bytes)
            ),
            head_read_bytes=self._head_read_bytes,
            experts=self._experts,
        )
