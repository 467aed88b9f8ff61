"""A helper GPU's work for one stage: it holds some experts, and computes them when asked."""

from __future__ import annotations

import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from threading import Event

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from stages.experts.arena import Arena, expert_offsets
from stages.experts.courier import copy_now, new_courier
from stages.experts.desk import CARRIED, ORDERED, has_news, open_desk, publish
from stages.experts.host import mapped_experts
from stages.experts.tables import Tables
from stages.graphs import Graphs
from stages.kernels.operands import ANSWERED, ASKED, LAYER, ROWS, MoeWeights, Work
from stages.kernels.reference import Kernels
from stages.messages import STEP_ROWS, StagePlan
from stages.weights.checkpoint import Checkpoint, open_checkpoint
from stages.weights.mtp import open_mtp

_AWAKE_POLLS = 100_000_000  # some tens of milliseconds, so that a stream of windows never sleeps
_NAP_SECONDS = 0.002
_READERS = 4


def _layers_of(stage: StagePlan) -> list[tuple[Checkpoint, int]]:
    checkpoint = open_checkpoint(Path(stage.model_path))
    layers = [(checkpoint, layer) for layer in range(stage.first_layer, stage.end_layer)]
    if stage.end_layer == checkpoint.spec.layers and stage.capacity.drafts:
        block = open_mtp(checkpoint, Path(stage.mtp_path) if stage.mtp_path else None)
        assert block
        layers.append((block, stage.end_layer))
    return layers


class Helper:
    """It reads experts from the model's file, as the stage orders them, and keeps none in RAM."""

    @torch.inference_mode()
    def __init__(self, stage: StagePlan, kernels: Kernels) -> None:
        layers, device = _layers_of(stage), kernels.device
        spec, plan = layers[0][0].spec, stage.experts
        assert spec.moe and plan and plan.helper_desk
        self._kernels, self._experts = kernels, spec.moe.experts
        self._hosts = [mapped_experts(*layer) for layer in layers]
        offsets = [expert_offsets(*layer) for layer in layers]
        sizes = [starts[-1] for starts in offsets]
        arena = Arena(sizes, self._experts, plan.helper_bytes)
        self._layers = Tables(arena, self._hosts, offsets, device).layers
        self._courier = new_courier(kernels, sizes, self._experts, _READERS, bounces=True)
        self._desk = open_desk(plan.helper_desk, spec, len(layers), create=True)

        # A request crosses to the device in one copy, which ends with its last row. An expert past
        # the last stands for those not asked, and three more keep the rows aligned.
        _, x, chosen, shares, out = self._desk.letters
        counts = [self._experts + 4, chosen.size, shares.size, x.size]
        pinned = partial(torch.zeros, pin_memory=device.type == "cuda")
        self._inbox, self._outbox = pinned(sum(counts), dtype=torch.int32), pinned(out.shape)
        self._arrived = torch.zeros_like(self._inbox, device=device)
        self._staged = [part.numpy() for part in self._inbox.split(counts)]
        self._staged[0][:] = -1
        self._request = self._arrived.split(counts)

        router = kernels.place(layers[0][0].matrix(f"blk.{stage.first_layer}.ffn_gate_inp"))
        moe = replace(spec.moe, shared_width=0)
        self._weights = [
            MoeWeights(moe, router, layer.matrices, None, None, self._impose)
            for layer in self._layers
        ]
        # Layers in the same formats read the arena alike, so the first of them stands for all.
        forms = [[stack.format for stack in host.stacks] for host in self._hosts]
        self._alike = list(map(forms.index, forms))
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._graphs: dict[int, Graphs] = {}
        self._warm_up({self._alike[layer] for layer, own in enumerate(arena.places) if own})
        self.requests = 0

    @torch.inference_mode()
    def serve(self, stop: Event) -> None:
        words, order, polls = self._desk.letters.words, 0, 1
        carried: Future[None] | None = None
        with ThreadPoolExecutor(1, "swaps") as carrier, self._on_stream():
            while not stop.is_set():
                is_awake = has_news(words, order, polls)
                polls = _AWAKE_POLLS if is_awake else 1
                if not is_awake:
                    time.sleep(_NAP_SECONDS)
                elif words[ORDERED] != order:
                    order, carried = int(words[ORDERED]), carrier.submit(self._carry)
                else:
                    self._answer()
                if carried and carried.done():
                    carried.result()

    def _on_stream(self) -> torch.cuda.StreamContext | nullcontext[None]:
        """Its own, so that it never queues behind another stage's requests."""
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def _answer(self) -> None:
        (words, x, chosen, shares, out), experts = self._desk.letters, self._experts
        layer, rows = int(words[LAYER]), int(words[ROWS])
        parts = self._desk.homes[layer], chosen[:rows] % (experts + 1), shares[:rows], x[:rows]
        for staged, part in zip(self._staged, parts, strict=True):
            staged[: part.size] = part.ravel().view(np.int32)
        self._run(self._alike[layer], rows)
        out[:rows] = self._outbox.numpy()[:rows]
        self.requests += 1
        publish(words, ANSWERED, int(words[ASKED]))

    def _run(self, layer: int, rows: int) -> None:
        if self._graphs:
            self._graphs[layer].run(rows, partial(self._compute, layer, rows))
        else:
            self._compute(layer, rows)
        if self._stream:
            torch.cuda.current_stream().synchronize()

    def _compute(self, layer: int, rows: int) -> None:
        x = self._request[-1].view(torch.float32).view(STEP_ROWS, -1)
        end = len(self._inbox) - x[rows:].numel()
        self._arrived[:end].copy_(self._inbox[:end], non_blocking=True)
        out = self._kernels.moe(self._kernels.operand(x[:rows]), self._weights[layer])
        self._outbox[:rows].copy_(out, non_blocking=self._stream is not None)

    def _impose(
        self, rows: int, chosen: Tensor | None, counts: Tensor | None, work: Work | None = None
    ) -> Tensor:
        """Put the stage's routing in the place of the kernels' own, whose router is a stand-in."""
        assert work
        places, theirs, shares, _ = self._request
        work.chosen.copy_(theirs[: len(work.chosen)])
        work.shares.copy_(shares[: len(work.shares)].view(torch.float32))
        return places

    def _warm_up(self, layers: set[int]) -> None:
        def run_all() -> None:
            for layer in layers:
                for rows in range(1, STEP_ROWS + 1):
                    self._run(layer, rows)

        self._kernels.compile(run_all, lambda *_: None)
        run_all()
        if self._kernels.graphs:
            # Apart, so that none is evicted: no capture may run beside another stage's replays.
            self._graphs = {layer: Graphs(self._kernels.device) for layer in layers}
            run_all()

    @torch.inference_mode()
    def _carry(self) -> None:
        letters, homes, errands = self._desk
        for index, (host, layer) in enumerate(zip(self._hosts, self._layers, strict=True)):
            experts = np.flatnonzero(errands[index]).tolist()
            places = homes[index, experts].tolist()
            if self._courier:
                for event in self._courier.send(host, layer, experts, places):
                    event.synchronize()
            else:
                copy_now(self._kernels, layer, experts, places)
            host.release(experts)
            publish(letters.words, CARRIED, index + 1)
