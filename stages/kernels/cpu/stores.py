"""Reads and writes the paged stores of keys and values, in float32, float16 or 8 bits."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stages.kernels.cpu.decoders import INT8
from stages.kernels.cpu.instructions import to_half
from stages.kernels.cpu.jit import Floats, Indices, Ints, address, call, helper, inline
from stages.kernels.cpu.routines import blend, product, routine
from stages.kernels.cpu.vectors import Value, loop, when
from stages.messages import PAGE_TOKENS

_FORMAT_NAMES = {torch.float32: "F32", torch.float16: "F16", torch.int8: INT8.name}


class Paged(NamedTuple):
    """A store [cells, heads, dim]. Python hands it to kernels as an array, which is quicker."""

    start: int
    scales: int  # the address of float32 [cells, heads], or 0
    heads: int
    dim: int
    item_bytes: int
    product: int
    blend: int


def describe_store(store: Tensor, scales: Tensor | None = None) -> Ints:
    assert store.is_contiguous()
    name, dim = _FORMAT_NAMES[store.dtype], store.shape[-1]
    places = store.data_ptr(), 0 if scales is None else scales.data_ptr()
    sizes = store.stride(0) // dim, dim, store.itemsize
    return np.array(Paged(*places, *sizes, routine(product, name), routine(blend, name)))


@helper
def paged(row: Ints) -> Paged:
    return Paged(row[0], row[1], row[2], row[3], row[4], row[5], row[6])


@helper
def cell_of(pages: Indices, position: int) -> int:
    return pages[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS


@inline
def _store(source: Value, count: Value, target: Value, item_bytes: Value, scale: Value) -> None:
    floats, place = source.as_address(), target.as_address()
    with when(item_bytes < 2):
        peak = count.like(0).astype(np.float32).variable()
        with loop(0, count) as i:
            peak.set((floats + i * 4).load(np.float32).math("fabs").at_least(peak.get()))
        step = peak.get() / 127
        scale.as_address().store(step)
        with loop(0, count) as i:
            x = (floats + i * 4).load(np.float32) / step.at_least(1e-30)
            (place + i).store((x + 0.5).math("floor").astype(np.int8))
    with when(item_bytes > 1), loop(0, count) as i:
        x = (floats + i * 4).load(np.float32)
        with when(item_bytes < 4):
            (place + i * 2).store(to_half(x))
        with when(item_bytes > 2):
            (place + i * 4).store(x)


@inline
def _scale(floats: Value, count: Value, scales: Value, scale_stride: Value) -> None:
    with loop(0, count) as i:
        place, scale = floats.as_address() + i * 4, scales.as_address() + i * scale_stride
        place.store(place.load(np.float32) * scale.load(np.float32))


@helper
def write_head(store: Paged, cell: int, head: int, x: Floats) -> None:
    index = cell * store.heads + head
    target = store.start + index * store.dim * store.item_bytes
    _store((address(x), store.dim, target, store.item_bytes, store.scales + 4 * index))


@helper
def _apply_scales(store: Paged, index: int, count: int, factors: Floats, column: int) -> None:
    for row in range(len(factors) if store.scales else 0):
        place = address(factors[row]) + 4 * column
        _scale((place, count, store.scales + 4 * index, 4 * store.heads))


@helper
def score_cells(
    store: Paged, cell: int, count: int, head: int, queries: Ints, scores: Floats, column: int
) -> None:
    """Set scores[q, column + i] to the product of query q (an address) and a head of cell + i."""
    index, head_bytes = cell * store.heads + head, store.dim * store.item_bytes
    cells = (store.start + index * head_bytes, store.heads * head_bytes, count, store.dim)
    place = address(scores) + 4 * column
    call(store.product, (*cells, address(queries), len(queries), place, scores.strides[0]))
    _apply_scales(store, index, count, scores, column)


@helper
def blend_cells(
    store: Paged, cell: int, count: int, head: int, shares: Floats, column: int, out: Floats
) -> None:
    """Add to out[q] a head of each cell + i, times shares[q, column + i], which is used up."""
    index, head_bytes = cell * store.heads + head, store.dim * store.item_bytes
    cells = (store.start + index * head_bytes, store.heads * head_bytes, count, store.dim)
    _apply_scales(store, index, count, shares, column)
    place = address(shares) + 4 * column
    call(store.blend, (*cells, place, shares.strides[0], len(shares), address(out)))
