"""Finding the highest of a row's logits from one program, without reading or sorting the row.

The maxima of small groups of tokens say which groups can matter. Those are gathered into a short
list, and all later steps pass over the list. Every loop's length comes from the data.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from stages.kernels.reference import sample as reference

GROUP = tl.constexpr(32)  # tokens that share a maximum: one cache line
LIMIT = tl.constexpr(reference.LOGIT_LIMIT)
ABSENT = tl.constexpr(float("-inf"))  # below every logit
WARPS = 16  # of a program that calls these functions
_THREADS = tl.constexpr(32 * WARPS)
_TILE = tl.constexpr(4096)  # logits that a loop takes at a time


class Row(NamedTuple):
    """Pointers to a row's logits and to the maxima of their groups."""

    logits: tl.tensor
    maxima: tl.tensor


class Candidates(NamedTuple):
    """Pointers to room for a list of logits with their tokens, and for the groups it came from."""

    logits: tl.tensor
    tokens: tl.tensor
    groups: tl.tensor


@triton.jit
def bounded(logits: tl.tensor) -> tl.tensor:
    return tl.where(logits > -LIMIT, tl.minimum(logits, LIMIT), -LIMIT)


@triton.jit
def _flip(words: tl.tensor) -> tl.tensor:
    return tl.where(words < 0, -(2**31) - words, words)


@triton.jit
def _to_ordinal(values: tl.tensor) -> tl.tensor:
    """Number the floats in order. Both zeros become 0."""
    return _flip(values.to(tl.int32, bitcast=True))


@triton.jit
def _from_ordinal(ordinals: tl.tensor) -> tl.tensor:
    return _flip(ordinals).to(tl.float32, bitcast=True)


@triton.jit
def just_above(value: tl.tensor) -> tl.tensor:
    return _from_ordinal(_to_ordinal(value) + 1)


@triton.jit
def entry(values: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Pack pairs into int64, so that the greatest has the highest value, then the lowest token."""
    return (_to_ordinal(values).to(tl.int64) << 32) | (~tokens & 0x7FFFFFFF).to(tl.int64)


@triton.jit
def no_entry() -> tl.tensor:
    return tl.full([], -(2**63), tl.int64)


@triton.jit
def entry_token(packed: tl.tensor) -> tl.tensor:
    return ~packed.to(tl.int32) & 0x7FFFFFFF


@triton.jit
def entry_value(packed: tl.tensor) -> tl.tensor:
    return _from_ordinal((packed >> 32).to(tl.int32))


@triton.jit
def _floor(
    values: tl.tensor,
    count: tl.tensor,
    top: tl.tensor,
    k: tl.tensor,
    slack: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Return a floor that `k` to `k + slack` of the values reach, or more where they tie at it."""
    lanes = tl.arange(0, TILE)
    head = tl.load(values + lanes, lanes < count, ABSENT)
    low, high = _to_ordinal(tl.full([], -LIMIT, tl.float32)), _to_ordinal(top)
    reaching_low = count
    step = 0
    while (reaching_low > k + slack) & (low < high):
        # Halving the distance suits real logits; halving the ordinals is sure to end.
        ceiling = _from_ordinal(high)
        pivot = _to_ordinal(tl.maximum((_from_ordinal(low) + ceiling) * 0.5, ceiling - 8))
        if (step >= 12) | (pivot <= low):
            pivot = (low >> 1) + (high >> 1) + ((low | high) & 1)
        hits = (head >= _from_ordinal(pivot)).to(tl.int32)
        for first in range(TILE, count, TILE):
            tile = tl.load(values + first + lanes, first + lanes < count, ABSENT)
            hits += (tile >= _from_ordinal(pivot)).to(tl.int32)
        reaching = tl.sum(hits)
        if reaching >= k:
            low, reaching_low = pivot, reaching
        else:
            high = pivot - 1
        step += 1
    return _from_ordinal(low)


@triton.jit
def kth_floor(listed: Candidates, count: tl.tensor, top: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Return a floor that only the `k` highest listed logits reach, and those tied with them."""
    return _floor(listed.logits, count, top, k, 0, _TILE)


@triton.jit
def _by_thread(COUNT: tl.constexpr) -> tl.tensor:
    """Return 0 to COUNT with a row for each thread. The hint keeps wide loads from moving it."""
    ITEMS: tl.constexpr = (COUNT + _THREADS - 1) // _THREADS
    lanes = tl.arange(0, _THREADS)[:, None] + tl.arange(0, ITEMS) * _THREADS
    return tl.max_contiguous(lanes, [1, 1])


@triton.jit
def _places(kept: tl.tensor) -> tl.tuple:
    """Number the kept items thread by thread. Return each one's place, and how many there are.

    That takes one scan across threads, where keeping their order takes one for each column.
    """
    ones = kept.to(tl.int32)
    by_thread = tl.sum(ones, 1)
    earlier = tl.cumsum(by_thread) - by_thread
    return earlier[:, None] + tl.cumsum(ones, 1) - 1, tl.sum(by_thread)


@triton.jit
def gather(
    row: Row, floor: tl.tensor, listed: Candidates, VOCAB: tl.constexpr, GROUPS: tl.constexpr
) -> tl.tensor:
    """List the logits that reach `floor`, in an order that never varies. Return how many."""
    groups = _by_thread(GROUPS)
    wanted = tl.load(row.maxima + groups, groups * GROUP < VOCAB, ABSENT) >= floor
    group_places, group_count = _places(wanted)
    tl.store(listed.groups + group_places, groups, wanted)
    tl.debug_barrier()
    count = 0
    for first in range(0, group_count * GROUP, _TILE):
        lanes = first + _by_thread(_TILE)
        group = tl.load(listed.groups + lanes // GROUP, lanes // GROUP < group_count, VOCAB)
        tokens = group * GROUP + lanes % GROUP
        logits = bounded(tl.load(row.logits + tokens, tokens < VOCAB, 0))
        kept = (tokens < VOCAB) & (logits >= floor)
        places, added = _places(kept)
        tl.store(listed.logits + (count + places), logits, kept)
        tl.store(listed.tokens + (count + places), tokens, kept)
        count += added
    tl.debug_barrier()
    return count


@triton.jit
def gather_highest(
    row: Row,
    top: tl.tensor,
    k: tl.tensor,
    listed: Candidates,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tl.tensor:
    """List the `k` highest logits, among some others. Return how many are listed."""
    # What k maxima reach, k logits reach too. That says little once k nears the number of groups.
    groups: tl.constexpr = (VOCAB + GROUP - 1) // GROUP
    if 2 * k <= groups:
        values, count = row.maxima, groups
    else:
        values, count = row.logits, VOCAB
    return gather(row, _floor(values, count, top, k, k // 2, GROUPS), listed, VOCAB, GROUPS)


@triton.jit
def mass(
    listed: Candidates, count: tl.tensor, floor: tl.tensor, top: tl.tensor, temperature: tl.tensor
) -> tl.tensor:
    """Return the probability of the listed logits that reach `floor`, where `top`'s is 1."""
    masses = tl.zeros([_TILE], tl.float32)
    for first in range(0, count, _TILE):
        lanes = first + tl.arange(0, _TILE)
        values = tl.load(listed.logits + lanes, lanes < count, ABSENT)
        masses += tl.where(values >= floor, tl.exp((values - top) / temperature), 0)
    return tl.sum(masses)
