"""Turns a window's segments into a batch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from stages.batch import PACKED_ROWS, TILE_ROWS, Batch, Shape, Span
from stages.batch_buffer import BatchBuffer
from stages.messages import STEP_ROWS, Capacity, Segment
from stages.state.sizes import most_rows, next_power, padded_rows
from stages.state.slots import Slots
from stages.weights.ngrams import NgramTable
from stages.weights.spec import ModelSpec


class Staging:
    def __init__(
        self, spec: ModelSpec, capacity: Capacity, slots: Slots, ngrams: NgramTable | None
    ) -> None:
        self._capacity, self._slots = capacity, slots
        self._ngram, self._table = spec.ngram, ngrams
        ngram_bytes = ngrams.format.row_bytes(spec.ngram.width) if ngrams and spec.ngram else 0
        self._buffer = BatchBuffer(spec.attention, slots, most_rows(capacity), ngram_bytes)

    def has_few_shapes(self, segments: Sequence[Segment]) -> bool:
        """Whether a window is a lone step, steps whose rows are all outputs, or a short prompt."""
        if len(segments) > 1:
            return all(segment.outputs == len(segment.tokens) for segment in segments)
        rows, most = len(segments[0].tokens), min(most_rows(self._capacity), PACKED_ROWS)
        return rows <= STEP_ROWS or (self._capacity.slots > 1 and padded_rows(rows + 1) <= most)

    def batch(self, segments: Sequence[Segment], *, pad: bool = False) -> Batch:
        """Record the segments in their slots and describe them, on the host until `upload`.

        With `pad`, a window that `has_few_shapes` is filled up to one of them: with rows in the
        scratch slot, and with segments of no rows.
        """
        if pad:
            segments = [*segments, *self._filler(segments)]
        spans: list[Span] = []
        tokens: list[int] = []
        next_tokens: list[int] = []
        output_rows: list[int] = []
        first_outputs = []
        for segment in segments:
            spans.append(self._slots.advance(segment, len(tokens)))
            following = -1 if segment.outputs else segment.next_token or 0
            read = self._slots.readable(segment.slot, [*segment.tokens, following])
            tokens += read[:-1]
            next_tokens += read[1:]
            if segment.outputs:
                first_outputs.append(len(output_rows))
                output_rows += range(len(tokens) - segment.outputs, len(tokens))
        chunked = any(span.rows > STEP_ROWS for span in spans)
        assert not chunked or all(span.settled == span.end for span in spans)
        empty = [Span(0, 0, 0, 0, 0, 0)] * (next_power(len(spans)) - len(spans) if pad else 0)
        table = np.array(spans + empty)
        tiles = [
            (index, row)
            for index, span in enumerate(spans + empty)
            for row in range(0, span.rows or 1, TILE_ROWS)
        ]
        shape = Shape(len(tokens), len(table), len(output_rows), len(tiles), chunked)

        layout = self._buffer.layout(shape)
        arrays = layout.arrays
        arrays["span_table"][:], arrays["tile_table"][:] = table, tiles
        arrays["tokens"][:], arrays["next_tokens"][:] = tokens, next_tokens
        arrays["output_rows"][:] = output_rows
        arrays["first_outputs"][:] = first_outputs + [0] * (len(table) - len(first_outputs))
        arrays["segment_of"][:] = segment_of = np.arange(len(table)).repeat(table[:, 3])
        slots, starts, first_rows = table.take(segment_of, 0).T[:3]
        self._buffer.place_rows(arrays, slots, np.arange(len(tokens)) + starts - first_rows)
        if self._table and (ngram := self._ngram):
            history = ngram.size - 1, ngram.reset_token
            runs = [self._slots.tokens_with_history(span, *history) for span in spans]
            self._table.gather(runs, arrays["ngram_rows"])
        return Batch(shape, tuple(spans), page_table=self._slots.page_table, **layout.tensors)

    def upload(self, shape: Shape) -> None:
        """Start copying the latest batch to the device."""
        self._buffer.layout(shape).upload()

    def _filler(self, segments: Sequence[Segment]) -> list[Segment]:
        rows = sum(len(segment.tokens) for segment in segments)
        if len(segments[0].tokens) > STEP_ROWS:  # a prompt's shape has a filler, and an output
            spare, outputs = padded_rows(rows + 1) - rows, int(not segments[0].outputs)
        else:
            spare = outputs = padded_rows(rows) - rows
        slot, page = self._capacity.slots, self._capacity.pages
        filler = Segment(
            slot=slot, start=0, tokens=[0] * spare, settled=spare, pages=[page], outputs=outputs
        )
        return [filler] if spare else []
