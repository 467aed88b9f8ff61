"""The blocks of a layer."""

from __future__ import annotations

from torch import Tensor

from stages.batch import Batch
from stages.kernels.operands import (
    AttentionWeights,
    DeltaWeights,
    MixWeights,
    MoeWeights,
    NgramWeights,
    Operand,
    Residual,
)
from stages.models.source import Source
from stages.state.layers import LayerState
from stages.weights.formats import Format


class Entry:
    """Makes a block's input from the residual: a norm, then any hyper-connection."""

    def __init__(
        self, source: Source, norm: str, mix: str, *, injects: bool = True, gain: float = 1.0
    ) -> None:
        self._kernels, self._spec = source.kernels, source.spec
        self._mix = None
        if self._spec.streams:
            norm = f"{mix}_norm"
            inject = source.matrix(f"{mix}_inject") if injects else None
            self._mix = MixWeights(source.matrix(f"{mix}_down"), source.matrix(f"{mix}_up"), inject)
        self._norm = source.stream_norm(norm) * gain

    def __call__(self, residual: Residual) -> tuple[Operand, Residual]:
        """Return the input, and the residual that awaits the block's output as its update."""
        streams, x = self._kernels.add_norm(residual, self._norm, self._spec.norm_eps)
        inject = None
        if self._mix:
            x, inject = self._kernels.mix(x, self._mix, len(self._norm))
        return x, Residual(streams, None, inject, self._spec.residual_scale)


class Attention:
    def __init__(self, source: Source) -> None:
        self._kernels = source.kernels
        spec = source.spec.attention
        inputs = ["attn_q", "attn_k", "attn_v"]
        if spec.indexer:
            inputs += ["indexer.q_proj", "indexer.k_proj"]
        self._inputs = [source.matrix(name) for name in inputs]
        self._output = source.matrix("attn_output")
        self._weights = AttentionWeights(
            spec,
            q_norm=source.vector("attn_q_norm") if spec.normed else None,
            k_norm=source.vector("attn_k_norm") if spec.normed else None,
            index_q_norm=source.vector("indexer.q_norm") if spec.indexer else None,
            index_k_norm=source.vector("indexer.k_norm") if spec.indexer else None,
            eps=source.spec.norm_eps,
        )

    def __call__(self, x: Operand, state: LayerState, batch: Batch) -> Tensor:
        projected = self._kernels.project(x, self._inputs)
        attended = self._kernels.attend(projected, self._weights, state, batch)
        return self._kernels.project(attended, [self._output])


class GatedDelta:
    def __init__(self, source: Source) -> None:
        assert source.spec.delta
        self._kernels = source.kernels
        inputs = ("attn_qkv", "ssm_alpha", "ssm_beta", "attn_gate")
        self._inputs = [source.matrix(name) for name in inputs]
        self._output = source.matrix("ssm_out")
        self._weights = DeltaWeights(
            source.spec.delta,
            conv=source.vector("ssm_conv1d"),
            decay_rate=source.vector("ssm_a"),
            step_bias=source.vector("ssm_dt"),
            norm=source.vector("ssm_norm"),
            eps=source.spec.norm_eps,
        )

    def __call__(self, x: Operand, state: LayerState, batch: Batch) -> Tensor:
        projected = self._kernels.project(x, self._inputs)
        recalled = self._kernels.gated_delta(projected, self._weights, state, batch)
        return self._kernels.project(recalled, [self._output])


class Mlp:
    def __init__(self, source: Source) -> None:
        self._kernels, self._weights = source.kernels, source.mlp()

    def __call__(self, x: Operand) -> Tensor:
        return self._kernels.mlp(x, self._weights)


class Moe:
    def __init__(self, source: Source) -> None:
        spec = source.spec.moe
        assert spec
        self._kernels = source.kernels
        experts, locate, mailbox = source.experts()
        self._weights = MoeWeights(
            spec,
            router=source.matrix("ffn_gate_inp"),
            experts=experts,
            locate=locate,
            mailbox=mailbox,
            shared=source.mlp("_shexp") if spec.shared_width else None,
            shared_gate=source.matrix("ffn_gate_inp_shexp") if spec.shared_width else None,
        )

    def __call__(self, x: Operand) -> Tensor:
        return self._kernels.moe(x, self._weights)


class Ngrams:
    """Adds to each stream what the n-gram table knows of the latest tokens."""

    def __init__(self, source: Source, table_format: Format) -> None:
        assert source.spec.ngram
        self._kernels, self._format = source.kernels, table_format
        self._inputs = [source.matrix("ple_key"), source.matrix("ple_value")]
        self._weights = NgramWeights(
            source.spec.ngram,
            key_norm=source.stream_norm("ple_norm_key"),
            query_norm=source.stream_norm("ple_norm_query"),
            conv_norm=source.stream_norm("ple_norm_conv"),
            conv=source.vector("ple_conv1d"),
            eps=source.spec.norm_eps,
        )

    def __call__(self, residual: Residual, state: LayerState, batch: Batch) -> Residual:
        kernels = self._kernels
        projected = kernels.project(kernels.unpack(batch.ngram_rows, self._format), self._inputs)
        streams = kernels.add(residual)
        return Residual(kernels.add_ngrams(streams, projected, self._weights, state, batch))
