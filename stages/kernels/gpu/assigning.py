"""The expert cache's policy, inside the graph. It follows `reference.caching.assign`."""

from __future__ import annotations

import triton
import triton.language as tl

from stages.experts.arena import GRANULE_BYTES
from stages.kernels import operands
from stages.kernels.gpu.intrinsics import await_inputs
from stages.kernels.gpu.launch import Launcher
from stages.kernels.operands import CachedLayer, Demand, Transit
from stages.kernels.reference.caching import WHOLE

_NEVER, _WHOLE = tl.constexpr(0x7FFFFFFF), tl.constexpr(WHOLE)
_WINDOWS, _CREDIT = tl.constexpr(operands.WINDOWS), tl.constexpr(operands.CREDIT)


@triton.jit
def _value_at(values: tl.tensor, here: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(here, values, -1), 0)


@triton.jit
def _first(candidates: tl.tensor) -> tl.tensor:
    index = tl.arange(0, candidates.shape[0])
    return index == tl.min(tl.where(candidates, index, _NEVER), 0)


@triton.jit
def _count(flags: tl.tensor) -> tl.tensor:
    return tl.sum(flags.to(tl.int32), 0)


@triton.jit(do_not_specialize=["pairs", "limit", "spare", "size", "share", "every"])
def _assign(
    chosen: tl.tensor,
    counted: tl.tensor,
    tables: tl.tuple,
    pairs: tl.int32,
    decay: tl.float32,
    gain: tl.float32,
    limit: tl.int32,
    spare: tl.int32,
    size: tl.int32,
    share: tl.int32,
    every: tl.int32,
    EXPERTS: tl.constexpr,
    MOVES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    home_table, filled_table, score_table, place_table, errands, counters = tables
    await_inputs(PDL)
    expert = tl.arange(0, triton.next_power_of_2(EXPERTS))
    real = expert < EXPERTS
    homes, filled = tl.load(home_table + expert, real, -1), tl.load(filled_table + expert, real, 0)
    scores, wanted = tl.load(score_table + expert, real, 0.0), real
    windows, credit = tl.load(counters + _WINDOWS), tl.load(counters + _CREDIT).to(tl.int32)
    if chosen is not None or counted is not None:
        if chosen is None:
            counts = tl.load(counted + expert, real, 0)
        else:
            counts = tl.zeros_like(expert)
            for pair in tl.range(pairs, loop_unroll_factor=4):
                counts += expert == tl.load(chosen + pair)
        scores, wanted = scores * decay + counts * gain, counts > 0
        tl.store(score_table + expert, scores, real)
    if MOVES:
        bits = scores.to(tl.int32, bitcast=True)  # which sort as scores do
        housed = (homes >= 0) & (homes + size <= limit)
        held = (filled > 0) & housed
        missing = wanted & ~held
        misses, waiting = _count(missing), missing
        owed = credit + share * misses
        adapts = (every > 0) & (windows.to(tl.int32) % tl.maximum(every, 1) == 0)
        worth = tl.where(housed & ~wanted & adapts, tl.where(held, bits, -1), _NEVER)
        places = tl.where(held, homes, -1)
        for _ in range(owed // _WHOLE):
            best, least = _value_at(bits, waiting), tl.min(worth, 0)
            own = _first(waiting & (bits == best))
            place = _value_at(homes, own & housed)
            if (place < 0) & (least < best):
                victim = _first(worth == least)
                place = _value_at(homes, victim)
                homes = tl.where(own, place, tl.where(victim, _value_at(homes, own), homes))
                housed, worth = (housed | own) & ~victim, tl.where(victim, _NEVER, worth)
            if place < 0:
                place = spare
                spare += size
            places, waiting = tl.where(own, place, places), waiting & ~own
        fetched, quota = missing & ~waiting, owed // _WHOLE
        tl.store(home_table + expert, homes, real)
        tl.store(filled_table + expert, ((held | fetched) & housed).to(tl.int32), real)
        tl.store(place_table + expert, places, real)
        tl.store(errands, quota)
        tl.store(errands + tl.cumsum(fetched.to(tl.int32), 0), expert, fetched)
        tally = _count(wanted) - misses, quota, misses - quota, 1, owed % _WHOLE - credit
        for i in tl.static_range(len(tally)):
            tl.atomic_add(counters + i, tl.cast(tally[i], tl.int64), sem="relaxed")


def assign(
    launch: Launcher, layer: CachedLayer, demand: Demand | None, transit: Transit | None
) -> None:
    chosen, counts, decay, gain = demand or (None, None, 1.0, 0.0)
    limit, start, share, every = transit or Transit(0, 0)
    tables = layer.homes, layer.filled, layer.scores, layer.places, layer.errands, layer.counters
    pairs, size = 0 if chosen is None else len(chosen), layer.offsets[-1] // GRANULE_BYTES
    args = (
        chosen,
        counts,
        tables,
        pairs,
        decay,
        gain,
        limit,
        start,
        size,
        round(share * WHOLE),
        every,
    )
    launch(_assign, (1,), *args, len(layer.homes), transit is not None, num_warps=1, num_stages=1)
