"""Starts Triton kernels in the form that suits the card, and compiles them ahead."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import triton


class Launcher:
    """Launches kernels whose last parameter is `PDL`; see `intrinsics.await_inputs`."""

    def __init__(self, capability: tuple[int, int]) -> None:
        # Cards before Hopper lack dependent launch, and most have 99 KB of shared memory a block.
        self.dependent = capability >= (9, 0)
        self.roomy = capability[0] in (9, 10)
        self._options = {
            "arch": "sm{}{}".format(*capability),
            "enable_fp_fusion": True,  # which Triton 3.10 no longer assumes
            "PDL": self.dependent,
            "launch_pdl": self.dependent,
        }
        self._compile_only = False
        _settle_cache_keys()

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> Any:
        given = map(_without_absent, args)
        return kernel.run(
            *given, grid=grid, warmup=self._compile_only, **constants, **self._options
        )

    def compile(self, work: Callable[[], None], progress: Callable[[int, int], None]) -> None:
        """Compile, side by side, every kernel that `work` launches, and run none of them."""
        self._compile_only = True
        try:
            with ThreadPoolExecutor(os.cpu_count()) as pool, triton.AsyncCompileMode(pool) as mode:
                work()
                for done, _ in enumerate(as_completed(mode.raw_futures), 1):
                    progress(done, len(mode.raw_futures))
        finally:
            self._compile_only = False


def _settle_cache_keys() -> None:
    """Triton's key for a kernel depends on which functions it has hashed before.

    Without a fixed order, a change of flags could compile everything again.
    """
    for name in sorted(name for name in list(sys.modules) if name.startswith(f"{__package__}.")):
        for value in vars(sys.modules[name]).values():
            if isinstance(value, triton.JITFunction):
                _ = value.cache_key


def _without_absent(arg: Any) -> Any:
    """Triton takes no None inside a tuple, so a named tuple loses its absent, last parts."""
    return tuple(part for part in arg if part is not None) if hasattr(arg, "_fields") else arg
