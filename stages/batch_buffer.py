"""Lays a batch out in one buffer, so that a single copy takes it to the device."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stages.batch import Shape, Span
from stages.messages import PAGE_TOKENS
from stages.state.slots import Slots
from stages.weights.spec import AttentionSpec

Arrays = dict[str, NDArray[Any]]
_Part = tuple[tuple[int, ...], torch.dtype]

_ALIGNMENT_BYTES = 16  # Triton compiles a kernel again for a pointer that is aligned less


def aligned_rows(rows: int) -> int:
    """Round up, so that what follows that many rows of 4-byte numbers is aligned."""
    return rows + -rows % (_ALIGNMENT_BYTES // 4)


@dataclass(frozen=True)
class Layout:
    """The buffer cut into a batch's tensors, on both sides of the copy."""

    arrays: Arrays
    tensors: dict[str, Tensor]
    host: Tensor
    device: Tensor

    def upload(self) -> None:
        if self.device.device.type != "cpu":
            self.device.copy_(self.host, non_blocking=True)


class BatchBuffer:
    """Batches of one shape share their addresses, as a CUDA graph needs."""

    def __init__(self, spec: AttentionSpec, slots: Slots, rows: int, ngram_bytes: int = 0) -> None:
        self._spec, self._slots, self._ngram_bytes = spec, slots, ngram_bytes
        self._frequencies = np.array(spec.frequencies, np.float32)
        self._axes = np.array(spec.frequency_axes)
        largest = Shape(rows, 2 * rows, rows, 2 * rows, True)
        nbytes, device = (
            sum(map(_padded_bytes, self._parts(largest).values())),
            slots.page_table.device,
        )
        self._host = torch.zeros(nbytes, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._device = self._host.to(device)
        self._layouts: dict[Shape, Layout] = {}

    def layout(self, shape: Shape) -> Layout:
        if shape in self._layouts:
            return self._layouts[shape]
        arrays, tensors, offset = {}, {}, 0
        for name, (size, dtype) in self._parts(shape).items():
            part = slice(offset, offset + math.prod(size) * dtype.itemsize)
            arrays[name] = self._host[part].view(dtype).view(size).numpy()
            tensors[name] = self._device[part].view(dtype).view(size)
            offset += _padded_bytes((size, dtype))
        if len(self._layouts) > 1024:
            self._layouts.clear()
        layout = Layout(arrays, tensors, self._host[:offset], self._device[:offset])
        return self._layouts.setdefault(shape, layout)

    def place_rows(self, arrays: Arrays, slots: NDArray[Any], positions: NDArray[Any]) -> None:
        """Fill in where the first rows lie: in their slots, the pages and the rotary axes."""
        rows = slice(len(positions))
        pages, offsets = np.divmod(positions, PAGE_TOKENS)
        arrays["positions"][rows] = positions
        arrays["cells"][rows] = self._slots.pages[slots, pages] * PAGE_TOKENS + offsets
        self._turn(arrays["rotary"][rows], slots, positions)
        if indexer := self._spec.indexer:
            firsts = positions - positions % indexer.block_tokens
            self._turn(arrays["block_rotary"][rows], slots, firsts)

    def _turn(self, out: NDArray[np.float32], slots: NDArray[Any], positions: NDArray[Any]) -> None:
        # In float32, as the models were trained: far positions round their angles visibly.
        by_axis = (self._slots.rotary_shifts[slots, positions] + positions[:, None]).astype(
            np.float32
        )
        angles = by_axis.take(self._axes, 1) * self._frequencies
        np.cos(angles, out=out[:, : len(self._axes)])
        np.sin(angles, out=out[:, len(self._axes) :])

    def _parts(self, shape: Shape) -> dict[str, _Part]:
        rows, rotary = shape.rows, 2 * len(self._axes)
        per_row = ("tokens", "next_tokens", "segment_of", "positions", "cells")
        return {
            "span_table": ((shape.segments, len(Span._fields)), torch.int32),
            "tile_table": ((shape.tiles, 2), torch.int32),
            **dict.fromkeys(per_row, ((rows,), torch.int32)),
            "output_rows": ((shape.outputs,), torch.int32),
            "first_outputs": ((shape.segments,), torch.int32),
            "rotary": ((rows, rotary), torch.float32),
            "block_rotary": ((rows, rotary if self._spec.indexer else 0), torch.float32),
            "ngram_rows": ((rows, self._ngram_bytes), torch.uint8),
        }


def _padded_bytes(part: _Part) -> int:
    size, dtype = part
    return -(-math.prod(size) * dtype.itemsize // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
