"""Lays a window out in one buffer, so that a single copy takes it to the device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stages.batch import TILE_ROWS, Batch, Shape, Span
from stages.messages import PAGE_TOKENS, STEP_ROWS, Capacity, Segment
from stages.state.slots import Slots
from stages.weights.ngrams import NgramTable
from stages.weights.spec import ModelSpec

_ALIGNMENT_BYTES = 16  # Triton compiles a kernel again for a pointer that is aligned less


@dataclass(frozen=True)
class _Layout:
    """The buffer cut into a batch's tensors, on both sides of the copy."""

    arrays: dict[str, NDArray[Any]]
    tensors: dict[str, Tensor]
    host: Tensor
    device: Tensor


class Staging:
    """Builds batches. Those of one shape share their addresses, as a CUDA graph needs."""

    def __init__(
        self, spec: ModelSpec, capacity: Capacity, device: torch.device, ngrams: NgramTable | None
    ) -> None:
        self._spec, self._ngrams = spec, ngrams
        self._slots = Slots(capacity, device)
        self._frequencies = np.array(spec.attention.frequencies, np.float32)
        self._axes = np.array(spec.attention.frequency_axes)
        rows = capacity.window_rows
        nbytes = sum(map(_padded_bytes, self._parts(Shape(rows, rows, rows, rows, True)).values()))
        self._host = torch.zeros(nbytes, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._device = self._host.to(device)
        self._step_layouts: dict[Shape, _Layout] = {}

    def batch(self, segments: Sequence[Segment]) -> Batch:
        """Record the segments in their slots and describe them, on the host until `upload`."""
        spans: list[Span] = []
        output_rows: list[int] = []
        rows = 0
        for segment in segments:
            spans.append(self._slots.advance(segment, rows))
            rows += len(segment.tokens)
            output_rows += range(rows - segment.outputs, rows)
        tiles = [(i, row) for i, span in enumerate(spans) for row in range(0, span.rows, TILE_ROWS)]
        chunked = any(span.rows > STEP_ROWS for span in spans)
        assert not chunked or all(span.settled == span.end for span in spans)
        shape = Shape(rows, len(spans), len(output_rows), len(tiles), chunked)

        layout = self._layout(shape)
        layout.arrays["span_table"][:] = spans
        layout.arrays["tile_table"][:] = tiles
        layout.arrays["output_rows"][:] = output_rows
        for index, span in enumerate(spans):
            self._fill_rows(layout.arrays, index, span)
        return Batch(shape, tuple(spans), page_table=self._slots.page_table, **layout.tensors)

    def upload(self, shape: Shape) -> None:
        """Start copying the latest batch to the device."""
        if self._device is not self._host:
            layout = self._layout(shape)
            layout.device.copy_(layout.host, non_blocking=True)

    def _fill_rows(self, arrays: dict[str, NDArray[Any]], index: int, span: Span) -> None:
        slots, rows = self._slots, span.window_rows
        positions = np.arange(span.start, span.end)
        pages, offsets = np.divmod(positions, PAGE_TOKENS)
        arrays["tokens"][rows] = slots.tokens[span.slot, span.start : span.end]
        arrays["segment_of"][rows] = index
        arrays["positions"][rows] = positions
        arrays["cells"][rows] = slots.pages[span.slot][pages] * PAGE_TOKENS + offsets
        self._fill_rotary(arrays["rotary"][rows], span.slot, positions)
        if indexer := self._spec.attention.indexer:
            firsts = positions - positions % indexer.block_tokens
            self._fill_rotary(arrays["block_rotary"][rows], span.slot, firsts)
        if self._ngrams and (ngram := self._spec.ngram):
            tokens = slots.tokens_with_history(span, ngram.size - 1, ngram.reset_token)
            self._ngrams.gather(tokens, arrays["ngram_rows"][rows])

    def _fill_rotary(self, out: NDArray[np.float32], slot: int, positions: NDArray[Any]) -> None:
        # In float32, as the models were trained: far positions round their angles visibly.
        by_axis = self._slots.rotary_positions[slot].take(positions, 0).astype(np.float32)
        angles = by_axis.take(self._axes, 1) * self._frequencies
        np.cos(angles, out=out[:, : len(self._axes)])
        np.sin(angles, out=out[:, len(self._axes) :])

    def _parts(self, shape: Shape) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        rows, rotary = shape.rows, 2 * len(self._axes)
        ngram_bytes = 0
        if self._ngrams and self._spec.ngram:
            ngram_bytes = self._ngrams.format.row_bytes(self._spec.ngram.width)
        return {
            "span_table": ((shape.segments, len(Span._fields)), torch.int32),
            "tile_table": ((shape.tiles, 2), torch.int32),
            **dict.fromkeys(("tokens", "segment_of", "positions", "cells"), ((rows,), torch.int32)),
            "output_rows": ((shape.outputs,), torch.int32),
            "rotary": ((rows, rotary), torch.float32),
            "block_rotary": ((rows, rotary if self._spec.attention.indexer else 0), torch.float32),
            "ngram_rows": ((rows, ngram_bytes), torch.uint8),
        }

    def _layout(self, shape: Shape) -> _Layout:
        if shape in self._step_layouts:
            return self._step_layouts[shape]
        arrays, tensors, offset = {}, {}, 0
        for name, (size, dtype) in self._parts(shape).items():
            part = slice(offset, offset + math.prod(size) * dtype.itemsize)
            arrays[name] = self._host[part].view(dtype).view(size).numpy()
            tensors[name] = self._device[part].view(dtype).view(size)
            offset += _padded_bytes((size, dtype))
        layout = _Layout(arrays, tensors, self._host[:offset], self._device[:offset])
        if not shape.chunked:
            self._step_layouts[shape] = layout
        return layout


def _padded_bytes(part: tuple[tuple[int, ...], torch.dtype]) -> int:
    size, dtype = part
    return -(-math.prod(size) * dtype.itemsize // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
