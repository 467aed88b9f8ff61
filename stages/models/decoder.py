"""A range of a model's layers, and the head that follows the last."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from stages.batch import Batch
from stages.kernels.operands import Matrix, Residual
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
        self._mixer = GatedDelta(source) if spec.mixer(index) == "delta" else Attention(source)
        self._ffn_entry = Entry(source, "ffn_norm", "hc_ffn")
        self._ffn = Moe(source) if spec.moe else Mlp(source)

    def mix(self, residual: Residual, state: LayerState, batch: Batch) -> Residual:
        """The half that looks back along the sequence, and so keeps state."""
        if self._ngrams:
            residual = self._ngrams(residual, state, batch)
        x, residual = self._mixer_entry(residual)
        return residual._replace(update=self._mixer(x, state, batch))

    def feed_forward(self, residual: Residual) -> Residual:
        x, residual = self._ffn_entry(residual)
        return residual._replace(update=self._ffn(x))


class Decoder:
    def __init__(
        self, source: Source, layers: range, embedding: Matrix | None, ngram_format: Format | None
    ) -> None:
        self._kernels, self._spec, self._embedding = source.kernels, source.spec, embedding
        self._layers = [Layer(source, index, ngram_format) for index in layers]

    def embed(self, tokens: Tensor) -> Tensor:
        assert self._embedding
        rows = self._kernels.embed(self._embedding, tokens)
        return rows if self._spec.embedding_scale == 1 else rows * self._spec.embedding_scale

    def spread(self, rows: Tensor) -> Tensor:
        """Return the first residual streams [rows, residual_width]."""
        return rows.repeat(1, self._spec.streams.count) if self._spec.streams else rows

    def __call__(self, streams: Tensor, states: Sequence[LayerState], batch: Batch) -> Residual:
        residual = Residual(streams)
        for layer, state in zip(self._layers, states, strict=False):  # the MTP block's may follow
            residual = layer.feed_forward(layer.mix(residual, state, batch))
        return residual


class Head:
    def __init__(self, source: Source, entry: Entry, output: Matrix) -> None:
        self._kernels, self._entry, self._output = source.kernels, entry, output
        self._has_streams = source.spec.streams is not None

    def logits(self, residual: Residual) -> Tensor:
        return self._kernels.project(self._entry(residual)[0], [self._output])

    def hidden(self, residual: Residual) -> Tensor:
        """Return what an MTP block reads: the streams before the last mix, or after the norm."""
        if self._has_streams:
            return self._kernels.add(residual)
        return self._entry(residual)[0].float()
