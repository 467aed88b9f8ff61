"""Runs windows through one stage's layers."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray

from stages.batch import Batch
from stages.drafter import Drafter
from stages.experts.teams import full_team
from stages.grammars import Grammars
from stages.graphs import Graphs
from stages.images import ImageRows
from stages.kernels.choose import choose_kernels
from stages.kernels.reference import Kernels
from stages.messages import (
    STEP_ROWS,
    Admission,
    CopyPages,
    CopyState,
    LoadState,
    Move,
    SaveState,
    Segment,
    StagePlan,
    Verdict,
    Window,
)
from stages.models.loading import load_stage
from stages.sampling import Sampler
from stages.staging import Staging
from stages.state.layers import Stores, copy_state
from stages.state.sizes import most_rows, with_scratch
from stages.state.slots import Slots
from stages.verifier import Verifier
from stages.warm_up import warm_up_windows
from stages.weights.checkpoint import open_checkpoint

Progress = Callable[[str, int, int], None]


class Runner:
    """A stage's weights and state, and the one forward path that every window takes."""

    @torch.inference_mode()
    def __init__(self, plan: StagePlan, progress: Progress, kernels: Kernels | None = None) -> None:
        checkpoint = open_checkpoint(Path(plan.model_path))
        spec, capacity, device = checkpoint.spec, plan.capacity, torch.device(plan.device)
        self._is_first, is_last = plan.first_layer == 0, plan.end_layer == spec.layers
        torch.set_num_threads(plan.threads)
        self._notice = None
        if kernels is None:
            kernels, self._notice = choose_kernels(
                device, spec, exact=plan.exact, threads=plan.threads
            )
        self._kernels = kernels
        self._model = model = load_stage(checkpoint, plan, kernels, partial(progress, "load"))

        layers = range(plan.first_layer, plan.end_layer + bool(model.mtp))
        self._stores = Stores(spec, layers, capacity, device, plan.exact)
        self._slots = Slots(with_scratch(capacity), spec.vocab, device)
        if capacity.slots > 1:  # or idle draft steps would write to a conversation's page
            self._slots.map_pages(capacity.slots, 0, [capacity.pages])
        self._saved_folded: dict[int, int] = {}  # by checkpoint
        self._staging = Staging(spec, capacity, self._slots, model.ngrams)
        self._sampler = Sampler(kernels, spec.vocab, capacity) if is_last else None
        self._images = ImageRows(full_team(plan.threads)(model.vision)) if model.vision else None
        self._grammars = (
            Grammars(plan.vocabulary, spec.vocab) if plan.vocabulary and is_last else None
        )
        self._verifier, self._drafter = Verifier(), None
        if model.mtp and self._sampler:
            parts = model.mtp, self._stores.layers[-1], self._sampler, self._slots
            self._drafter = Drafter(*parts, kernels, spec, capacity)
        link_rows = 0 if self._is_first and is_last else most_rows(capacity)
        self._link_rows = torch.zeros(
            (link_rows, spec.residual_width), pin_memory=device.type == "cuda"
        )
        self._graphs: Graphs | None = None
        self._graph_windows = self._skipped_windows = 0
        self._warm_up(warm_up_windows(capacity, full_size=kernels.graphs), progress)

    @torch.inference_mode()
    def run(
        self, window: Window, residuals: bytes | memoryview | None
    ) -> NDArray[np.float32] | Verdict:
        """Return the rows' residuals, valid until the next call; on the last stage, the verdict."""
        segments = list(map(self._verifier.complete, window.segments))
        rows = self._link_rows[: window.rows]
        for move in window.moves:
            self._move(move)
        if self._sampler and all(map(self._verifier.has_failed, segments)):
            self._skipped_windows += bool(segments)
            return Verdict(window.serial, [[] for _ in segments], [], [[] for _ in segments])
        if segments:
            if residuals is not None:
                with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors
                    rows.copy_(torch.frombuffer(residuals, dtype=torch.float32).view_as(rows))
            self._compute(segments)
        if not self._sampler:
            return rows.numpy()
        samples = list(map(self._verifier.accept, segments, self._sampler.collect(segments)))
        drafts = self._drafter.collect(segments) if self._drafter else [[] for _ in segments]
        return Verdict(window.serial, samples, [], drafts)

    def describe(self) -> dict[str, Any]:
        states = [sum(store.nbytes for store in state.values()) for state in self._stores.layers]
        draft_state, cache = states.pop() if self._drafter else 0, self._model.expert_cache
        return {
            "kernels": self._kernels.name,
            "notice": self._notice,
            "bytes": {
                "weights": self._model.nbytes,
                "state": sum(states),
                "draft_state": draft_state,
                "checkpoints": self._stores.checkpoint_bytes,
                "expert_cache": cache.nbytes if cache else 0,
            },
            "expert_cache": cache.describe() if cache else None,
            "graph_windows": self._graph_windows,
            "skipped_windows": self._skipped_windows,
            "ngram_table": self._model.ngrams.counters() if self._model.ngrams else None,
        }

    def _move(self, move: Move) -> None:
        stores, folded, saved = self._stores, self._slots.folded, self._saved_folded
        match move:
            case SaveState(slot, checkpoint):
                copy_state(stores.slot(slot), stores.checkpoint(checkpoint))
                saved[checkpoint] = folded[slot]
            case LoadState(checkpoint, slot):
                copy_state(stores.checkpoint(checkpoint), stores.slot(slot))
                folded[slot] = saved[checkpoint]
            case CopyState(source, target):
                copy_state(stores.checkpoint(source), stores.checkpoint(target))
                saved[target] = saved[source]
            case CopyPages(sources, targets):
                stores.copy_pages(sources, targets)

    def _compute(self, segments: Sequence[Segment]) -> None:
        for segment in segments:
            if segment.admission:
                self._admit(segment.slot, segment.admission)
        rows, cache = sum(len(segment.tokens) for segment in segments), self._model.expert_cache
        in_graph = self._staging.has_few_shapes(segments)
        in_graph &= not cache or cache.allows_graph(rows)
        in_graph &= not (self._images and self._images.fall_in(segments))
        batch = self._staging.batch(segments, pad=in_graph and self._kernels.graphs)
        self._mask(segments)
        with cache.window(rows) if cache else nullcontext(lambda: None) as wake_pool:
            self._queue(partial(self._forward, batch), batch.shape if in_graph else None)
            # The device is busy by now, so describing the draft steps costs no time.
            if self._drafter and (plan := self._drafter.plan(segments)):
                wake_pool()
                capturable = not cache or cache.allows_graph(plan.segments)
                self._queue(partial(self._drafter.draft, plan), plan if capturable else None)
            self._synchronize()
        self._graph_windows += in_graph and self._graphs is not None

    def _admit(self, slot: int, admission: Admission) -> None:
        self._slots.admit(slot, admission)
        if self._images:
            self._images.admit(slot, admission)
        if self._grammars:
            self._grammars.admit(slot, admission)
        if self._sampler:
            read = replace(admission, prefix=self._slots.readable(slot, admission.prefix))
            self._sampler.admit(slot, read, self._slots.folded[slot])

    def _mask(self, segments: Sequence[Segment]) -> None:
        if not (self._grammars and self._sampler):
            return
        first = masked = 0
        for segment in segments:
            masks, first = self._sampler.masks[first:], first + segment.outputs
            if self._grammars.fill(segment, self._slots.tokens[segment.slot], masks):
                masked = first
        if masked:
            self._sampler.send_masks(masked)

    def _synchronize(self) -> None:
        """Wait for the window, but not for experts that are being swapped beside it."""
        if self._kernels.device.type != "cpu":
            torch.accelerator.current_stream(self._kernels.device).synchronize()

    def _queue(self, work: Callable[[], None], graph_key: Hashable | None) -> None:
        if self._graphs and graph_key:
            self._graphs.run(graph_key, work)
        else:
            work()

    def _forward(self, batch: Batch) -> None:
        """Queue all of a window's device work, from host buffers to host buffers."""
        self._staging.upload(batch.shape)
        decoder, head = self._model.decoder, self._model.head
        rows = self._link_rows[: batch.shape.rows]
        if self._is_first:
            embeddings = decoder.embed(batch.tokens)
            if self._images:
                self._images.insert(embeddings, batch.spans)
            streams = decoder.spread(embeddings)
        else:
            streams = rows.to(self._kernels.device, non_blocking=True)
        residual = decoder(streams, self._stores.layers, batch)
        if not (self._sampler and head):
            rows.copy_(self._kernels.add(residual), non_blocking=True)
            return
        self._sampler.observe(batch)
        if outputs := batch.shape.outputs:
            sampled = residual if outputs == batch.shape.rows else residual.take(batch.output_rows)
            self._sampler.sample(head.logits(sampled), batch)
        if self._drafter:
            self._drafter.follow(head.hidden(residual), batch)
        self._sampler.send_samples(outputs)

    def _warm_up(self, windows: Sequence[Window], progress: Progress) -> None:
        def run_windows(windows: Sequence[Window] = windows) -> None:
            for window in windows:
                self._compute(window.segments)

        self._kernels.compile(run_windows, partial(progress, "compile"))
        run_windows()
        if self._kernels.graphs:
            self._graphs = Graphs(self._kernels.device)
            run_windows([each for each in windows if each.segments[0].end <= STEP_ROWS])
            self._graph_windows = 0
        if self._model.expert_cache:
            self._model.expert_cache.start()
            self._synchronize()
