"""CPU threads that compute the missed experts which the GPU does not fetch.

A kernel leaves its request in a mailbox in pinned RAM. The threads poll it, hold no GIL and make no
CUDA call, so the window's graph never returns to Python.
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
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from stages.errors import DeviceError
from stages.experts.host import HostExperts
from stages.experts.teams import dismiss_team
from stages.kernels.cpu import products, team
from stages.kernels.cpu.jit import Floats, Indices, Ints, address, inline, kernel
from stages.kernels.operands import ANSWERED, ASKED, BUSY, GAVE_UP, LAYER, ROWS, Mailbox
from stages.kernels.reference import Kernels
from stages.messages import STEP_ROWS
from stages.weights.spec import ModelSpec

_IDLE_POLLS = 20_000_000  # some tens of milliseconds, so that a stream of windows never sleeps
_TIMED_EXPERTS = 48
_SETTLING_SECONDS = 0.1  # the system may wake several threads on one core, and part them later


def _word(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    return builder.gep(
        context.make_array(signature.args[0])(context, builder, values[0]).data, [values[1]]
    )


@intrinsic
def _observe(typing: Any, words: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(_word(context, builder, signature, values), "acquire", 4)

    return types.int32(words, types.int64), generate


@intrinsic
def _publish(typing: Any, words: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store_atomic(values[2], _word(context, builder, signature, values), "release", 4)

    return types.void(words, types.int64, types.int32), generate


@kernel
def _compute(
    x: Floats,
    chosen: Indices,
    shares: Floats,
    matrices: Ints,
    experts: int,
    out: Floats,
    board: Ints,
) -> None:
    """Set each row of `out` to the sum of its chosen experts; those below 0 are not ours."""
    count, width = np.count_nonzero(chosen >= 0), x.shape[1]
    inputs, outputs = np.empty((count, width), np.float32), np.zeros((count, width), np.float32)
    own, weights = np.empty((count, 1), np.int64), np.empty((count, 1), np.float32)
    rows, pair = np.empty(count, np.int64), 0
    for row in range(len(chosen)):
        for rank in range(chosen.shape[1]):
            if chosen[row, rank] >= 0:
                rows[pair], own[pair, 0], weights[pair, 0] = (
                    row,
                    chosen[row, rank],
                    shares[row, rank],
                )
                for i in range(width):
                    inputs[pair, i] = x[row, i]
                pair += 1
        for i in range(width):
            out[row, i] = 0
    products.add_experts(
        inputs, own, weights, experts, matrices, outputs, len(board), address(board)
    )
    for pair in range(count):
        for i in range(width):
            out[rows[pair], i] += outputs[pair, i]


@kernel
def _serve(
    words: Indices,
    x: Floats,
    chosen: Indices,
    shares: Floats,
    out: Floats,
    layers: Ints,
    experts: int,
    board: Ints,
) -> None:
    idle = 0
    while idle < _IDLE_POLLS:
        asked = _observe(words, ASKED)
        if asked != words[ANSWERED]:
            _compute(x, chosen[: words[ROWS]], shares, layers[words[LAYER]], experts, out, board)
            _publish(words, ANSWERED, asked)
        idle = 0 if _observe(words, BUSY) else idle + 1


_follow = inline(team.follow)


@kernel
def _help(board: Ints, helper: int) -> None:
    _follow((address(board), helper))


def empty_mailbox(spec: ModelSpec, device: torch.device) -> Mailbox:
    assert spec.moe
    pinned = partial(torch.zeros, pin_memory=device.type == "cuda")
    rows, pairs = (STEP_ROWS, spec.width), (STEP_ROWS, spec.moe.experts_used)
    return Mailbox(
        words=pinned(GAVE_UP + 16, dtype=torch.int32),
        x=pinned(rows),
        chosen=pinned(pairs, dtype=torch.int32),
        shares=pinned(pairs),
        out=pinned(rows),
        pending=torch.zeros(2, dtype=torch.int32, device=device),
    )


class CpuPool:
    """`with pool:` keeps the threads awake for a window, and raises if the GPU gave up."""

    def __init__(
        self, hosts: Sequence[HostExperts], spec: ModelSpec, device: torch.device, threads: int
    ) -> None:
        assert spec.moe
        self._experts, self._threads = spec.moe.experts, threads
        on_host = Kernels(torch.device("cpu"), exact=False)
        self._layers = np.array(
            [[products.describe(on_host.place(s), exact=False) for s in h.stacks] for h in hosts]
        )
        self.mailbox = empty_mailbox(spec, device)
        self._words, *self._letters = (part.numpy() for part in self.mailbox[:-1])
        self._thread = ThreadPoolExecutor(1, "experts")
        self._helpers = ThreadPoolExecutor(threads, "expert-helper")
        dismiss_team()
        board = team.empty_board(1)
        team.send_home(board)
        _help(board, 0)  # compiles it
        self._serving = self._thread.submit(self._serve)
        self._serving.result()  # it has compiled, found nothing to do, and returned

    def seconds_an_expert(self) -> float:
        """Time experts from all over RAM, one at a time as misses come."""
        x, _, shares, out = map(np.ones_like, self._letters)
        seconds: list[float] = []
        with self._team() as board:
            while len(seconds) < _TIMED_EXPERTS or sum(seconds) < _SETTLING_SECONDS:
                turn = len(seconds)
                layer = self._layers[turn % len(self._layers)]
                chosen = np.full((1, 1), turn * 7 % self._experts, np.int32)
                start = time.perf_counter()
                _compute(x, chosen, shares, layer, self._experts, out, board)
                seconds.append(time.perf_counter() - start)
        return float(np.median(seconds[-_TIMED_EXPERTS:]))

    def __enter__(self) -> None:
        self._words[BUSY] = 1
        # One more call is queued behind a running one, which may be just about to return.
        if self._serving.running() or self._serving.done():
            self._serving = self._thread.submit(self._serve)

    def __exit__(self, *_: object) -> None:
        self._words[BUSY] = 0
        if self._words[GAVE_UP]:
            raise DeviceError("the CPU threads that compute missed experts stopped answering")

    def _serve(self) -> None:
        with self._team() as board:
            _serve(self._words, *self._letters, self._layers, self._experts, board)

    @contextmanager
    def _team(self) -> Iterator[Ints]:
        board = team.empty_board(self._threads)
        try:
            for helper in range(1, self._threads):
                self._helpers.submit(_help, board, helper)
            yield board
        finally:
            team.send_home(board)
