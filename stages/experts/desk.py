"""The memory that a stage and its helper share: a mailbox, and the helper's slots."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from stages.experts.pool import _observe, _publish
from stages.kernels.cpu.jit import Floats, Indices, kernel
from stages.kernels.operands import ANSWERED, ASKED, GAVE_UP
from stages.messages import STEP_ROWS
from stages.weights.spec import ModelSpec

# Beside a mailbox's words: the stage's latest order, and the layers of it that have arrived.
ORDERED, CARRIED = 3, ANSWERED + 1


class Letters(NamedTuple):
    """The host's side of a `Mailbox`."""

    words: Indices
    x: Floats
    chosen: Indices
    shares: Floats
    out: Floats


class Desk(NamedTuple):
    """The stage writes the tables, which are [layers, experts], only while nothing is asked."""

    letters: Letters
    homes: Indices  # the place of each expert's slot on the helper, or -1
    errands: Indices  # whether the latest order is for that expert


def open_desk(path: str, spec: ModelSpec, layers: int, *, create: bool) -> Desk:
    assert spec.moe
    rows, pairs = (STEP_ROWS, spec.width), (STEP_ROWS, spec.moe.experts_used)
    parts = [
        ("words", np.int32, (GAVE_UP + 16,)),
        ("x", np.float32, rows),
        ("chosen", np.int32, pairs),
        ("shares", np.float32, pairs),
        ("out", np.float32, rows),
        *((name, np.int32, (layers, spec.moe.experts)) for name in Desk._fields[1:]),
    ]
    record = np.asarray(np.memmap(path, np.dtype(parts), "w+" if create else "r+", shape=1))
    *letters, homes, errands = (record[name][0] for name, *_ in parts)
    return Desk(Letters(*letters), homes, errands)


@kernel
def publish(words: Indices, index: int, value: int) -> None:
    """Set a word after all that this thread has written."""
    _publish(words, index, np.int32(value))


@kernel
def has_news(words: Indices, order: int, polls: int) -> bool:
    """Wait, without the GIL, for a request or for another order than this one."""
    for _ in range(polls):
        if _observe(words, ASKED) != words[ANSWERED] or _observe(words, ORDERED) != order:
            return True
    return False
