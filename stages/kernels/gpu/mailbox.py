"""Hands missed experts to the CPU pool, and adds its answer, without leaving the graph."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from stages.kernels import operands
from stages.kernels.gpu.intrinsics import await_inputs, fence_system
from stages.kernels.gpu.launch import Launcher
from stages.kernels.operands import Mailbox, Work
from stages.messages import STEP_ROWS

_ASKED, _LAYER, _ROWS, _ANSWERED, _GAVE_UP = map(
    tl.constexpr,
    (operands.ASKED, operands.LAYER, operands.ROWS, operands.ANSWERED, operands.GAVE_UP),
)
_COLUMNS = tl.constexpr(4096)
PATIENCE_POLLS = 20_000_000  # each crosses the link twice: some tens of seconds


@triton.jit(do_not_specialize=["layer", "rows"])
def _post(
    work: tl.tuple,
    places: tl.tensor,
    mailbox: tl.tuple,
    layer: tl.int32,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    USED: tl.constexpr,
    PAIRS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    x, chosen, shares = work
    words, their_x, their_chosen, their_shares, _, pending = mailbox
    await_inputs(PDL)
    pair = tl.arange(0, PAIRS)
    real, serial = pair < rows * USED, tl.load(pending + 1) + 1
    expert = tl.load(chosen + pair, real, 0)
    theirs = real & (tl.load(places + expert) < 0)
    asks = tl.max(theirs.to(tl.int32), 0)
    tl.store(pending, asks)
    if asks:
        tl.store(their_chosen + pair, tl.where(theirs, expert, -1), real)
        tl.store(their_shares + pair, tl.load(shares + pair, real), real)
        for first in range(0, rows * WIDTH, _COLUMNS):
            index = first + tl.arange(0, _COLUMNS)
            tl.store(
                their_x + index, tl.load(x + index, index < rows * WIDTH), index < rows * WIDTH
            )
        tl.store(words + _LAYER, layer)
        tl.store(words + _ROWS, rows)
        tl.debug_barrier()
        tl.store(pending + 1, serial)
        fence_system()
        tl.store(words + _ASKED, serial)


def post(launch: Launcher, mailbox: Mailbox, layer: int, work: Work, places: Tensor) -> None:
    (rows, width), used = work.x.shape, mailbox.chosen.shape[1]
    pairs = triton.next_power_of_2(STEP_ROWS * used)
    launch(
        _post,
        (1,),
        work,
        places,
        mailbox,
        layer,
        rows,
        width,
        used,
        pairs,
        num_warps=8,
        num_stages=1,
    )


@triton.jit(do_not_specialize=["count", "patience"])
def _collect(
    out: tl.tensor, mailbox: tl.tuple, count: tl.int32, patience: tl.int32, PDL: tl.constexpr
) -> None:
    words, _, _, _, their_out, pending = mailbox
    await_inputs(PDL)
    if tl.load(pending):
        serial = tl.load(pending + 1)
        while (patience > 0) & (tl.load(words + _ANSWERED, volatile=True) != serial):
            patience -= 1
            if patience % 1024 == 0:  # once one wait has failed, the window's others end at once
                patience *= 1 - tl.load(words + _GAVE_UP, volatile=True)
        if patience == 0:
            tl.store(words + _GAVE_UP, 1)
        fence_system()
        index = tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS)
        theirs = tl.load(their_out + index, index < count, volatile=True)
        tl.store(out + index, tl.load(out + index, index < count) + theirs, index < count)


def collect(launch: Launcher, mailbox: Mailbox, out: Tensor) -> None:
    grid = (triton.cdiv(out.numel(), _COLUMNS.value),)
    launch(_collect, grid, out, mailbox, out.numel(), PATIENCE_POLLS, num_stages=1)
