"""A stage's process: it opens a device, loads its layers and then runs windows off a link.

Importing this does not import torch, which must first see the environment that the stage is given.
"""

from __future__ import annotations

import gc
import math
import os
import socket
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec
import psutil
from msgspec.structs import replace

from stages import probe
from stages.errors import DeviceError, StrataError
from stages.link import Receiver, Route, Sender
from stages.messages import Segment, StagePlan, Verdict, Window

if TYPE_CHECKING:
    from stages.runner import Runner


_LOAD_SECONDS = 2.0  # work this long ago weighs 1/e in the busy share


class Counters(msgspec.Struct):
    windows: int = 0
    rows: int = 0
    busy_seconds: float = 0.0
    decode_windows: int = 0  # those whose rows are all outputs
    decode_rows: int = 0
    decode_seconds: float = 0.0

    def count(self, window: Window, seconds: float) -> None:
        rows = window.rows
        self.windows += 1
        self.rows += rows
        self.busy_seconds += seconds
        if rows and rows == sum(segment.outputs for segment in window.segments):
            self.decode_windows += 1
            self.decode_rows += rows
            self.decode_seconds += seconds


class Load:
    """The share of the recent past that was spent on windows, the one in hand included."""

    def __init__(self) -> None:
        self._state = 0.0, 0.0, False  # one value, since another thread reads it

    def turn(self, now: float, *, busy: bool) -> None:
        self._state = self.share(now), now, busy

    def share(self, now: float) -> float:
        share, since, busy = self._state
        return busy + (share - busy) * math.exp(min(since - now, 0) / _LOAD_SECONDS)


def _without_pixels(segment: Segment) -> Segment:
    if not (segment.admission and segment.admission.images):
        return segment
    images = [replace(image, pixels=b"") for image in segment.admission.images]
    return replace(segment, admission=replace(segment.admission, images=images))


def run_windows(runner: Runner, route: Route, counters: Counters, load: Load) -> None:
    """Pass windows on to the next stage, or answer them if this is the last. Never returns."""
    inbound: Receiver[Window] = Receiver(route.inbound, Window)
    outbound = Sender(route.outbound, route.on_lost)
    while True:
        window = inbound.receive(spin=route.spin)
        residuals = inbound.receive_payload() if window.stage_seconds else None
        outbound.release_payload()  # the runner is about to overwrite it
        start = time.perf_counter()
        load.turn(start, busy=True)
        result = runner.run(window, residuals)
        seconds = time.perf_counter() - start
        starts, times = [*window.stage_starts, start], [*window.stage_seconds, seconds]
        if isinstance(result, Verdict):
            outbound.send(replace(result, stage_starts=starts, stage_seconds=times))
        else:
            segments = list(map(_without_pixels, window.segments))
            onward = replace(window, segments=segments, stage_starts=starts, stage_seconds=times)
            outbound.send(onward, result.ravel().data)
        counters.count(window, seconds)
        load.turn(start + seconds, busy=False)


def portable_error(error: Exception, cache_flags: str | None = None) -> StrataError:
    """Return an error that the launcher can show, and can unpickle without torch.

    `cache_flags` are those to lower if the process has an expert cache, which fills its card.
    """
    if isinstance(error, StrataError):
        return error
    text = str(error).partition("\n")[0]
    # CUDA, MPS and XPU say the first; torch's CPU allocator and the kernel say the others.
    phrases = ("out of memory", "can't allocate memory", "cannot allocate memory")
    if isinstance(error, MemoryError) or any(phrase in text.lower() for phrase in phrases):
        detail = ". ".join(text.split(". ")[:2]) or type(error).__name__
        remedy = "lower --max-context or --prefill"
        if "out of memory" in text.lower():  # on a card
            remedy = f"lower {cache_flags}" if cache_flags else remedy
            remedy += ", or raise --vram-reserve-mib if other programs use the card"
        return DeviceError(f"out of memory ({detail}); {remedy}")
    return StrataError("internal error\n" + "".join(traceback.format_exception(error)).rstrip())


def cap_allocator(allowed_bytes: int) -> None:
    import torch

    _, total_bytes = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction(allowed_bytes / total_bytes)


class DeviceActor:
    """A process that drives one device."""

    def __init__(self, environment: Mapping[str, str], cores: Sequence[int]) -> None:
        os.environ.update(environment)
        if cores:
            for thread in psutil.Process().threads():
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, cores)
        # Thread pools, CUDA's current device and torch's modes all belong to a thread, and Ray
        # would spread the calls over several.
        self._device_thread = ThreadPoolExecutor(1, "device")
        self._cache_flags: str | None = None

    def open(self, device: str) -> probe.Hardware:
        return self._on_device_thread(probe.open_device, device)

    def memory(self, device: str) -> probe.Memory:
        return self._on_device_thread(probe.measure_memory, device)

    def _on_device_thread[T](self, work: Callable[..., T], *arguments: Any) -> T:
        try:
            return self._device_thread.submit(work, *arguments).result()
        except Exception as error:
            raise portable_error(error, self._cache_flags) from None


class StageActor(DeviceActor):
    """The launcher calls `open`, `memory`, `load` and `run` in turn, and the others at any time."""

    def __init__(self, environment: Mapping[str, str], cores: Sequence[int]) -> None:
        super().__init__(environment, cores)
        self._runner: Runner | None = None
        self._progress: dict[str, tuple[int, int]] = {}
        self._counters, self._busy = Counters(), Load()
        self._beside_windows: Callable[[], AbstractContextManager[Any]] = nullcontext
        self._failure: StrataError | None = None

    def load(self, plan: StagePlan, allowed_bytes: int) -> None:
        """Load the layers. On a CUDA card torch may take `allowed_bytes` and no more."""
        self._cache_flags = "--expert-cache or --prefill" if plan.experts else None
        self._on_device_thread(self._load, plan, allowed_bytes)

    def run(self, route: Route) -> None:
        route = route._replace(on_lost=partial(setattr, self, "_failure"))
        try:
            self._on_device_thread(run_windows, self._runner, route, self._counters, self._busy)
        except StrataError as error:
            self._failure = error
            raise

    def progress(self) -> dict[str, tuple[int, int]]:
        """Return how much is done and the total, for each phase of loading that has begun."""
        return dict(self._progress)

    def pulse(self) -> int:
        """Return the windows finished. Unlike `describe`, this never touches the device."""
        if self._failure:
            raise self._failure
        return self._counters.windows

    def describe(self) -> dict[str, Any]:
        with self._beside_windows():
            account = self._runner.describe() if self._runner else {}
        return {
            **account,
            "busy_share": self._busy.share(time.perf_counter()),
            "pid": os.getpid(),
            "node": socket.gethostname(),
            **msgspec.structs.asdict(self._counters),
        }

    def _load(self, plan: StagePlan, allowed_bytes: int) -> None:
        import torch

        from stages.runner import Runner

        def report(phase: str, done: int, total: int) -> None:
            self._progress[phase] = done, total

        if plan.device.startswith("cuda"):
            cap_allocator(allowed_bytes)
            # On the windows' stream, a read of the expert counters would queue among their kernels.
            self._beside_windows = partial(torch.cuda.stream, torch.cuda.Stream(plan.device))
        self._runner = Runner(plan, report)
        # A full collection walks all of torch's objects, which takes as long as many windows.
        gc.collect()
        gc.freeze()
