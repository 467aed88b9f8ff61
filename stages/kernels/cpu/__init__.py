"""Numba kernels on the packed weights."""

import torch

from stages.kernels.reference import Kernels


class CpuKernels(Kernels):
    def __init__(self, device: torch.device, *, exact: bool, threads: int) -> None:
        super().__init__(device, exact=exact)
