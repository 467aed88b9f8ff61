"""A helper GPU's process. Like a stage's, it imports torch only once it has its environment."""

from __future__ import annotations

import gc
import os
from collections.abc import Mapping, Sequence
from concurrent import futures
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any

from stages.actor import DeviceActor, cap_allocator
from stages.errors import StrataError
from stages.messages import StagePlan
from stages.weights.checkpoint import open_checkpoint

if TYPE_CHECKING:
    from stages.experts.helper import Helper


class HelperActor(DeviceActor):
    """The launcher calls `open`, `memory`, `load` and `run` before it loads the stages."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        super().__init__(environment, ())
        self._cache_flags = "--expert-cache-device1"
        self._helpers: list[Helper] = []
        self._account: dict[str, str | None] = {}
        self._failure: StrataError | None = None

    def load(self, stages: Sequence[StagePlan], device: str, allowed_bytes: int) -> None:
        """Make room for these stages' experts. They send for them as they load."""
        self._on_device_thread(self._load, stages, device, allowed_bytes)

    def run(self) -> None:
        try:
            self._on_device_thread(self._serve)
        except StrataError as error:
            self._failure = error
            raise

    def pulse(self) -> None:
        if self._failure:
            raise self._failure

    def describe(self) -> dict[str, Any]:
        requests = sum(helper.requests for helper in self._helpers)
        return {**self._account, "pid": os.getpid(), "requests": requests}

    def _load(self, stages: Sequence[StagePlan], device: str, allowed_bytes: int) -> None:
        import torch

        from stages.experts.helper import Helper
        from stages.kernels.choose import choose_kernels
        from stages.kernels.reference import Kernels

        kernels, notice = Kernels(torch.device(device), exact=False), None
        if device.startswith("cuda"):
            cap_allocator(allowed_bytes)
            spec = open_checkpoint(Path(stages[0].model_path)).spec
            kernels, notice = choose_kernels(kernels.device, spec, exact=False, threads=1)
        self._helpers = [Helper(stage, kernels) for stage in stages]
        self._account = {"kernels": kernels.name, "notice": notice}
        gc.collect()
        gc.freeze()

    def _serve(self) -> None:
        """Give each stage a thread. They end only if one fails."""
        stop = Event()
        with futures.ThreadPoolExecutor(len(self._helpers), "helper") as threads:
            loops = [threads.submit(helper.serve, stop) for helper in self._helpers]
            futures.wait(loops, return_when=futures.FIRST_COMPLETED)
            stop.set()
        for loop in loops:
            loop.result()
