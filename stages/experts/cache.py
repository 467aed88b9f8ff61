"""A stage's expert cache. It decides on the device, so a window never waits for Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from stages.experts.arena import STACKS, Arena, expert_offsets
from stages.experts.host import pin, read_experts
from stages.kernels.operands import CachedLayer, Demand, Locate, Matrix, MlpWeights, Transit
from stages.kernels.reference import Kernels
from stages.messages import MAX_STEP_ROWS, StagePlan
from stages.weights.checkpoint import Checkpoint

_HALF_LIFE_ROWS = 256  # of an expert's score, which counts its uses
_STREAM_USES = 4  # with this many uses of the average expert, a prompt wants nearly all of them


class ExpertCache:
    def __init__(
        self, layers: Sequence[tuple[Checkpoint, int]], plan: StagePlan, kernels: Kernels
    ) -> None:
        spec = layers[0][0].spec.moe
        assert spec and plan.expert_cache_bytes
        self._spec, self._kernels, self._threads = spec, kernels, plan.threads
        self._adapt_every, self._sources = plan.adapt_every, list(layers)
        self._offsets = [expert_offsets(*layer) for layer in layers]
        sizes = [offsets[-1] for offsets in self._offsets]
        self._arena = Arena(sizes, spec.experts, plan.expert_cache_bytes)
        self._borrow = cache(self._arena.borrow)
        self.memory = torch.empty(plan.expert_cache_bytes, dtype=torch.uint8, device=kernels.device)
        self._layers: list[CachedLayer] = []
        self._side = torch.cuda.Stream(kernels.device, priority=-1) if kernels.graphs else None
        self._arrivals: dict[int, torch.cuda.Event] = {}

    def load_next(self, on_read: Callable[[int], None]) -> tuple[MlpWeights, Locate]:
        """Read the next layer's experts into RAM; return how kernels find them on the device."""
        index, device = len(self._layers), self._kernels.device
        (checkpoint, layer), offsets = self._sources[index], self._offsets[index]
        stacks = [checkpoint.matrix(f"blk.{layer}.{name}") for name in STACKS]
        host = read_experts(stacks, offsets, self._threads)
        if device.type == "cuda" and self._kernels.graphs:
            pin(host)
        on_read(sum(stack.data.nbytes for stack in stacks))
        matrices = (
            Matrix(stack.format, stack.shape, self.memory[offset:])
            for stack, offset in zip(stacks, offsets, strict=False)
        )
        experts, places = self._spec.experts, self._arena.places[index]
        integers = partial(torch.zeros, dtype=torch.int32, device=device)
        cached = CachedLayer(
            host=host,
            offsets=tuple(offsets),
            matrices=MlpWeights(*matrices),
            homes=torch.tensor(places + [-1] * (experts - len(places)), dtype=torch.int32).to(
                device
            ),
            filled=integers(experts),
            scores=torch.zeros(experts, device=device),
            places=integers(experts),
            errands=integers(1 + experts),
            counters=torch.zeros(3, dtype=torch.int64, device=device),
        )
        self._layers.append(cached)
        return cached.matrices, partial(self._locate, index)

    def reset(self) -> None:
        """Fill every slot, and forget what windows have run so far."""
        for layer in self._layers:
            layer.scores.zero_()
            owners = Demand(None, (layer.homes >= 0).int(), 1.0, 0.0)
            self._bring(layer, owners, Transit(self._arena.granules, 0), 0)
            layer.counters.zero_()

    def describe(self) -> dict[str, Any]:
        """A hit or a fetch is one expert that a window's layer used, for however many rows."""
        hits, fetches, _ = torch.stack([layer.counters for layer in self._layers]).T.tolist()
        return {
            "slots": self._arena.slots,
            "ram_bytes": sum(layer.host.nbytes for layer in self._layers),
            "layers": [
                {"layer": number, "slots": len(places), "hits": hit, "fetches": fetched}
                for (_, number), places, hit, fetched in zip(
                    self._sources, self._arena.places, hits, fetches, strict=True
                )
            ],
        }

    def _locate(
        self, index: int, rows: int, chosen: Tensor | None, counts: Tensor | None
    ) -> Tensor:
        layer, uses, experts = (
            self._layers[index],
            rows * self._spec.experts_used,
            self._spec.experts,
        )
        step = 0.5 ** (1 / _HALF_LIFE_ROWS)
        demand = Demand(chosen, counts, step**rows, (1 - step**rows) / (1 - step) / rows)
        streams = rows > MAX_STEP_ROWS and uses >= _STREAM_USES * experts
        if self._side and streams and (size := self._borrow(experts, 2)) is not None:
            self._stream(index, size)
            self._kernels.assign(layer, demand, None, 0)
        else:
            size = self._borrow(min(uses, experts))
            assert size is not None
            limit = self._arena.granules - size
            self._bring(layer, demand, Transit(limit, limit), self._adapt_every)
        return layer.places

    def _stream(self, index: int, size: int) -> None:
        """Await a layer's experts, and send for all of the next one's while it is computed."""
        assert self._side
        main, limit = torch.cuda.current_stream(), self._arena.granules - 2 * size
        self._side.wait_stream(main)  # which has finished with the other buffer by then
        with torch.cuda.stream(self._side):
            for ahead in range(index + 1 if index else 0, min(index + 2, len(self._layers))):
                transit = Transit(limit, limit + ahead % 2 * size)
                self._bring(self._layers[ahead], None, transit, 0)
                self._arrivals[ahead] = self._side.record_event()
        main.wait_event(self._arrivals.pop(index))

    def _bring(
        self, layer: CachedLayer, demand: Demand | None, transit: Transit, every: int
    ) -> None:
        self._kernels.assign(layer, demand, transit, every)
        self._kernels.fetch(layer, in_background=demand is None)
