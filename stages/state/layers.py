"""The layers' state, and its moves between slots, checkpoints and RAM."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from stages.messages import Capacity
from stages.state.sizes import layer_stores, with_scratch
from stages.weights.spec import ModelSpec

LayerState = Mapping[str, Tensor]

_PAGES_AT_ONCE = 256


class Stores:
    """All is allocated unfilled: kernels read only what was written, and untouched RAM is free."""

    def __init__(
        self,
        spec: ModelSpec,
        layers: Sequence[int],
        capacity: Capacity,
        device: torch.device,
        exact: bool,
    ) -> None:
        self._capacity, held = capacity, with_scratch(capacity)
        self.layers: list[LayerState] = []
        self._pages: list[tuple[Tensor, Tensor]] = []  # on the device, and parked
        self._slots: list[tuple[Tensor, Tensor, Tensor]] = []  # live, checkpoints, and parked
        for layer in layers:
            state = {}
            for name, (shape, paged, dtype) in layer_stores(spec, layer, capacity, exact).items():
                count = held.pages if paged else held.slots
                live = torch.empty((count, *shape), dtype=getattr(torch, dtype), device=device)
                count = capacity.parked_pages if paged else capacity.parked_checkpoints
                parked = live.new_empty((count, *shape), device="cpu")
                if paged:
                    self._pages.append((live, parked))
                else:
                    self._slots.append(
                        (live, live.new_empty((capacity.checkpoints, *shape)), parked)
                    )
                state[name] = live.flatten(0, 1) if paged else live
            self.layers.append(state)

    @property
    def checkpoint_bytes(self) -> int:
        return sum(checkpoints.nbytes for _, checkpoints, _ in self._slots)

    def slot(self, slot: int) -> list[Tensor]:
        return [live[slot] for live, _, _ in self._slots]

    def checkpoint(self, number: int) -> list[Tensor]:
        on_device = self._capacity.checkpoints
        if number < on_device:
            return [checkpoints[number] for _, checkpoints, _ in self._slots]
        return [parked[number - on_device] for _, _, parked in self._slots]

    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        if not self._pages:
            return
        for first in range(0, len(sources), _PAGES_AT_ONCE):
            run = slice(first, first + _PAGES_AT_ONCE)
            (source, read), (target, write) = self._locate(sources[run]), self._locate(targets[run])
            for places in self._pages:
                places[target][write] = places[source][read].to(write.device)

    def _locate(self, pages: Sequence[int]) -> tuple[int, Tensor]:
        """Return whether the pages are parked, and their indices there."""
        parked = int(pages[0] >= self._capacity.pages)
        indices = torch.tensor(pages) - parked * self._capacity.pages
        return parked, indices.to(self._pages[0][parked].device)


def copy_state(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)
