"""Where a stage's experts wait: pinned in RAM, or in the model's mapped file."""

from __future__ import annotations

import ctypes
import mmap
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stages.experts.arena import STACKS
from stages.weights.checkpoint import Checkpoint
from stages.weights.formats import Packed

_LIBC = ctypes.CDLL(None)


class HostExperts:
    """One layer's gate, up and down stacks, always in the file's own layout.

    If the GPU can read them, `pinned` is uint8 [experts, bytes]: the three side by side.
    """

    def __init__(self, stacks: Sequence[Packed], pinned: Tensor | None = None) -> None:
        self.stacks, self.pinned = list(stacks), pinned
        self.nbytes = sum(stack.data.nbytes for stack in stacks)
        self._kept: set[int] = set()

    def copy_to(self, row: NDArray[np.uint8], expert: int, offsets: Sequence[int]) -> None:
        """Write an expert's matrices side by side."""
        for stack, start in zip(self.stacks, offsets, strict=False):
            matrix = stack.data[expert].reshape(-1)
            row[start : start + len(matrix)] = matrix

    def lock(self, experts: Iterable[int]) -> bool:
        """Keep these in RAM, reading them if need be; return whether the system allows it."""
        self._kept |= (new := set(experts))
        return all(_on_pages(_LIBC.mlock, s.data[e]) for e in new for s in self.stacks)

    def unlock(self, experts: Iterable[int]) -> None:
        for expert in self._kept.intersection(experts):
            self._kept.remove(expert)
            for stack in self.stacks:
                _on_pages(_LIBC.munlock, stack.data[expert])

    def release(self, experts: Iterable[int]) -> None:
        """Give up the pages of those that are not to be kept."""
        for expert in set(experts) - self._kept:
            for stack in self.stacks:
                release_pages(stack.data[expert])


def mapped_experts(checkpoint: Checkpoint, layer: int) -> HostExperts:
    return HostExperts([checkpoint.matrix(f"blk.{layer}.{name}") for name in STACKS])


def release_pages(array: NDArray[Any]) -> None:
    """Give up a mapped file's pages, which are read again if they are touched."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, mmap.mmap) and not array.flags.writeable and array.flags.c_contiguous:
        _on_pages(_LIBC.madvise, array, mmap.MADV_DONTNEED)


def _on_pages(function: Any, array: NDArray[Any], *more: int) -> bool:
    """Make a system call on the pages that lie wholly within an array."""
    start = -(-array.ctypes.data // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (array.ctypes.data + array.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    return length <= 0 or not function(ctypes.c_void_p(start), ctypes.c_size_t(length), *more)


def pinned_copy(host: HostExperts, offsets: Sequence[int], threads: int) -> HostExperts | None:
    """Copy a layer's experts to RAM that the GPU reads over PCIe, or return None if it may not."""
    count, nbytes = host.stacks[0].shape[0], offsets[-1]
    memory = mmap.mmap(-1, count * nbytes, mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    experts = np.frombuffer(memory, np.uint8).reshape(count, nbytes)
    stacks = [
        replace(
            stack, data=experts[:, start : start + stack.data[0].nbytes].reshape(stack.data.shape)
        )
        for stack, start in zip(host.stacks, offsets, strict=False)
    ]

    def read(expert: int) -> None:
        host.copy_to(experts[expert], expert, offsets)

    with ThreadPoolExecutor(threads) as pool:  # the first touch of a page is slow
        list(pool.map(read, range(count)))
    for stack in host.stacks:
        release_pages(stack.data)
    tensor = torch.from_numpy(experts)
    return HostExperts(stacks, tensor) if _pin(tensor) else None


def _pin(tensor: Tensor) -> bool:
    runtime = torch.cuda.cudart()
    if runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0) != runtime.cudaError.success:
        with suppress(RuntimeError):  # the next launch reports the error, and so clears it
            torch.ones(1, device="cuda")
        return False
    weakref.finalize(tensor, runtime.cudaHostUnregister, tensor.data_ptr()).atexit = False
    return True


def pin_all(
    hosts: Sequence[HostExperts],
    offsets: Sequence[Sequence[int]],
    threads: int,
    on_read: Callable[[int], None],
) -> list[HostExperts] | None:
    pinned = []
    for host, layout in zip(hosts, offsets, strict=True):
        if not (copy := pinned_copy(host, layout, threads)):
            return None
        pinned.append(copy)
        on_read(copy.nbytes)
    return pinned
