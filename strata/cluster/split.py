"""Where to cut the layers. Integers in, integers out."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, groupby, pairwise

from msgspec import Struct

from strata.cluster.caches import Experts

Split = tuple[int, ...]  # the first layer of each stage but the first

MISS_BYTES_PER_SECOND = 50 * 10**9  # about what a link and some CPU threads serve together
_SHARE_STEPS = 1 << 16


class Budget(Struct, frozen=True):
    """What one stage may use."""

    memory_name: str  # equal for a node's stages that draw on the same memory
    shared_bytes: int  # for all of those together
    own_bytes: int  # for this stage alone
    read_bytes_per_second: int
    node: int = 0


class Costs(Struct, frozen=True, kw_only=True):
    """What the parts of a model take: bytes held, and bytes read to decode a token."""

    layer_bytes: tuple[int, ...]
    layer_read_bytes: tuple[int, ...]
    stage_bytes: tuple[int, ...]  # what each stage holds whichever layers it has
    head_read_bytes: int
    experts: Experts | None = None  # the part of all that which a GPU stage may leave in RAM


class Pool(Struct, frozen=True):
    """Neighbouring stages that draw on the same memory."""

    stages: tuple[int, ...]
    size_bytes: int


def layer_ranges(split: Split, layers: int) -> list[range]:
    return [range(first, end) for first, end in pairwise((0, *split, layers))]


def pools_of(budgets: Sequence[Budget]) -> list[Pool]:
    """Stages on one device that are not neighbours get fixed, equal parts of its memory."""
    names = [(budget.node, budget.memory_name) for budget in budgets]
    sharers, pools = Counter(names), []
    for name, group in groupby(range(len(budgets)), names.__getitem__):
        stages = tuple(group)
        pools.append(Pool(stages, budgets[stages[0]].shared_bytes * len(stages) // sharers[name]))
    return pools


def cacheable(costs: Costs, budget: Budget, layers: range) -> Experts | None:
    """Return the experts that a stage may cache. The last one's include the MTP block's."""
    if costs.experts is None or budget.memory_name == "cpu":
        return None
    is_last = layers.stop == len(costs.layer_bytes)
    return costs.experts.part(slice(layers.start, None if is_last else layers.stop))


def needed_bytes(costs: Costs, split: Split, budgets: Sequence[Budget]) -> list[int]:
    """Return the least that each stage needs, which is with its smallest cache."""
    needs, ranges = [], layer_ranges(split, len(costs.layer_bytes))
    for fixed, layers, budget in zip(costs.stage_bytes, ranges, budgets, strict=True):
        whole = fixed + sum(costs.layer_bytes[layers.start : layers.stop])
        experts = cacheable(costs, budget, layers)
        needs.append(whole - experts.total_bytes + experts.floor_bytes if experts else whole)
    return needs


def expert_rooms(
    needs: Sequence[int], experts: Sequence[Experts | None], budgets: Sequence[Budget]
) -> list[int]:
    """Return each stage's bytes for experts. Those on one card hold equal shares of theirs."""

    def extra_bytes(stage: int, share: int) -> int:
        if not (own := experts[stage]):
            return 0
        wanted = max(0, own.total_bytes * share // _SHARE_STEPS - own.floor_bytes)
        return min(wanted, budgets[stage].own_bytes - needs[stage])

    def grown_needs(pool: Pool) -> list[int]:
        def needs_at(share: int) -> list[int]:
            return [needs[stage] + extra_bytes(stage, share) for stage in pool.stages]

        shares = range(_SHARE_STEPS + 1)
        return needs_at(bisect_right(shares, pool.size_bytes, key=lambda s: sum(needs_at(s))) - 1)

    allowed = allowed_bytes([n for pool in pools_of(budgets) for n in grown_needs(pool)], budgets)
    stages = zip(experts, needs, allowed, strict=True)
    return [own.floor_bytes + most - need if own else 0 for own, need, most in stages]


def overfull_pool(needs: Sequence[int], budgets: Sequence[Budget]) -> Pool | None:
    """Return a stage, or stages that share memory, whose needs do not fit."""
    alone = [Pool((stage,), budget.own_bytes) for stage, budget in enumerate(budgets)]
    for pool in (*pools_of(budgets), *alone):
        if sum(needs[stage] for stage in pool.stages) > pool.size_bytes:
            return pool
    return None


def allowed_bytes(needs: Sequence[int], budgets: Sequence[Budget]) -> list[int]:
    """Give each stage what it needs, and an equal part of what its pool has left."""
    allowed = []
    for pool in pools_of(budgets):
        spare = (pool.size_bytes - sum(needs[stage] for stage in pool.stages)) // len(pool.stages)
        allowed += [min(needs[stage] + spare, budgets[stage].own_bytes) for stage in pool.stages]
    return allowed


def fastest_split(costs: Costs, budgets: Sequence[Budget]) -> Split | None:
    """Return the split that fits and whose slowest stage is quickest, then its next slowest."""
    layers, last = len(costs.layer_bytes), len(budgets) - 1
    held = [0, *accumulate(costs.layer_bytes)]
    read = [0, *accumulate(costs.layer_read_bytes)]
    pool_of = {stage: pool for pool in pools_of(budgets) for stage in pool.stages}

    @cache
    def need_and_time(stage: int, first: int, end: int) -> tuple[int, int]:
        budget, pool = budgets[stage], pool_of[stage]
        need = costs.stage_bytes[stage] + held[end] - held[first]
        read_bytes = read[end] - read[first] + (stage == last) * costs.head_read_bytes
        picoseconds = read_bytes * 10**12 // budget.read_bytes_per_second
        if experts := cacheable(costs, budget, range(first, end)):
            need -= experts.total_bytes
            room = min(budget.own_bytes, pool.size_bytes // len(pool.stages)) - need
            missed = experts.missed_bytes(max(room, experts.floor_bytes))
            picoseconds += missed * 10**12 // MISS_BYTES_PER_SECOND
            need += experts.floor_bytes
        return need, picoseconds

    @cache
    def best(stage: int, first: int, taken_bytes: int) -> tuple[list[int], Split] | None:
        """Return the times from this stage on, slowest first, and where these stages start."""
        if stage > last:
            return [], ()
        budget, pool = budgets[stage], pool_of[stage]
        options = []
        for end in range(layers if stage == last else first + 1, layers - (last - stage) + 1):
            need, picoseconds = need_and_time(stage, first, end)
            if need > min(budget.own_bytes, pool.size_bytes - taken_bytes):
                break
            if rest := best(stage + 1, end, taken_bytes + need if stage + 1 in pool.stages else 0):
                options.append((sorted([picoseconds, *rest[0]], reverse=True), (first, *rest[1])))
        return min(options, default=None)

    found = best(0, 0, 0)
    return found[1][1:] if found else None
