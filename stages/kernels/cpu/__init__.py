"""Numba kernels on the packed weights, in the file's own layout.

`decoders` and `routines` write the inner loops for each format with `vectors`; the kernels call
those by address. This file only turns tensors into the arrays that kernels take.
"""

from __future__ import annotations

import ctypes
import platform
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, from_numpy

from stages.batch import Batch
from stages.kernels.cpu import attention, delta, indexer, ngrams, products, rows
from stages.kernels.cpu.jit import Floats, Indices, Ints
from stages.kernels.cpu.routines import blend, routine, widen
from stages.kernels.cpu.stores import describe_store
from stages.kernels.operands import (
    AttentionWeights,
    DeltaWeights,
    Matrix,
    MixWeights,
    MlpWeights,
    MoeWeights,
    NgramWeights,
    Operand,
    Residual,
)
from stages.kernels.reference import Kernels
from stages.kernels.reference.caching import by_place
from stages.messages import PAGE_TOKENS
from stages.state.layers import LayerState
from stages.weights.formats import Format, Packed

_ABSENT = np.empty((0, 0), np.float32)
_NO_TEAM = 0


class _Derived[T]:
    """Remembers what a function makes of some objects, for as long as they all live."""

    def __init__(self, derive: Callable[..., T]) -> None:
        self._derive = derive
        self._by_ids: dict[tuple[int, ...], T] = {}

    def __call__(self, *sources: Any) -> T:
        ids = tuple(map(id, sources))
        if ids not in self._by_ids:
            self._by_ids[ids] = self._derive(*sources)
            for source in sources:
                if source is not None:
                    weakref.finalize(source, self._by_ids.pop, ids, None)
        return self._by_ids[ids]


def _keep_freed_memory() -> None:
    """Stop glibc from returning each layer's buffers: faulting them in took a tenth of a prompt."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, mib in ((trim_threshold, 256), (top_pad, 64), (mmap_threshold, 32)):
            ctypes.CDLL(None).mallopt(option, mib << 20)


def _array(tensor: Tensor | None) -> Floats:
    return _ABSENT if tensor is None else np.ascontiguousarray(tensor.numpy())


@lru_cache(maxsize=64)
def _in_order(count: int) -> tuple[Ints, Ints]:
    """Return the picks and bounds that take all rows through a plain matrix."""
    return np.arange(count), np.array([0, count])


class _StepRows(NamedTuple):
    """A batch by rows, as every attention layer reads it."""

    slots: Indices
    pages: Indices
    page_cells: Ints
    tokens: Ints
    cells: Indices
    rotary: Floats


@_Derived
def _step_rows(batch: Batch) -> _StepRows:
    slots = batch.span_table.numpy()[batch.segment_of.numpy(), 0]
    tokens = batch.positions.numpy().astype(np.int64) + 1
    pages = batch.page_table.numpy()[slots, : -(-tokens.max() // PAGE_TOKENS)]
    page_cells = pages.astype(np.int64) * PAGE_TOKENS
    return _StepRows(slots, pages, page_cells, tokens, batch.cells.numpy(), _array(batch.rotary))


def _describe_all(*matrices: Matrix, exact: bool) -> tuple[Ints, int]:
    """Return the matrices' table, and their outputs in all."""
    table = np.array([products.describe(matrix, exact=exact) for matrix in matrices])
    return table, sum(matrix.shape[-2] for matrix in matrices)


def _stacked(query_norm: Tensor | None, key_norm: Tensor | None) -> Floats:
    if query_norm is None or key_norm is None:
        return np.empty((2, 0), np.float32)
    return torch.stack([query_norm, key_norm]).numpy()


@_Derived
def _head_norms(w: AttentionWeights) -> tuple[Floats, Floats]:
    return _stacked(w.q_norm, w.k_norm), _stacked(w.index_q_norm, w.index_k_norm)


