"""The shapes of a layer's state, apart from torch so that memory is planned from headers alone."""

from __future__ import annotations

import math
from typing import NamedTuple

from msgspec.structs import replace

from stages.messages import PAGE_TOKENS, STEP_ROWS, Capacity
from stages.weights.spec import ModelSpec

_ITEM_BYTES = {"float32": 4, "float16": 2, "int8": 1}


class Store(NamedTuple):
    """A tensor that a layer keeps between windows: `shape` for each page, or for each slot."""

    shape: tuple[int, ...]
    paged: bool = False
    dtype: str = "float32"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _ITEM_BYTES[self.dtype]


def with_scratch(capacity: Capacity) -> Capacity:
    """Add the last slot and page, which take the rows that only pad a window to a graph's size."""
    if capacity.slots == 1:
        return capacity
    return replace(capacity, slots=capacity.slots + 1, pages=capacity.pages + 1)


def padded_rows(rows: int) -> int:
    """Return the size of the graph that runs so many rows."""
    multiple = 1 if rows <= STEP_ROWS else 8 if rows <= 64 else 16
    return -(-rows // multiple) * multiple


def next_power(count: int) -> int:
    return 1 << (count - 1).bit_length()


def most_rows(capacity: Capacity) -> int:
    return max(capacity.window_rows, padded_rows(capacity.step_rows))


def most_outputs(capacity: Capacity) -> int:
    return max(padded_rows(capacity.step_rows), capacity.slots)


def layer_stores(spec: ModelSpec, layer: int, capacity: Capacity, exact: bool) -> dict[str, Store]:
    """Return a layer's stores by name. Layer number `spec.layers` is the MTP block.

    Paged stores are indexed by cell, `page * PAGE_TOKENS + position % PAGE_TOKENS`, and a `*_ring`
    by slot and `position % length`. Both are overwritten by position, so a rollback does not touch
    them. `memory` has absorbed settled rows only; later ones are replayed from `input_ring`.
    """

    def ring(reach: int, width: int) -> Store:
        # A step may write its rows while it still reads the oldest ones.
        return Store((reach + capacity.unsettled_rows + STEP_ROWS, width))

    stores = {}
    if spec.mixer(layer) == "delta":
        assert spec.delta
        delta = spec.delta
        stores["memory"] = Store((delta.value_heads, delta.key_dim, delta.value_dim))
        stores["input_ring"] = ring(delta.conv_taps - 1, delta.channels + 2 * delta.value_heads)
    else:
        attention, half = spec.attention, "float32" if exact else "float16"
        heads, kv = (PAGE_TOKENS, attention.kv_heads), "int8" if capacity.kv_int8 else half
        stores["keys"] = stores["values"] = Store((*heads, attention.head_dim), True, kv)
        if capacity.kv_int8:
            stores["keys_scales"] = stores["values_scales"] = Store(heads, True)
        if indexer := attention.indexer:
            blocks = PAGE_TOKENS // indexer.block_tokens
            stores["block_keys"] = Store((blocks, indexer.head_dim), True, half)
            stores["index_ring"] = ring(indexer.block_tokens - 1, indexer.head_dim)
    if spec.ngram and spec.ngram.layer == layer:
        reach = (spec.ngram.conv_taps - 1) * spec.ngram.size
        stores["ngram_ring"] = ring(reach, spec.residual_width)
    return stores


def _bytes(stores: dict[str, Store], pages: int, slots: int) -> int:
    return sum(store.nbytes * (pages if store.paged else slots) for store in stores.values())


def state_bytes(spec: ModelSpec, layer: int, capacity: Capacity, *, exact: bool) -> int:
    """Return the bytes of a layer's pages, slots and checkpoints on the device."""
    held = with_scratch(capacity)
    stores = layer_stores(spec, layer, capacity, exact)
    return _bytes(stores, held.pages, held.slots + capacity.checkpoints)


def parked_bytes(spec: ModelSpec, layer: int, capacity: Capacity, *, exact: bool) -> int:
    """Return the most that a layer parks in RAM."""
    stores = layer_stores(spec, layer, capacity, exact)
    return _bytes(stores, capacity.parked_pages, capacity.parked_checkpoints)


def sampler_bytes(spec: ModelSpec, capacity: Capacity) -> int:
    """Return a bound on what the last stage needs for logits, penalties and biases."""
    per_slot = 12 * spec.vocab + 4 * capacity.context_tokens
    outputs = most_outputs(capacity)
    logits = 4 * spec.vocab * (2 * outputs + 3 * min(outputs, 32))
    # Graphs have a pool of their own, so logits may be held twice.
    return with_scratch(capacity).slots * per_slot + 2 * logits


def workspace_bytes(spec: ModelSpec, capacity: Capacity) -> int:
    """Return a bound on the memory that the largest prompt window and the graphs need."""
    attention = spec.attention
    widths = [3 * attention.heads * attention.head_dim, 3 * spec.ffn_width]
    if spec.delta:
        widths.append(4 * spec.delta.channels)
    if spec.moe:
        widths.append(spec.moe.experts_used * (spec.width + spec.moe.expert_width))
    per_row = 4 * (max(widths) + (8 if spec.ngram else 6) * spec.residual_width)
    per_step_row = 2 * per_row + 512 * attention.heads * attention.head_dim
    widened_matrices_and_scores = 384 << 20
    rows = capacity.window_rows * per_row + padded_rows(capacity.step_rows) * per_step_row
    return rows + widened_matrices_and_scores
