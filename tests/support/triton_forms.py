"""The Triton backend in each form that tests run."""

import torch
import triton.language as tl
from triton.runtime import interpreter

from stages.kernels.gpu import GpuKernels


def kernels_for(form):
    if form == "interpreted":
        _mend_interpreter()
        return GpuKernels(torch.device("cpu"), (9, 0))
    capability = (8, 6) if form == "sm86" else torch.cuda.get_device_capability()
    return GpuKernels(torch.device("cuda:0"), capability)


def _mend_interpreter():
    """Triton's interpreter gives a comparison the type of its operands, and calls slowly."""
    binary_op = interpreter.InterpreterBuilder.binary_op

    def typed_op(self, left, right, operation):
        result = binary_op(self, left, right, operation)
        if result.data.dtype == bool:
            result.dtype = tl.int1
        return result

    patched = set()

    def call(self, *args, **kwargs):
        # The launch has patched `triton.language`. Its own helpers need `core` patched, once.
        if self.fn.__module__.startswith("triton.") and self.fn.__module__ not in patched:
            patched.add(self.fn.__module__)
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*args, **kwargs)

    interpreter.InterpreterBuilder.binary_op = typed_op
    interpreter.InterpretedFunction.__call__ = call
