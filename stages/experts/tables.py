"""The expert cache's memory and its bookkeeping, on the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stages.experts.arena import Arena
from stages.experts.host import HostExperts
from stages.kernels.operands import COUNTERS, CachedLayer, Matrix, MlpWeights


def dealt_homes(arena: Arena, scores: NDArray[Any]) -> NDArray[np.int32]:
    """The very best experts get the slots that are lent last."""
    homes, rankings = np.full(scores.shape, -1, np.int32), np.argsort(-scores, kind="stable")
    for row, ranking, places in zip(homes, rankings, arena.places, strict=True):
        row[ranking[: len(places)]] = places
    return homes


class Tables:
    """Each table has a row for every layer, which `layers` hands to the kernels."""

    def __init__(
        self,
        arena: Arena,
        hosts: Sequence[HostExperts],
        offsets: Sequence[Sequence[int]],
        device: torch.device,
    ) -> None:
        self._arena, shape = arena, (len(hosts), arena.experts)
        self.memory = torch.empty(arena.nbytes, dtype=torch.uint8, device=device)
        self.homes, self.filled, self.places = (
            torch.zeros(shape, dtype=torch.int32, device=device) for _ in range(3)
        )
        self.errands = self.homes.new_zeros((len(hosts), arena.experts + 4))  # rows stay aligned
        self.scores = torch.zeros(shape, device=device)
        self.counters = torch.zeros((len(hosts), COUNTERS), dtype=torch.int64, device=device)
        tables = self.homes, self.filled, self.scores, self.places, self.errands, self.counters
        self.layers = [
            CachedLayer(
                host.stacks, host.pinned, tuple(starts), self._matrices(host, starts), *rows
            )
            for host, starts, *rows in zip(hosts, offsets, *tables, strict=True)
        ]

    def deal(self, scores: NDArray[Any]) -> None:
        """Give the slots, empty, to the best experts."""
        self.homes.copy_(torch.from_numpy(dealt_homes(self._arena, scores)))
        self.scores.copy_(torch.from_numpy(scores))
        self.filled.zero_()

    def read_errands(self, layers: slice) -> list[tuple[list[int], list[int]]]:
        """Wait for the device, and return the experts that each layer lacks and their places."""
        errands, places = self.errands[layers].cpu().numpy(), self.places[layers].cpu().numpy()
        lists = (row[1 : 1 + row[0]] for row in errands)
        return [(own.tolist(), row[own].tolist()) for own, row in zip(lists, places, strict=True)]

    def _matrices(self, host: HostExperts, starts: Sequence[int]) -> MlpWeights:
        pairs = zip(host.stacks, starts, strict=False)
        return MlpWeights(*(Matrix(s.format, s.shape, self.memory[start:]) for s, start in pairs))
