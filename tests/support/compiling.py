"""Compiles the GPU kernels for a card that need not be there.

    python -m tests.support.compiling CAPABILITY [MODEL [tight]]

prints a JSON line for each kernel that the model runs, or else for each format's decoder.
Triton's interpreter must be off.
"""

import json
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from stages.experts.pool import empty_mailbox
from stages.kernels.gpu import GpuKernels
from stages.kernels.gpu.launch import Launcher
from stages.kernels.gpu.mailbox import collect
from stages.kernels.gpu.project import _project
from stages.kernels.operands import Work
from stages.warm_up import warm_up_windows
from stages.weights.formats import FORMATS
from tests.support.blocks import random_packed
from tests.support.pipeline import Pipeline


class AbsentCard:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, capability):
        self._target = GPUTarget("cuda", capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self._target


def compiling_kernels(capability):
    """Return a backend that launches nothing, and the list that its compiled kernels go to."""
    triton.runtime.driver.set_active(AbsentCard(capability))
    kernels, compiled = GpuKernels(torch.device("cpu"), divmod(capability, 10)), []
    launch = Launcher.__call__

    def compile_only(self, *args, **constants):
        self._compile_only = True
        kernel = launch(self, *args, **constants)
        if isinstance(kernel, triton.compiler.CompiledKernel) and kernel not in compiled:
            compiled.append(kernel)

    Launcher.__call__ = compile_only
    kernels.compile = lambda *_: None
    # Without a card nothing is pinned; experts that are staged take the same kernel.
    staged = torch.zeros(1, dtype=torch.uint8), torch.zeros(1, dtype=torch.int32)
    kernels.fetch = partial(kernels.fetch, staged=staged)
    return kernels, compiled


def full_size_warm_up(capacity, full_size):
    return warm_up_windows(capacity, full_size=True)


def first_of_each_tile(launch):
    """A model has dozens of dense products, whose shared memory follows from their tiles alone."""
    seen = set()

    def launch_if_new(self, kernel, grid, *args, **options):
        tile = (args[-1], options["num_warps"]) if kernel is _project else object()
        if tile not in seen:
            seen.add(tile)
            launch(self, kernel, grid, *args, **options)

    return launch_if_new


def compile_mailbox(kernels, spec):
    box = empty_mailbox(spec, kernels.device)
    kernels.post(box, 0, Work(box.x.half(), box.chosen, box.shares), box.words)
    collect(kernels.launch, box, box.out)


def main(capability, model=None, memory="roomy"):
    kernels, compiled = compiling_kernels(int(capability))
    if model:
        Launcher.__call__ = first_of_each_tile(Launcher.__call__)
        options = {"slots": 2, "drafts": 2, "step_rows": 32}
        if memory == "tight":
            options |= {"kv_int8": True, "cache_share": 0.5, "drafts": 0}
        with mock.patch("stages.runner.warm_up_windows", full_size_warm_up):
            pipeline = Pipeline(Path(model), kernels=kernels, exact=False, context=192, **options)
        if memory == "tight":
            compile_mailbox(kernels, pipeline.spec)
    else:
        for name in FORMATS:
            table = kernels.place(random_packed(name, (16, 256)))
            kernels.embed(table, torch.zeros(1, dtype=torch.int32))
    for kernel in compiled:
        name = f"{kernel.src.fn.__module__}.{kernel.name}"
        print(json.dumps({"name": name, "shared": kernel.metadata.shared}))


if __name__ == "__main__":
    main(*sys.argv[1:])
