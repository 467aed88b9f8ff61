"""Lists the GPU kernels of a prompt and of a decode window, with the time that each adds.

    python benchmarks/profile_window.py MODEL [--rows 4 --drafts 3] [--streams 32] [--depth 16384]

Kernels overlap under dependent launch, so each is charged from its predecessor's end to its own.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from stages.messages import (
    PAGE_TOKENS,
    Admission,
    Capacity,
    ExpertPlan,
    Sampling,
    Segment,
    StagePlan,
    Window,
)
from stages.runner import Runner
from stages.weights.checkpoint import open_checkpoint

SAMPLING = Sampling(temperature=1.0, top_k=20, top_p=0.95)


class Feeder:
    """Runs windows of random tokens through a whole model in this process."""

    def __init__(self, model: Path, capacity: Capacity, experts: ExpertPlan | None = None) -> None:
        spec = open_checkpoint(model).spec
        plan = StagePlan(
            model_path=str(model),
            device="cuda:0",
            first_layer=0,
            end_layer=spec.layers,
            capacity=capacity,
            exact=False,
            threads=12,
            experts=experts,
        )
        self.runner, self._capacity = Runner(plan, lambda *_: None), capacity
        self._vocab, self._rng = spec.vocab, np.random.default_rng(0)
        self._ends = [0] * capacity.slots

    def prompt(self, tokens: int, slot: int = 0) -> None:
        self._ends[slot] = 0
        while rows := min(self._capacity.window_rows, tokens - self._ends[slot]):
            self.runner.run(Window(0, [self._segment(slot, rows, rows, 0)]), None)

    def decode(self, streams: int = 1, rows: int = 1, drafts: int = 0) -> None:
        """The first row of each segment is kept."""
        segments = [self._segment(slot, rows, 1, drafts) for slot in range(streams)]
        self.runner.run(Window(0, segments), None)

    def _segment(self, slot: int, rows: int, kept: int, drafts: int) -> Segment:
        start, slots = self._ends[slot], self._capacity.slots
        self._ends[slot] += kept
        pages = range(start // PAGE_TOKENS, -(-(start + rows + drafts) // PAGE_TOKENS))
        return Segment(
            slot=slot,
            start=start,
            tokens=self._rng.integers(self._vocab, size=rows).tolist(),
            settled=start + kept,
            pages=[page * slots + slot for page in pages],
            outputs=rows - kept + 1,
            drafts=drafts,
            admission=None if start else Admission(SAMPLING, rows),
        )


def report(title: str, window: Callable[[], None], repeats: int) -> None:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        window()
        seconds.append(time.perf_counter() - start)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        window()
    events = [event for event in profile.events() if event.device_type.name == "CUDA"]
    events.sort(key=lambda event: event.time_range.end)
    # Before the first kernel the GPU only waits for the host, which the profiler slows.
    events = events[next(i for i, event in enumerate(events) if event.name.startswith("_")) :]
    charges: dict[str, list[float]] = defaultdict(list)
    previous, previous_name = events[0].time_range.start, ""
    for event in events:
        # One kernel multiplies every matrix; what ran before it tells which.
        generic = event.name.startswith("_project")
        name = f"{event.name} after {previous_name[:24]}" if generic else event.name[:60]
        charges[name].append(event.time_range.end - previous)
        previous, previous_name = event.time_range.end, event.name
    total = sum(map(sum, charges.values())) / 1e3
    print(f"{title}: {statistics.median(seconds) * 1e3:.2f} ms, {total:.2f} ms on the GPU")
    for name, times in sorted(charges.items(), key=lambda item: -sum(item[1]))[:20]:
        print(f"  {sum(times):9.0f} µs {len(times):4} x {statistics.median(times):8.1f}  {name}")


def capacity_for(streams: int, context: int, prefill: int, rows: int, drafts: int) -> Capacity:
    return Capacity(
        slots=streams,
        pages=streams * -(-context // PAGE_TOKENS),
        context_tokens=context,
        window_rows=prefill,
        step_rows=max(streams * rows, 16),
        unsettled_rows=rows - 1,
        drafts=drafts,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    for name, default in [
        ("prompt", 4096),
        ("depth", 1),
        ("streams", 1),
        ("rows", 1),
        ("drafts", 0),
    ]:
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument(
        "--cache-mib", type=int, help="keep the experts in RAM, behind such a cache"
    )
    args = parser.parse_args()
    context = max(args.prompt, args.depth) + 128
    capacity = capacity_for(args.streams, context, args.prompt, args.rows, args.drafts)
    feeder = Feeder(
        args.model, capacity, args.cache_mib and ExpertPlan(cache_bytes=args.cache_mib << 20)
    )
    report("prompt", lambda: feeder.prompt(args.prompt), 3)
    for slot in range(args.streams):
        feeder.prompt(args.depth, slot)
    report("decode", lambda: feeder.decode(args.streams, args.rows, args.drafts), 64)


if __name__ == "__main__":
    main()
