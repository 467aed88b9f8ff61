"""Lists the GPU kernels of a decode window and of a prompt, with the time that each adds.

    python benchmarks/profile_window.py MODEL [--prompt-tokens 4096] [--depth 0]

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

from stages.messages import PAGE_TOKENS, Admission, Capacity, Sampling, Segment, StagePlan, Window
from stages.runner import Runner
from stages.weights.checkpoint import open_checkpoint

SAMPLING = Sampling(temperature=1.0, top_k=20, top_p=0.95)


class Feeder:
    """Runs windows of random tokens through a whole model in this process."""

    def __init__(self, model: Path, context: int, window_rows: int) -> None:
        spec = open_checkpoint(model).spec
        pages = -(-context // PAGE_TOKENS)
        capacity = Capacity(slots=1, pages=pages, context_tokens=context, window_rows=window_rows)
        plan = StagePlan(
            model_path=str(model),
            device="cuda:0",
            first_layer=0,
            end_layer=spec.layers,
            capacity=capacity,
            exact=False,
            threads=8,
        )
        self.runner, self.end = Runner(plan, lambda *_: None), 0
        self._vocab, self._rng = spec.vocab, np.random.default_rng(0)

    def feed(self, rows: int, *, restart: bool = False) -> None:
        start = 0 if restart else self.end
        self.end = start + rows
        segment = Segment(
            slot=0,
            start=start,
            tokens=self._rng.integers(self._vocab, size=rows).tolist(),
            settled=self.end,
            pages=list(range(start // PAGE_TOKENS, -(-self.end // PAGE_TOKENS))),
            outputs=1,
            admission=None if start else Admission(SAMPLING, rows),
        )
        self.runner.run(Window(0, [segment]), None)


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
    charges: dict[str, list[float]] = defaultdict(list)
    previous, previous_name = events[0].time_range.start, ""
    for event in events:
        # One kernel multiplies every matrix; what ran before it tells which.
        generic = event.name.startswith(("_project", "nvjet"))
        name = f"{event.name[:30]} after {previous_name[:24]}" if generic else event.name[:60]
        charges[name].append(event.time_range.end - previous)
        previous, previous_name = event.time_range.end, event.name
    total = sum(map(sum, charges.values())) / 1e3
    print(f"{title}: {statistics.median(seconds) * 1e3:.2f} ms, {total:.2f} ms on the GPU")
    for name, times in sorted(charges.items(), key=lambda item: -sum(item[1]))[:24]:
        print(f"  {sum(times):9.0f} µs {len(times):4} x {statistics.median(times):8.1f}  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--prompt-tokens", type=int, default=4096)
    parser.add_argument("--depth", type=int, default=0)
    args = parser.parse_args()
    rows = args.prompt_tokens
    feeder = Feeder(args.model, args.depth + rows + 128, rows)
    report(f"prompt of {rows}", lambda: feeder.feed(rows, restart=True), 3)
    feeder.feed(1, restart=True)
    while feeder.end < args.depth:
        feeder.feed(min(rows, args.depth - feeder.end))
    report(f"decode at {args.depth}", lambda: feeder.feed(1), 64)


if __name__ == "__main__":
    main()
