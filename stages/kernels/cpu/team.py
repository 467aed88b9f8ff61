"""Threads that take tasks from a leader within a microsecond, and that it never waits to wake.

OpenMP waits for every thread at the end of every loop, and lets its threads sleep between loops
when a process has several teams. Either costs more than a missed expert may.

A team shares a board of int64: a line with the job, and a line for each helper that says whether
it is at work. The job's serial is odd while helpers may join in, and negative to send them home.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from stages.kernels.cpu.instructions import pause
from stages.kernels.cpu.vectors import Memory, Value, loop, when, while_true

APART_BYTES = 128  # between what different threads write: processors fetch cache lines in pairs
_WORKER, _DATA = 8, 16  # follow the serial
_POLLS_A_YIELD = 64  # a thread with work to do may be waiting for this core
_POLLS_AWAKE = 1 << 19  # some tens of milliseconds; then a helper naps, as through a long prompt
_NAP_MICROSECONDS = 200


def empty_board(threads: int) -> NDArray[np.int64]:
    return np.zeros((threads, APART_BYTES // 8), np.int64)


def send_home(board: NDArray[np.int64]) -> None:
    board[0, 0] = -1


def _wait(polls: Value) -> None:
    pause(polls.builder)
    status = polls.astype(np.int32)
    with when(((polls + 1) % _POLLS_A_YIELD).equals(0)):
        status.call("sched_yield")
    with when(polls > _POLLS_AWAKE):
        status.call("usleep", status.like(_NAP_MICROSECONDS))


def lead(board: Value, threads: Value, worker: Memory, data: Memory) -> None:
    """Call `worker(data)` here, and on each helper that comes before that call returns."""
    job = board.as_address()
    (job + _WORKER).store(worker)
    (job + _DATA).store(data)
    serial = job.peek()
    job.publish(serial + 1)
    worker.run(data)
    job.publish(serial + 2)
    polls = board.like(0).variable()
    with loop(1, threads) as helper, while_true(lambda: (job + helper * APART_BYTES).peek() > 0):
        _wait(polls.get())
        polls.set(polls.get() + 1)


def follow(board: Value, helper: Value) -> None:
    """Join in each job until sent home. Helpers count from 1."""
    job = board.as_address()
    at_work = job + helper * APART_BYTES
    done, polls = board.like(0).variable(), board.like(0).variable()
    with while_true(lambda: job.peek() > -1):
        serial = job.peek()
        with when((serial > done.get()) & (serial & 1).equals(1)):
            # Either the leader sees this before it leaves, or the helper sees that the job is over.
            at_work.publish(board.like(1))
            with when(job.peek().equals(serial)):
                worker, data = ((job + at).load(np.int64).as_address() for at in (_WORKER, _DATA))
                worker.run(data)
            at_work.publish(board.like(0))
            done.set(serial)
            polls.set(board.like(0))
        _wait(polls.get())
        polls.set(polls.get() + 1)
