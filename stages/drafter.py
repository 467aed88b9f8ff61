"""Drafts with the MTP block, straight after a window and with no word to the host between."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stages.batch import Batch, Shape, Span
from stages.batch_buffer import BatchBuffer, aligned_rows
from stages.kernels.operands import Residual
from stages.kernels.reference import Kernels
from stages.messages import Capacity, Draft, Segment
from stages.models.mtp import MtpBlock
from stages.sampling import Sampler
from stages.state.layers import LayerState
from stages.state.sizes import most_outputs, next_power
from stages.state.slots import Slots
from stages.weights.spec import ModelSpec

_STEP_TENSORS = ("span_table", "positions", "cells", "rotary", "block_rotary")


class Round(NamedTuple):
    """All that a CUDA graph of some draft steps may depend on."""

    segments: int  # those of the window that have outputs
    steps: int
    table_rows: int


class Drafter:
    """Only the device knows yet how many of a segment's drafts were accepted, and so where the
    next ones lie. The host describes the steps that would follow each output, in a table with a row
    for every output and step, and the device picks its rows.
    """

    def __init__(
        self,
        block: MtpBlock,
        state: LayerState,
        sampler: Sampler,
        slots: Slots,
        kernels: Kernels,
        spec: ModelSpec,
        capacity: Capacity,
    ) -> None:
        self._block, self._state, self._sampler, self._kernels = block, state, sampler, kernels
        self._capacity, self._page_table, device = capacity, slots.page_table, kernels.device
        self._buffer = BatchBuffer(
            spec.attention, slots, 2 * most_outputs(capacity) * capacity.drafts
        )
        most = 2 * capacity.slots  # padding included
        self._counting = torch.arange(
            max(aligned_rows(most), most_outputs(capacity), capacity.drafts),
            dtype=torch.int32,
            device=device,
        )
        self._tiles = torch.stack([self._counting, torch.zeros_like(self._counting)], dim=1)
        self._one_later = torch.tensor(Span(0, 1, 0, 0, 0, 0), dtype=torch.int32, device=device)
        # For each segment, its last accepted output, that one's sample and the block's state there.
        self._outputs, self._tokens = (
            torch.zeros_like(self._counting),
            torch.zeros_like(self._counting),
        )
        self._streams = torch.zeros((most, spec.residual_width), device=device)

    def follow(self, hidden: Tensor, batch: Batch) -> None:
        """Run the block over a sampled window, which fills its KV, and find where to go on."""
        tokens, outputs, segments = batch.next_tokens, batch.shape.outputs, batch.shape.segments
        if not outputs:
            self._block.attend(hidden, tokens, self._state, batch)
            return
        samples = self._sampler.tokens(outputs)
        sampled = tokens.index_put((batch.output_rows,), samples)
        streams = self._kernels.add(self._block.attend(hidden, sampled, self._state, batch))
        # A segment's last row has no next token to accept, so every segment has a first refusal.
        accepted = samples == tokens.index_select(0, batch.output_rows)
        refusals = torch.where(accepted, outputs, self._counting[:outputs])
        last = refusals.flip(0).cummin(0).values.flip(0).index_select(0, batch.first_outputs)
        self._outputs[:segments] = last
        self._tokens[:segments] = samples.index_select(0, last)
        self._streams[:segments] = streams.index_select(0, batch.output_rows.index_select(0, last))

    def plan(self, segments: Sequence[Segment]) -> Round | None:
        """Describe the draft steps that the window asks for, if any."""
        segments = [segment for segment in segments if segment.outputs]
        steps = max((self._wanted(segment) for segment in segments), default=0)
        if not steps:
            return None
        spans = []
        for index, segment in enumerate(segments):
            # A segment that wants fewer drafts than another spends its other steps in scratch.
            idle = [Span(self._capacity.slots, 0, index, 1, 0, 0)] * (steps - self._wanted(segment))
            for start in range(segment.end - segment.outputs, segment.end):
                for position in range(start, start + steps - len(idle)):
                    spans.append(Span(segment.slot, position, index, 1, *[segment.settled] * 2))
                spans += idle
        plan = Round(len(segments), steps, next_power(len(spans)))
        arrays, table = self._buffer.layout(_table_shape(plan)).arrays, np.array(spans)
        arrays["span_table"][: len(table)] = table
        self._buffer.place_rows(arrays, table[:, 0], table[:, 1])
        return plan

    def draft(self, plan: Round) -> None:
        """Queue the steps. The sampler holds their results."""
        layout, count = self._buffer.layout(_table_shape(plan)), plan.segments
        layout.upload()
        # All steps' rows are picked at once. The padding holds stale outputs.
        padded = self._outputs[: aligned_rows(count)].clamp(max=plan.table_rows // plan.steps - 1)
        rows = torch.add(self._counting[: plan.steps, None], padded, alpha=plan.steps).flatten()
        picked = {name: layout.tensors[name].index_select(0, rows) for name in _STEP_TENSORS}
        # The block's row t stands for the model's row t + 1, whose noise it must share.
        later_spans = picked["span_table"] + self._one_later
        head, residual, tokens = (
            self._block.head,
            Residual(self._streams[:count]),
            self._tokens[:count],
        )
        for step in range(plan.steps):
            own = slice(step * len(padded), step * len(padded) + count)
            batch = self._step_batch(
                layout.tensors | {name: picked[name][own] for name in picked}, tokens
            )
            if step:
                residual = self._block.attend(head.hidden(residual), tokens, self._state, batch)
            residual = self._block.finish(residual)
            batch = self._with_spans(batch, later_spans[own])
            tokens = self._sampler.draft(head.logits(residual), batch, step)
        self._sampler.send_drafts(plan.steps, count)

    def collect(self, segments: Sequence[Segment]) -> list[list[Draft]]:
        """Return each segment's drafts, once the device has finished them."""
        drafts = iter(
            self._sampler.collect_drafts([self._wanted(s) for s in segments if s.outputs])
        )
        return [next(drafts) if segment.outputs else [] for segment in segments]

    def _wanted(self, segment: Segment) -> int:
        return min(segment.drafts, self._capacity.context_tokens - segment.end)

    def _step_batch(self, tensors: dict[str, Tensor], tokens: Tensor) -> Batch:
        count, counting = len(tokens), self._counting[: len(tokens)]
        picked = dict.fromkeys(("segment_of", "output_rows", "first_outputs"), counting)
        picked |= {"tokens": tokens, "tile_table": self._tiles[:count]}
        shape = Shape(count, count, count, count, False)
        batch = Batch(shape, (), page_table=self._page_table, **(tensors | picked))
        return self._with_spans(batch, batch.span_table)

    def _with_spans(self, batch: Batch, span_table: Tensor) -> Batch:
        """Kernels that run in a graph need no spans on the host; the others can wait for them."""
        spans = () if self._kernels.graphs else tuple(map(Span._make, span_table.tolist()))
        return replace(batch, spans=spans, span_table=span_table)


def _table_shape(plan: Round) -> Shape:
    return Shape(plan.table_rows, plan.table_rows, 0, 0, False)
