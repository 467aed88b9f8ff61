"""A range of a model's layers, with the embedding before the first and the head after the last."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from stages.batch import Batch
from stages.kernels.operands import Residual
from stages.models.blocks import Attention, Entry, GatedDelta, Mlp, Moe, Ngrams
from stages.models.source import Source
from stages.state.layers import LayerState
from stages.weights.formats import Format


class Layer:
    def __init__(self, source: Source, index: int, ngram_format: Format | None) -> None:
        spec, source = source.spec, source.layer(index)
        self._ngrams = None
        if ngram_format and spec.ngram and spec.ngram.layer == index:
            self._ngrams = Ngrams(source, ngram_format)
        self._mixer_entry = Entry(source, "attn_norm", "hc_attn")
        self._mixer = GatedDelta(source) if spec.mixers[index] == "delta" else Attention(source)
        self._ffn_entry = Entry(source, "ffn_norm", "hc_ffn")
        self._ffn = Moe(source) if spec.moe else Mlp(source)

    def __call__(self, residual: Residual, state: LayerState, batch: Batch) -> Residual:
        if self._ngrams:
            residual = self._ngrams(residual, state, batch)
        x, residual = self._mixer_entry(residual)
        x, residual = self._ffn_entry(residual._replace(update=self._mixer(x, state, batch)))
        return residual._replace(update=self._ffn(x))


class Decoder:
    def __init__(self, source: Source, layers: range, ngram_format: Format | None) -> None:
        spec = source.spec
        self._kernels, self._spec = source.kernels, spec
        self._embedding = source.matrix("token_embd") if layers.start == 0 else None
        self._layers = [Layer(source, index, ngram_format) for index in layers]
        if layers.stop == spec.layers:
            self._head_entry = Entry(
                source, "output_norm", "output_hc", injects=False, gain=spec.logit_scale
            )
            if spec.tied_head:
                self._head = self._embedding or source.matrix("token_embd")
            else:
                self._head = source.matrix("output")

    def embed(self, tokens: Tensor) -> Tensor:
        """Return the first residual streams [rows, residual_width]."""
        assert self._embedding
        rows = self._kernels.embed(self._embedding, tokens)
        if self._spec.embedding_scale != 1:
            rows = rows * self._spec.embedding_scale
        return rows.repeat(1, self._spec.streams.count) if self._spec.streams else rows

    def __call__(self, streams: Tensor, states: Sequence[LayerState], batch: Batch) -> Residual:
        residual = Residual(streams)
        for layer, state in zip(self._layers, states, strict=True):
            residual = layer(residual, state, batch)
        return residual

    def logits(self, residual: Residual) -> Tensor:
        x, _ = self._head_entry(residual)
        return self._kernels.project(x, [self._head])
