"""Keeps a stage's other threads out of the CPU pool's way.

After each of torch's operations OpenMP's workers spin for milliseconds, on the pool's cores.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def dismiss_team() -> None:
    """Leave this thread's torch operations on one thread. A smaller team ends the idle workers."""
    torch.set_num_threads(2)
    torch.ones(1 << 17)
    torch.set_num_threads(1)


@contextmanager
def full_team(threads: int) -> Iterator[None]:
    """Give a long computation every thread, also on a stage that has dismissed them."""
    dismissed = torch.get_num_threads() < threads
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        if dismissed:
            dismiss_team()
