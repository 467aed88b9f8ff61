"""Runs windows through one stage's layers."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stages.batch import Batch, Shape
from stages.kernels.choose import choose_kernels
from stages.kernels.reference import Kernels
from stages.messages import (
    PAGE_TOKENS,
    STEP_ROWS,
    Admission,
    Sample,
    Sampling,
    Segment,
    StagePlan,
    Window,
)
from stages.models.decoder import Decoder
from stages.models.source import Source
from stages.sampling import Sampler
from stages.staging import Staging
from stages.state.layers import allocate_state
from stages.weights.checkpoint import open_checkpoint
from stages.weights.ngrams import NgramTable

Progress = Callable[[str, int, int], None]


class Runner:
    """A stage's weights and state, and the one forward path that every window takes."""

    @torch.inference_mode()
    def __init__(self, plan: StagePlan, progress: Progress, kernels: Kernels | None = None) -> None:
        checkpoint = open_checkpoint(Path(plan.model_path))
        spec, capacity, device = checkpoint.spec, plan.capacity, torch.device(plan.device)
        layers = range(plan.first_layer, plan.end_layer)
        self._capacity, self._device = capacity, device
        self._is_first, self._is_last = layers.start == 0, layers.stop == spec.layers
        torch.set_num_threads(plan.threads)
        self._notice = None
        if kernels is None:
            kernels, self._notice = choose_kernels(
                device, spec, exact=plan.exact, threads=plan.threads
            )
        self._kernels = kernels

        self._ngrams = None
        if spec.ngram and spec.ngram.layer in layers:
            self._ngrams = NgramTable(checkpoint, plan.ngram_cache_rows, plan.threads)
        total_bytes = sum(map(checkpoint.layer_bytes, layers))
        if self._is_first and not (self._is_last and spec.tied_head):
            total_bytes += checkpoint.embedding_bytes
        total_bytes += self._is_last * checkpoint.head_bytes
        self._weight_bytes = 0

        def on_placed(nbytes: int) -> None:
            self._weight_bytes += nbytes
            progress("load", min(self._weight_bytes, total_bytes), total_bytes)

        ngram_format = self._ngrams.format if self._ngrams else None
        self._decoder = Decoder(Source(checkpoint, kernels, on_placed), layers, ngram_format)
        progress("load", total_bytes, total_bytes)

        self._states = [allocate_state(spec, i, capacity, device, kernels.half) for i in layers]
        self._staging = Staging(spec, capacity, device, self._ngrams)
        self._sampler = Sampler(kernels, spec.vocab, capacity) if self._is_last else None
        link_rows = 0 if self._is_first and self._is_last else capacity.window_rows
        self._link_rows = torch.zeros(
            (link_rows, spec.residual_width), pin_memory=device.type == "cuda"
        )
        self._graphs: dict[Shape, torch.cuda.CUDAGraph] = {}
        self._graph_windows = 0
        self._warm_up(progress)

    @torch.inference_mode()
    def run(
        self, window: Window, residuals: bytes | memoryview | None
    ) -> NDArray[np.float32] | list[list[Sample]]:
        """Return the rows' residuals, valid until the next call; on the last stage, the samples."""
        batch = self._prepare(window)
        rows = self._link_rows[: batch.shape.rows]
        if residuals is not None:
            with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors
                rows.copy_(torch.frombuffer(residuals, dtype=torch.float32).view_as(rows))
        if graph := self._graphs.get(batch.shape):
            graph.replay()
            self._graph_windows += 1
        else:
            self._forward(batch)
        self._synchronize()
        return self._sampler.collect(window.segments) if self._sampler else rows.numpy()

    def describe(self) -> dict[str, Any]:
        state_bytes = sum(store.nbytes for state in self._states for store in state.values())
        return {
            "kernels": self._kernels.name,
            "notice": self._notice,
            "bytes": {"weights": self._weight_bytes, "state": state_bytes},
            "graph_windows": self._graph_windows,
            "ngram_table": self._ngrams.counters() if self._ngrams else None,
        }

    def _prepare(self, window: Window) -> Batch:
        for segment in window.segments:
            if self._sampler and segment.admission:
                self._sampler.admit(segment.slot, segment.admission)
        return self._staging.batch(window.segments)

    def _forward(self, batch: Batch) -> None:
        """Queue all of a window's device work, from host buffers to host buffers."""
        self._staging.upload(batch.shape)
        rows = self._link_rows[: batch.shape.rows]
        if self._is_first:
            streams = self._decoder.embed(batch.tokens)
        else:
            streams = rows.to(self._device, non_blocking=True)
        residual = self._decoder(streams, self._states, batch)
        if not self._sampler:
            rows.copy_(self._kernels.add(residual), non_blocking=True)
            return
        self._sampler.observe(batch)
        if batch.shape.outputs:
            if batch.shape.outputs < batch.shape.rows:
                residual = residual.take(batch.output_rows)
            self._sampler.sample(self._decoder.logits(residual), batch)

    def _synchronize(self) -> None:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)

    def _warm_up(self, progress: Progress) -> None:
        """Compile every kernel and capture the decode graph, before any slot is in use."""
        longest = min(self._capacity.window_rows, self._capacity.context_tokens)
        # On a GPU the largest window also claims its memory now; on a CPU it would only be slow.
        if not self._kernels.graphs:
            longest = min(longest, STEP_ROWS + 1)
        sizes = sorted({min(rows, longest) for rows in (1, 2, STEP_ROWS + 1, longest)})
        windows = [_blank_window(rows) for rows in reversed(sizes)]

        def run_windows() -> None:
            for window in windows:
                self._forward(self._prepare(window))
                self._synchronize()

        self._kernels.compile(run_windows, lambda done, total: progress("compile", done, total))
        run_windows()
        if self._kernels.graphs:
            batch, graph = self._prepare(_blank_window(1)), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._forward(batch)
            self._graphs[batch.shape] = graph


def _blank_window(rows: int) -> Window:
    segment = Segment(
        slot=0,
        start=0,
        tokens=[row % 16 for row in range(rows)],
        settled=rows,
        pages=list(range(-(-rows // PAGE_TOKENS))),
        outputs=1,
        admission=Admission(Sampling(), rows),
    )
    return Window(0, [segment])
