"""Fused Triton kernels on the packed weights, for NVIDIA cards from compute capability 8.0."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stages.batch import Batch
from stages.kernels.gpu import assigning, attention, fetching, mailbox, ngrams, placing, sample
from stages.kernels.gpu.delta_chunk import delta_chunk
from stages.kernels.gpu.delta_step import delta_step
from stages.kernels.gpu.experts_few import experts_few
from stages.kernels.gpu.experts_grouped import experts_grouped
from stages.kernels.gpu.experts_many import experts_many
from stages.kernels.gpu.launch import Launcher
from stages.kernels.gpu.operand import empty_operand, is_few, to_operand
from stages.kernels.gpu.project import is_packed, project_few, project_many
from stages.kernels.gpu.residual import add_norm, mix
from stages.kernels.gpu.routing import route, swiglu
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
from stages.kernels.reference import Kernels
from stages.kernels.reference.sample import SamplerState
from stages.state.layers import LayerState
from stages.weights.formats import Format, Packed


class GpuKernels(Kernels):
    """Chooses each operation's kernels: by few or many rows, and by steps or chunks."""

    name = "triton"

    def __init__(self, device: torch.device, capability: tuple[int, int]) -> None:
        super().__init__(device, exact=False)
        self.graphs = device.type == "cuda"  # not under Triton's interpreter
        self.launch = Launcher(capability)
        self._upload = placing.Uploader(self.launch, device)

    def compile(self, windows: Callable[[], None], progress: Callable[[int, int], None]) -> None:
        self.launch.compile(windows, progress)

    def place(self, packed: Packed) -> Matrix:
        return self._upload(packed)

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        out = torch.empty((len(tokens), table.shape[1]), device=self.device)
        return placing.widen(self.launch, table, out, tokens)

    def unpack(self, rows: Tensor, layout: Format) -> Operand:
        matrix = placing.from_file_rows(self.launch, rows, layout)
        values = placing.widen(self.launch, matrix, torch.empty(matrix.shape, device=self.device))
        return self.operand(values)

    def operand(self, values: Tensor) -> Operand:
        return to_operand(self.launch, values)

    def project(self, x: Operand, matrices: Sequence[Matrix]) -> Tensor:
        return (project_few if is_packed(len(x)) else project_many)(self.launch, x, matrices)

    def add(self, residual: Residual) -> Tensor:
        return add_norm(self.launch, residual, None, None, 0.0)

    def add_norm(self, residual: Residual, weight: Tensor, eps: float) -> tuple[Tensor, Operand]:
        out = empty_operand(len(residual.streams), weight.numel(), self.device)
        return add_norm(self.launch, residual, weight, out, eps), out

    def mix(self, normed: Operand, w: MixWeights, streams: int) -> tuple[Operand, Tensor | None]:
        return mix(self.launch, normed, w, streams)

    def mlp(self, x: Operand, w: MlpWeights) -> Tensor:
        return self.project(swiglu(self.launch, self.project(x, [w.gate, w.up])), [w.down])

    def moe(self, x: Operand, w: MoeWeights) -> Tensor:
        inputs = [w.router]
        if w.shared and w.shared_gate:
            inputs = [w.shared.gate, w.shared.up, w.router, w.shared_gate]
        routing, shared_x = route(self.launch, self.project(x, inputs), w.spec)
        if is_few(len(x)):
            return experts_few(self.launch, x, routing, shared_x, w)
        shared = None
        if w.shared and shared_x is not None:
            shared = self.project(shared_x, [w.shared.down])
        experts = experts_grouped if is_packed(len(x)) else experts_many
        return experts(self.launch, x, routing, shared, w)

    def assign(self, layer: CachedLayer, demand: Demand | None, transit: Transit | None) -> None:
        assigning.assign(self.launch, layer, demand, transit)

    def fetch(self, layer: CachedLayer, staged: tuple[Tensor, Tensor] | None = None) -> None:
        fetching.fetch(self.launch, layer, staged)

    def post(self, box: Mailbox, layer: int, work: Work, places: Tensor) -> None:
        """Hand the pairs whose experts have no place to the CPU pool."""
        mailbox.post(self.launch, box, layer, work, places)

    def gated_delta(
        self, projected: Tensor, w: DeltaWeights, state: LayerState, batch: Batch
    ) -> Operand:
        out = empty_operand(len(projected), w.spec.value_heads * w.spec.value_dim, self.device)
        if batch.shape.chunked:
            delta_step(self.launch, projected, w, state, batch, None)
            delta_chunk(self.launch, projected, w, state, batch, out)
        else:
            delta_step(self.launch, projected, w, state, batch, out)
        return out

    def attend(
        self, projected: Tensor, w: AttentionWeights, state: LayerState, batch: Batch
    ) -> Operand:
        return attention.attend(self.launch, projected, w, state, batch)

    def add_ngrams(
        self, streams: Tensor, projected: Tensor, w: NgramWeights, state: LayerState, batch: Batch
    ) -> Tensor:
        return ngrams.add_ngrams(self.launch, streams, projected, w, state, batch)

    def observe(self, state: SamplerState, batch: Batch) -> None:
        sample.observe(self.launch, state, batch)

    def sample(self, logits: Tensor, state: SamplerState, batch: Batch, results: Tensor) -> None:
        sample.sample(self.launch, logits.contiguous(), state, batch, results)
