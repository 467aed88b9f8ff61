"""Sends experts that the host has picked to their places, on the card's copy engine.

That engine is faster than a kernel that reads RAM, and leaves the card free to compute.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from stages.experts.arena import COURIER_LANES, courier_bytes
from stages.experts.host import HostExperts
from stages.kernels.operands import CachedLayer
from stages.kernels.reference import Kernels


class _Lane(NamedTuple):
    buffer: Tensor  # on the device
    bounce: Tensor | None  # pinned, for experts that are not
    copied: torch.cuda.Event
    emptied: torch.cuda.Event


class Courier:
    """Copies take turns at the lanes, and go on while earlier ones wait to be rearranged.

    They are all on one stream. Side by side they would end together, and leave the link idle.
    """

    def __init__(self, kernels: Kernels, buffers: Tensor, threads: int, *, bounces: bool) -> None:
        self._kernels, self._nbytes = kernels, buffers.shape[1]
        self._copying = torch.cuda.Stream(kernels.device)
        self._placing = torch.cuda.Stream(kernels.device, priority=-1)
        self._turns = itertools.cycle(
            [
                _Lane(
                    buffer,
                    torch.empty(len(buffer), dtype=torch.uint8, pin_memory=True)
                    if bounces
                    else None,
                    torch.cuda.Event(),
                    torch.cuda.Event(),
                )
                for buffer in buffers
            ]
        )
        self._readers = ThreadPoolExecutor(threads, "courier")

    def follow(self, stream: torch.cuda.Stream) -> None:
        """Fill no more places until a stream has done what it holds now."""
        self._placing.wait_stream(stream)

    def send(
        self, host: HostExperts, layer: CachedLayer, experts: Sequence[int], places: Sequence[int]
    ) -> list[torch.cuda.Event]:
        """Return the events that mark the experts' arrival."""
        if not experts:
            return []
        size, targets = layer.offsets[-1], torch.tensor(places, dtype=torch.int32).pin_memory()
        with torch.cuda.stream(self._copying):
            targets = targets.to(self._kernels.device, non_blocking=True)
        targets.record_stream(self._placing)
        for first in range(0, len(experts), self._nbytes // size):
            run, lane = slice(first, first + self._nbytes // size), next(self._turns)
            staged = lane.buffer[: len(experts[run]) * size].view(-1, size)
            with torch.cuda.stream(self._copying):
                lane.emptied.wait()
                if host.pinned is not None:
                    _copy_runs(host.pinned, experts[run], staged)
                else:
                    self._copy_through(lane, host, layer.offsets, experts[run], staged)
                lane.copied.record()
            with torch.cuda.stream(self._placing):
                lane.copied.wait()
                self._kernels.fetch(layer, (staged, targets[run]))
                lane.emptied.record()
        return [self._placing.record_event()]

    def _copy_through(
        self,
        lane: _Lane,
        host: HostExperts,
        offsets: Sequence[int],
        experts: Sequence[int],
        staged: Tensor,
    ) -> None:
        assert lane.bounce is not None
        bounce = lane.bounce[: staged.numel()].view_as(staged)
        lane.copied.synchronize()
        list(self._readers.map(partial(host.copy_to, offsets=offsets), bounce.numpy(), experts))
        staged.copy_(bounce, non_blocking=True)


def new_courier(
    kernels: Kernels, expert_bytes: Sequence[int], experts: int, threads: int, *, bounces: bool
) -> Courier | None:
    """The portable path has none, and uses `copy_now`."""
    if not kernels.graphs:
        return None
    nbytes = courier_bytes(expert_bytes, experts)
    buffers = torch.empty(nbytes, dtype=torch.uint8, device=kernels.device)
    return Courier(kernels, buffers.view(COURIER_LANES, -1), threads, bounces=bounces)


def copy_now(kernels: Kernels, layer: CachedLayer, experts: list[int], places: list[int]) -> None:
    """It leaves the layer's own tables to the windows."""
    table = torch.zeros(len(layer.places), dtype=torch.int32)
    table[experts] = table.new_tensor(places)
    kernels.fetch(replace(layer, errands=table.new_tensor([len(experts), *experts]), places=table))


def _copy_runs(pinned: Tensor, experts: Sequence[int], staged: Tensor) -> None:
    """Neighbours go in one copy."""
    for shift, run in itertools.groupby(enumerate(experts), lambda pair: pair[1] - pair[0]):
        indices = [index for index, _ in run]
        first, end = indices[0], indices[-1] + 1
        staged[first:end].copy_(pinned[first + shift : end + shift], non_blocking=True)
