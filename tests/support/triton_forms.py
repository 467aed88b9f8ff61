"""The Triton backend in each form that tests run."""

import torch
from triton.runtime import interpreter

from stages.kernels.gpu import GpuKernels


def kernels_for(form):
    if form == "interpreted":
        _mend_interpreter()
        return GpuKernels(torch.device("cpu"), (9, 0))
    capability = (8, 6) if form == "sm86" else torch.cuda.get_device_capability()
    return GpuKernels(torch.device("cuda:0"), capability)


def _mend_interpreter():
    """Triton 3.6's interpreter cannot loop to a tensor under NumPy 2.4, and calls slowly."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    patched = set()

    def call(self, *args, **kwargs):
        # The launch has patched `triton.language`. Its own helpers need `core` patched, once.
        if self.fn.__module__.startswith("triton.") and self.fn.__module__ not in patched:
            patched.add(self.fn.__module__)
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*args, **kwargs)

    interpreter._patch_lang_tensor = patch_with_index
    interpreter.InterpretedFunction.__call__ = call
