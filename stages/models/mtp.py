"""The multi-token-prediction block: from the state at t and token t + 1, it predicts t + 2."""

from __future__ import annotations

from torch import Tensor

from stages.batch import Batch
from stages.kernels.operands import Matrix, Residual
from stages.models.blocks import Entry
from stages.models.decoder import Head, Layer
from stages.models.source import Source
from stages.state.layers import LayerState


class MtpBlock:
    def __init__(self, source: Source, embedding: Matrix, output: Matrix) -> None:
        self._kernels, self._spec, self._embedding = source.kernels, source.spec, embedding
        self._layer = Layer(source, source.spec.layers, None)
        source = source.layer(source.spec.layers)
        # Each stream is normed alone, as in transformers; vLLM and SGLang norm them together.
        self._hidden_norm = source.stream_norm("nextn.hnorm")
        self._token_norm = source.stream_norm("nextn.enorm")
        self._hidden_projection = source.matrix("nextn.hidden_proj")
        self._token_projection = source.matrix("nextn.embedding_proj")
        entry = Entry(source, "nextn.head_norm", "nextn.hc_head", injects=False)
        self.head = Head(source, entry, output)

    def attend(self, hidden: Tensor, tokens: Tensor, state: LayerState, batch: Batch) -> Residual:
        """Take a head's `hidden` and the rows' next tokens. Every row needs this for the KV."""
        kernels, eps = self._kernels, self._spec.norm_eps
        rows, streams = len(hidden), len(self._hidden_norm)
        embedded = Residual(kernels.embed(self._embedding, tokens))
        _, token = kernels.add_norm(embedded, self._token_norm, eps)
        _, normed = kernels.add_norm(Residual(hidden), self._hidden_norm, eps)
        by_stream = normed.view(rows * streams, -1)
        residual = Residual(
            kernels.project(by_stream, [self._hidden_projection]).view(rows, -1),
            kernels.project(token, [self._token_projection]),
            hidden.new_zeros((rows, streams)) if self._spec.streams else None,  # gates of 1
        )
        return self._layer.mix(residual, state, batch)

    def finish(self, residual: Residual) -> Residual:
        """Only a row that drafts needs this."""
        return self._layer.feed_forward(residual)
