"""Every operation in plain PyTorch: the definition, and the path for any device."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from stages.batch import Batch
from stages.kernels.operands import (
    AttentionWeights,
    CachedLayer,
    DeltaWeights,
    Demand,
    Mailbox,
    Matrix,
    MixWeights,
    MlpWeights,
    MoeWeights,
    NgramWeights,
    Operand,
    Residual,
    Transit,
    Work,
)
from stages.kernels.reference import blocks, caching, sample, sequence
from stages.kernels.reference.sample import SamplerState
from stages.messages import STEP_ROWS
from stages.state.layers import LayerState
from stages.weights.formats import Format, Packed

_DECODED_WEIGHTS = 1 << 23  # a matrix is widened this many weights at a time


class Kernels:
    """The interface between models and speed. A faster backend overrides what it does better."""

    name = "portable"
    graphs = False  # whether a step's operations can be captured in a CUDA graph

    def __init__(self, device: torch.device, *, exact: bool) -> None:
        self.device = device
        self.half = torch.float32 if exact else torch.float16

    def compile(self, windows: Callable[[], None], progress: Callable[[int, int], None]) -> None:
        """Build ahead all that `windows` would run. The portable path has nothing to build."""

    def place(self, packed: Packed) -> Matrix:
        """Put a matrix on the device, still packed. A CPU reads the mapped file itself."""
        with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors
            data = torch.from_numpy(packed.data)
        return Matrix(packed.format, packed.shape, data.to(self.device))

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        """Return the table's rows, decoded."""
        return blocks.decode(table.data.index_select(0, tokens), table.format)

    def unpack(self, rows: Tensor, layout: Format) -> Operand:
        """Decode rows [rows, bytes] that are in a file's layout."""
        return blocks.decode(rows, layout)

    def operand(self, values: Tensor) -> Operand:
        return values

    def project(self, x: Operand, matrices: Sequence[Matrix]) -> Tensor:
        """Return x·Wᵀ for each matrix, side by side."""
        runs = (
            blocks.decode(run, matrix.format)
            for matrix in matrices
            for run in matrix.data.split(max(_DECODED_WEIGHTS // matrix.shape[-1], 1))
        )
        return torch.cat([x @ run.T for run in runs], dim=1)

    def add(self, residual: Residual) -> Tensor:
        """Return the streams with the update added."""
        streams, update, inject, scale = residual
        if update is None:
            return streams
        if inject is not None:
            gates = 2 * torch.sigmoid(inject / inject.shape[1])
            update = (gates[..., None] * update[:, None]).flatten(1)
        return streams + update * scale

    def add_norm(self, residual: Residual, weight: Tensor, eps: float) -> tuple[Tensor, Operand]:
        """Return the updated streams, and each of them normed by its row of `weight`."""
        streams = self.add(residual)
        normed = sequence.rms_norm(streams.unflatten(1, weight.shape), weight, eps)
        return streams, normed.flatten(1)

    def mix(self, normed: Operand, w: MixWeights, streams: int) -> tuple[Operand, Tensor | None]:
        """Return a block's input, and the `Residual.inject` for its output."""
        low = F.silu(self.project(normed, [w.down]) / streams)
        blended = self.project(low, [w.up]).sigmoid() * normed
        inject = self.project(normed, [w.inject]) if w.inject else None
        return blended.unflatten(1, (streams, -1)).mean(1), inject

    def mlp(self, x: Operand, w: MlpWeights) -> Tensor:
        gate, up = self.project(x, [w.gate, w.up]).chunk(2, dim=1)
        return self.project(F.silu(gate) * up, [w.down])

    def moe(self, x: Operand, w: MoeWeights) -> Tensor:
        logits, chosen = self.project(x, [w.router]).topk(w.spec.experts_used, dim=1)
        experts, shares, work = w.experts, logits.softmax(1), None
        if w.locate:
            if len(chosen) <= STEP_ROWS:
                work = Work(x, chosen.view(-1), shares.view(-1))
            places = w.locate(len(chosen), chosen.flatten(), None, work)
            chosen, experts = places[chosen].long(), caching.by_place(experts)
        out = self.experts(x, chosen, shares, experts)
        if work and w.mailbox:
            caching.collect(w.mailbox, out)
        if w.shared and w.shared_gate:
            out += self.project(x, [w.shared_gate]).sigmoid() * self.mlp(x, w.shared)
        return out

    def experts(self, x: Operand, chosen: Tensor, shares: Tensor, w: MlpWeights) -> Tensor:
        """Sum the outputs of each row's `chosen` experts, weighted by `shares` [rows, used]."""
        out = x.new_zeros((*chosen.shape, x.shape[1]))
        for expert in chosen[chosen >= 0].unique().tolist():
            rows, ranks = torch.where(chosen == expert)
            matrices = (
                Matrix(stack.format, stack.shape[1:], stack.data[expert])
                for stack in (w.gate, w.up, w.down)
            )
            result = self.mlp(x[rows], MlpWeights(*matrices))
            out[rows, ranks] = result * shares[rows, ranks, None]
        return out.sum(1)

    def assign(self, layer: CachedLayer, demand: Demand | None, transit: Transit | None) -> None:
        """Score the demand (none wants every expert); with `transit`, place the missing experts."""
        caching.assign(layer, demand, transit)

    def fetch(self, layer: CachedLayer, staged: tuple[Tensor, Tensor] | None = None) -> None:
        """Copy the layer's errands from the host to their places.

        Only backends with graphs are given `staged`: experts on the device, and their places.
        """
        caching.fetch(layer)

    def post(self, box: Mailbox, layer: int, work: Work, places: Tensor) -> None:
        """Hand on the pairs whose experts have no place. `moe` then adds the answer."""
        caching.post(box, layer, work, places)

    def gated_delta(
        self, projected: Tensor, w: DeltaWeights, state: LayerState, batch: Batch
    ) -> Operand:
        """Run a GDN layer on its projections: queries, keys, values, steps, betas, output gates."""
        parts = [sequence.gated_delta(projected[s.window_rows], w, state, s) for s in batch.spans]
        return torch.cat(parts)

    def attend(
        self, projected: Tensor, w: AttentionWeights, state: LayerState, batch: Batch
    ) -> Operand:
        """Run an attention layer on its projections, laid out as `w.widths` says."""
        parts = [sequence.attend(projected[s.window_rows], w, state, batch, s) for s in batch.spans]
        return torch.cat(parts)

    def add_ngrams(
        self, streams: Tensor, projected: Tensor, w: NgramWeights, state: LayerState, batch: Batch
    ) -> Tensor:
        """Add the n-gram rows' projections (a key for each stream, one value) to the streams."""
        parts = [
            sequence.add_ngrams(streams[s.window_rows], projected[s.window_rows], w, state, s)
            for s in batch.spans
        ]
        return torch.cat(parts)

    def observe(self, state: SamplerState, batch: Batch) -> None:
        """Record the window's tokens for the penalties, and count those that are now settled."""
        sample.observe(state, batch)

    def sample(self, logits: Tensor, state: SamplerState, batch: Batch, results: Tensor) -> None:
        """Choose a token from each row of `logits`, into int32 `results` [outputs, 2, width].

        An output gets the token and its alternatives, then the bits of their log-probabilities.
        """
        sample.sample(logits, state, batch, results)
