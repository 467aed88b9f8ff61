"""A stage's side of its helper GPU.

The stage's kernels see one mailbox, as with the CPU pool alone. A thread that holds no GIL parts
each request between the helper and the pool, and answers with the sum of theirs. Between windows
the stage picks what the helper holds: the busiest experts that its own cache does not.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stages.errors import DeviceError
from stages.experts.arena import Arena
from stages.experts.desk import CARRIED, ORDERED, Letters, open_desk, publish
from stages.experts.pool import CpuPool, _observe, _publish, empty_mailbox
from stages.experts.swaps import Swap, Swapper
from stages.experts.tables import Tables, dealt_homes
from stages.kernels.cpu.jit import Indices, Ints, helper, kernel
from stages.kernels.operands import ANSWERED, ASKED, BUSY, GAVE_UP, LAYER, ROWS, Mailbox
from stages.weights.spec import ModelSpec

_LAYER_SECONDS = 120  # for the helper to read one layer's experts, perhaps from a slow disk


@helper
def _forward(request: Letters, box: Letters, held: Indices, wanted: int) -> int:
    """Pass on the pairs whose experts are so held, if any, and return how many experts that is."""
    (rows, used), experts = (request.words[ROWS], request.chosen.shape[1]), 0
    for pair in range(rows * used):
        row, rank = pair // used, pair % used
        expert = request.chosen[row, rank]
        is_new = expert >= 0 and held[expert] == wanted
        box.chosen[row, rank] = expert if is_new else -1
        box.shares[row, rank] = request.shares[row, rank]
        for earlier in range(row * used if is_new else 0):
            is_new &= request.chosen[earlier // used, earlier % used] != expert
        experts += is_new
    if experts:
        for row in range(rows):
            for i in range(request.x.shape[1]):
                box.x[row, i] = request.x[row, i]
        box.words[LAYER], box.words[ROWS] = request.words[LAYER], rows
        _publish(box.words, ASKED, np.int32(box.words[ANSWERED] ^ 1))
    return experts


@helper
def _add_answer(request: Letters, box: Letters) -> bool:
    while _observe(box.words, ANSWERED) != box.words[ASKED]:
        if _observe(request.words, GAVE_UP) or not _observe(request.words, BUSY):
            return False
    for row in range(request.words[ROWS]):
        for i in range(request.out.shape[1]):
            request.out[row, i] += box.out[row, i]
    return True


@kernel
def _relay(request: Letters, far: Letters, pool: Letters, held: Indices, counts: Ints) -> None:
    words = request.words
    while _observe(words, BUSY):
        asked = _observe(words, ASKED)
        if asked == words[ANSWERED]:
            continue
        layer = words[LAYER]
        hits = _forward(request, far, held[layer], np.int64(1))
        misses = _forward(request, pool, held[layer], np.int64(0))
        request.out[: words[ROWS]] = 0
        if (misses and not _add_answer(request, pool)) or (hits and not _add_answer(request, far)):
            return
        counts[layer, 0] += hits
        counts[layer, 1] += misses
        _publish(words, ANSWERED, asked)


def _letters(mailbox: Mailbox) -> Letters:
    return Letters(*(part.numpy() for part in mailbox[:-1]))


class Relay:
    """`arena` is the helper's, and `own` the stage's cache. The helper has made the desk."""

    def __init__(
        self, desk_path: str, arena: Arena, own: Tables, pool: CpuPool, spec: ModelSpec
    ) -> None:
        self._arena, self._own, self._pool = arena, own, pool
        self._desk = desk = open_desk(desk_path, spec, len(own.layers), create=False)
        self._held = np.zeros(desk.homes.shape, np.int32)
        self._scores = np.zeros(desk.homes.shape, np.float32)
        self._counts = np.zeros((len(own.layers), 2), np.int64)
        scores, homes, held = map(torch.from_numpy, (self._scores, desk.homes, self._held))
        self._swapper = Swapper(scores, homes, held, self._order, frozen=False)
        self.mailbox = empty_mailbox(spec, own.memory.device)
        self._request = _letters(self.mailbox)
        boxes = self._request, desk.letters, _letters(pool.mailbox)
        self._serve = partial(_relay, *boxes, self._held, self._counts)
        self._thread = ThreadPoolExecutor(1, "relay")
        self._serve()  # compiles it

    @contextmanager
    def window(self) -> Iterator[None]:
        """Keep the threads awake for a window, and raise if the stage's device gave up."""
        words, theirs = self._request.words, self._desk.letters.words
        self._swapper.finish(wait=False)
        words[BUSY] = 1
        self._thread.submit(self._serve)
        try:
            with self._pool:
                yield
        finally:
            words[BUSY] = 0
        if words[GAVE_UP]:
            who = "the helper GPU" if theirs[ASKED] != theirs[ANSWERED] else "the CPU threads"
            raise DeviceError(f"{who} stopped answering for missed experts")

    def start(self) -> None:
        """Forget the warm-up, and fill the helper with the best of what the stage has left."""
        self._rank()
        self._desk.homes[:] = dealt_homes(self._arena, self._scores)
        wanted = (self._desk.homes >= 0) & (self._scores >= 0)
        self._send(wanted)
        self._held[:], self._counts[:] = wanted, 0

    def adapt(self, *, wait: bool) -> None:
        """Free the slots of experts that the stage now holds, and begin a round of swaps."""
        self._rank()
        self._held[self._own.filled.cpu().numpy() > 0] = 0
        self._swapper.start()
        self._swapper.finish(wait=wait)

    def describe(self) -> dict[str, Any]:
        held = int(self._held.sum())
        return {"slots": self._arena.slots, "held": held, "swaps": self._swapper.count}

    def counts(self) -> list[list[int]]:
        """Return each layer's experts that the helper has computed, and that the CPU has."""
        return self._counts.tolist()

    def _rank(self) -> None:
        scores, homes = self._own.scores.cpu().numpy(), self._own.homes.cpu().numpy()
        self._scores[:] = np.where(homes < 0, scores, -np.inf)

    def _order(self, swaps: Sequence[Swap]) -> None:
        wanted = np.zeros(self._held.shape, bool)
        wanted[[swap.layer for swap in swaps], [swap.expert for swap in swaps]] = True
        self._send(wanted)

    def _send(self, wanted: NDArray[np.bool_]) -> None:
        words = self._desk.letters.words
        self._desk.errands[:], words[CARRIED] = wanted, 0
        publish(words, ORDERED, int(words[ORDERED]) ^ 1)
        for layer in range(len(wanted)):
            deadline = time.monotonic() + _LAYER_SECONDS
            while words[CARRIED] <= layer:
                if time.monotonic() > deadline:
                    raise DeviceError("the helper GPU stopped loading experts")
                time.sleep(0.002)
