"""Updates the cache between windows, where windows themselves fetch nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_SWAPS_A_LAYER = 4  # in one round
# A swap costs a transfer that no window needs yet, so the newcomer must be clearly the busier.
_FACTOR, _MARGIN = 1.25, 1.0


class Swap(NamedTuple):
    layer: int
    expert: int
    place: int
    victim: int  # the slot's former owner, which may be the expert itself


def choose_swaps(scores: NDArray[Any], homes: NDArray[Any], filled: NDArray[Any]) -> list[Swap]:
    """All are [layers, experts]; `homes` and `filled` are changed to match."""
    layers, swaps = np.arange(len(scores)), []
    waiting = np.where(filled, -np.inf, scores)
    worth = np.where(homes < 0, np.inf, np.where(filled, scores * _FACTOR + _MARGIN, -1.0))
    for _ in range(_SWAPS_A_LAYER):
        experts = waiting.argmax(1)
        victims = np.where(homes[layers, experts] >= 0, experts, worth.argmin(1))
        for layer in np.flatnonzero(waiting[layers, experts] > worth[layers, victims]).tolist():
            expert, victim = int(experts[layer]), int(victims[layer])
            swaps.append(Swap(layer, expert, int(homes[layer, victim]), victim))
            homes[layer, victim], filled[layer, victim] = -1, 0
            homes[layer, expert] = swaps[-1].place
            waiting[layer, [expert, victim]], worth[layer, [expert, victim]] = -np.inf, np.inf
    return swaps


class Swapper:
    """A slot counts as empty while it is being filled, so windows go on meanwhile."""

    def __init__(
        self,
        scores: Tensor,
        homes: Tensor,
        filled: Tensor,
        carry: Callable[[Sequence[Swap]], None],
        *,
        frozen: bool,
    ) -> None:
        """If `frozen`, it only brings back the experts whose slots a prompt has borrowed."""
        self._frozen = frozen
        self._scores, self._homes, self._filled = scores, homes, filled
        self._carry = torch.inference_mode()(carry)
        self._thread = ThreadPoolExecutor(1, "swaps")
        self._round: tuple[list[Swap], Future[None]] | None = None
        self.count = 0

    def start(self) -> None:
        """Begin a round, unless one is under way. No window may be running."""
        if self._round:
            return
        scores, homes, filled = (t.cpu().numpy() for t in (self._scores, self._homes, self._filled))
        if self._frozen:
            scores = np.where(homes < 0, -np.inf, scores)
        if swaps := choose_swaps(scores, homes, filled):
            self._homes.copy_(torch.from_numpy(homes))
            self._filled.copy_(torch.from_numpy(filled))
            self._round = swaps, self._thread.submit(self._carry, swaps)

    def finish(self, *, wait: bool) -> None:
        if self._round and (wait or self._round[1].done()):
            (swaps, carried), self._round = self._round, None
            carried.result()
            self._filled[[swap.layer for swap in swaps], [swap.expert for swap in swaps]] = 1
            self.count += len(swaps)