@_Derived
def _delta_weights(w: DeltaWeights) -> tuple[Any, ...]:
    arrays = map(_array, (w.conv.T, w.decay_rate, w.step_bias, w.norm))
    options = w.spec.key_heads, w.spec.tiled_heads, w.spec.gate == "silu"
    return *arrays, float(w.eps), *options, routine(blend, "F32")


@_Derived
def _ngram_weights(w: NgramWeights) -> tuple[Any, ...]:
    norms = torch.stack([w.key_norm, w.query_norm, w.conv_norm])
    return norms.numpy(), float(w.eps), _array(w.conv.T), w.spec.size


_store, _by_place = _Derived(describe_store), _Derived(by_place)


class CpuKernels(Kernels):
    """Unless `exact`, quantized matrices multiply up to `products.FEW_ROWS` rows in 8 bits."""

    name = "numba"

    def __init__(self, device: torch.device, *, exact: bool, threads: int) -> None:
        super().__init__(device, exact=exact)
        _keep_freed_memory()
        self._threads = threads
        self._describe = _Derived(partial(_describe_all, exact=exact))
        self._of_each_format: dict[str, Matrix] = {}

    def compile(self, windows: Callable[[], None], progress: Callable[[int, int], None]) -> None:
        """Build each format's routines, and then the kernels that all formats share."""
        total = len(self._of_each_format) + 1
        for done, matrix in enumerate(self._of_each_format.values(), 1):
            self._describe(matrix)
            progress(done, total)
        windows()
        progress(total, total)

    def place(self, packed: Packed) -> Matrix:
        matrix = self._of_each_format[packed.format.name] = super().place(packed)
        return matrix

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        return self.unpack(table.data.index_select(0, tokens), table.format)

    def unpack(self, rows: Tensor, layout: Format) -> Operand:
        width = rows.shape[1] // layout.block_bytes * layout.block_weights
        out = np.empty((len(rows), width), np.float32)
        products.unpack(routine(widen, layout.name), _array(rows), out)
        return from_numpy(out)

    def project(self, x: Operand, matrices: Sequence[Matrix]) -> Tensor:
        return from_numpy(self._multiply(_array(x), *matrices))

    def add(self, residual: Residual) -> Tensor:
        if residual.update is None:
            return residual.streams
        return from_numpy(self._add_norm(residual, None, 0.0)[0])

    def add_norm(self, residual: Residual, weight: Tensor, eps: float) -> tuple[Tensor, Operand]:
        added, normed = self._add_norm(residual, weight, eps)
        return from_numpy(added), from_numpy(normed)

    def mix(self, normed: Operand, w: MixWeights, streams: int) -> tuple[Operand, Tensor | None]:
        x, rank = _array(normed), w.down.shape[0]
        projected = self._multiply(x, *filter(None, (w.down, w.inject)))
        low = np.empty((len(x), rank), np.float32)
        rows.activate_mix(projected, streams, low)
        out = np.zeros((len(x), x.shape[1] // streams), np.float32)
        rows.blend_streams(self._multiply(low, w.up), x, out, self._threads)
        return from_numpy(out), from_numpy(projected[:, rank:]) if w.inject else None

    def mlp(self, x: Operand, w: MlpWeights) -> Tensor:
        return from_numpy(self._mlp(_array(x), w))

    def moe(self, x: Operand, w: MoeWeights) -> Tensor:
        values, experts = _array(x), w.experts
        logits = self._multiply(values, *filter(None, (w.router, w.shared_gate)))
        shape = (len(values), w.spec.experts_used)
        chosen, shares = np.empty(shape, np.int64), np.empty(shape, np.float32)
        products.route(logits, w.spec.experts, chosen, shares, self._threads)
        if w.locate:
            places = w.locate(len(chosen), from_numpy(chosen.ravel()), None)
            chosen, experts = places.numpy()[chosen].astype(np.int64), _by_place(experts)
        out = self._experts(values, chosen, shares, experts)
        if w.shared:
            rows.add_gated(self._mlp(values, w.shared), logits, out)
        return from_numpy(out)

    def experts(self, x: Operand, chosen: Tensor, shares: Tensor, w: MlpWeights) -> Tensor:
        indices = chosen.long().contiguous().numpy()
        return from_numpy(self._experts(_array(x), indices, _array(shares), w))

    def gated_delta(
        self, projected: Tensor, w: DeltaWeights, state: LayerState, batch: Batch
    ) -> Operand:
        x, spans = _array(projected), batch.span_table.numpy()
        out = np.empty((len(x), w.spec.value_heads * w.spec.value_dim), np.float32)
        stores = state["memory"].numpy(), state["input_ring"].numpy()
        delta.gated_delta(x, *_delta_weights(w), spans, *stores, out, self._threads)
        return from_numpy(out)

    def attend(
        self, projected: Tensor, w: AttentionWeights, state: LayerState, batch: Batch
    ) -> Operand:
        if batch.shape.chunked:
            return super().attend(projected, w, state, batch)
        x, spec, step = _array(projected), w.spec, _step_rows(batch)
        reads = step.page_cells, PAGE_TOKENS, step.tokens
        if spec.indexer:
            reads = self._choose_blocks(x, w, state, batch)
        out = np.empty((len(x), spec.heads, spec.head_dim), np.float32)
        weights = _head_norms(w)[0], float(w.eps), float(spec.scale), spec.gated
        keys = _store(state["keys"], state.get("keys_scales"))
        values = _store(state["values"], state.get("values_scales"))
        places = step.rotary, step.cells, *reads
        attention.attend(x, *weights, *places, keys, values, out, self._threads)
        return from_numpy(out.reshape(len(x), -1))

    def add_ngrams(
        self, streams: Tensor, projected: Tensor, w: NgramWeights, state: LayerState, batch: Batch
    ) -> Tensor:
        out = np.empty(streams.shape, np.float32)
        places = batch.span_table.numpy(), batch.segment_of.numpy(), state["ngram_ring"].numpy()
        inputs = _array(streams), _array(projected)
        ngrams.add_ngrams(*inputs, *_ngram_weights(w), *places, out, self._threads)
        return from_numpy(out)

    def _add_norm(
        self, residual: Residual, weight: Tensor | None, eps: float
    ) -> tuple[Floats, Floats]:
        streams = _array(residual.streams)
        added, normed = np.empty_like(streams), np.empty_like(streams)
        update = _array(residual.update), _array(residual.inject), float(residual.scale)
        rows.add_norm(streams, *update, _array(weight), float(eps), added, normed, self._threads)
        return added, normed

    def _choose_blocks(
        self, x: Floats, w: AttentionWeights, state: LayerState, batch: Batch
    ) -> tuple[Ints, int, Ints]:
        spec, step = w.spec.indexer, _step_rows(batch)
        assert spec
        runs = np.empty((len(x), spec.budget_tokens // spec.block_tokens + 1), np.int64)
        tokens = np.empty(len(x), np.int64)
        weights = spec.heads, spec.block_tokens, _head_norms(w)[1], float(w.eps)
        places = step.rotary, _array(batch.block_rotary), step.slots, step.tokens, step.pages
        stores = state["index_ring"].numpy(), _store(state["block_keys"])
        indexer.choose_blocks(x, *weights, *places, *stores, runs, tokens, self._threads)
        return runs, spec.block_tokens, tokens

    def _multiply(self, x: Floats, *matrices: Matrix) -> Floats:
        table, outputs = self._describe(*matrices)
        out = np.empty((len(x), outputs), np.float32)
        products.multiply(x, *_in_order(len(x)), table, out, self._threads, _NO_TEAM)
        return out

    def _mlp(self, x: Floats, w: MlpWeights) -> Floats:
        return self._multiply(self._multiply(x, w.gate, w.up), w.down)

    def _experts(self, x: Floats, chosen: Ints, shares: Floats, w: MlpWeights) -> Floats:
        out, (table, _) = np.zeros(x.shape, np.float32), self._describe(w.gate, w.up, w.down)
        products.add_experts(
            x, chosen, shares, w.gate.shape[0], table, out, self._threads, _NO_TEAM
        )
        return out
