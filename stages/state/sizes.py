"""The shapes of a layer's state, apart from torch so that memory is planned from headers alone."""

from __future__ import annotations

import math
from typing import NamedTuple

from stages.messages import PAGE_TOKENS, STEP_ROWS, Capacity
from stages.weights.spec import ModelSpec


class Store(NamedTuple):
    shape: tuple[int, ...]
    half: bool = False  # float16 unless the stage is exact


def layer_stores(spec: ModelSpec, layer: int, capacity: Capacity) -> dict[str, Store]:
    """Return the tensors that a layer keeps between windows, by name.

    Paged stores are indexed by cell, `page * PAGE_TOKENS + position % PAGE_TOKENS`, and a `*_ring`
    by slot and `position % length`. Both are overwritten by position, so a rollback does not touch
    them. `memory` has absorbed settled rows only; later ones are replayed from `input_ring`.
    """

    def ring(reach: int, width: int) -> Store:
        # A step may write its rows while it still reads the oldest ones.
        return Store((capacity.slots, reach + capacity.unsettled_rows + STEP_ROWS, width))

    stores = {}
    if spec.mixers[layer] == "delta":
        assert spec.delta
        delta = spec.delta
        stores["memory"] = Store(
            (capacity.slots, delta.value_heads, delta.key_dim, delta.value_dim)
        )
        stores["input_ring"] = ring(delta.conv_taps - 1, delta.channels + 2 * delta.value_heads)
    else:
        attention, cells = spec.attention, capacity.pages * PAGE_TOKENS
        per_token = Store((cells, attention.kv_heads, attention.head_dim), half=True)
        stores["keys"] = stores["values"] = per_token
        if indexer := attention.indexer:
            blocks = cells // indexer.block_tokens
            stores["block_keys"] = Store((blocks, indexer.head_dim), half=True)
            stores["index_ring"] = ring(indexer.block_tokens - 1, indexer.head_dim)
    if spec.ngram and spec.ngram.layer == layer:
        reach = (spec.ngram.conv_taps - 1) * spec.ngram.size
        stores["ngram_ring"] = ring(reach, spec.residual_width)
    return stores


def state_bytes(spec: ModelSpec, layer: int, capacity: Capacity, *, exact: bool) -> int:
    return sum(
        math.prod(store.shape) * (2 if store.half and not exact else 4)
        for store in layer_stores(spec, layer, capacity).values()
    )


def workspace_bytes(spec: ModelSpec, capacity: Capacity) -> int:
    """Return a bound on the memory that the largest window needs while it runs."""
    attention = spec.attention
    widths = [3 * attention.heads * attention.head_dim, 3 * spec.ffn_width]
    if spec.delta:
        widths.append(4 * spec.delta.channels)
    if spec.moe:
        widths.append(spec.moe.experts_used * (spec.width + spec.moe.expert_width))
    per_row = 4 * (max(widths) + (8 if spec.ngram else 6) * spec.residual_width)
    widened_matrices = 4 * max(widths) * spec.width
    logits_and_scores = 256 << 20
    return capacity.window_rows * per_row + widened_matrices + logits_and_scores
