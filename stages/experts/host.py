"""A layer's experts in RAM: each one's matrices side by side, in the file's own layout."""

from __future__ import annotations

import mmap
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from stages.errors import DeviceError
from stages.weights.formats import Packed


def read_experts(stacks: Sequence[Packed], offsets: Sequence[int], threads: int) -> Tensor:
    """Return uint8 [experts, bytes]. The first touch of a page is slow, so threads share it."""
    count, nbytes = stacks[0].shape[0], offsets[-1]
    memory = mmap.mmap(-1, count * nbytes, mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        memory.madvise(mmap.MADV_HUGEPAGE)
    experts = np.frombuffer(memory, np.uint8).reshape(count, nbytes)

    def read(expert: int) -> None:
        for stack, offset in zip(stacks, offsets, strict=False):
            matrix = stack.data[expert].reshape(-1)
            experts[expert, offset : offset + len(matrix)] = matrix

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, range(count)))
    return torch.from_numpy(experts)


def pin(experts: Tensor) -> None:
    """Lock the memory and map it into the GPU, whose kernels then read it over PCIe."""
    runtime = torch.cuda.cudart()
    if runtime.cudaHostRegister(experts.data_ptr(), experts.nbytes, 0) != runtime.cudaError.success:
        raise DeviceError(
            "the experts that wait in RAM could not be pinned; is that much RAM free?"
        )
    weakref.finalize(experts, runtime.cudaHostUnregister, experts.data_ptr()).atexit = False
