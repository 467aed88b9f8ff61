"""What the user sees while the stages load."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from stages.messages import PAGE_TOKENS, Capacity
from strata.cluster.fitter import StageBytes, format_bytes
from strata.settings.report import print_line

_LINE_SECONDS = 5


class LoadingBars:
    """A bar for each stage and phase. A log gets a line at each end, and a few between."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._bars = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            TextColumn("{task.fields[amount]}"),
            TimeElapsedColumn(),
            console=console,
            disable=not console.is_terminal,
        )
        self._tasks: dict[str, TaskID] = {}
        self._printed: dict[str, tuple[str, float]] = {}  # the amount, and when

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bars.stop()

    def update(self, stage: int, phases: Mapping[str, tuple[int, int]]) -> None:
        for phase, (done, total) in phases.items():
            title, amount = f"stage {stage} {phase}", f"{done} of {total} kernels"
            if phase == "load":
                amount = f"{format_bytes(done)} of {format_bytes(total)}"
            if self._console.is_terminal:
                if title not in self._tasks:
                    self._tasks[title] = self._bars.add_task(title, amount=amount)
                self._bars.update(self._tasks[title], completed=done, total=total, amount=amount)
            else:
                self._print(title, amount, finished=done == total)

    def _print(self, title: str, amount: str, *, finished: bool) -> None:
        printed, when = self._printed.get(title, (None, -_LINE_SECONDS))
        if amount != printed and (finished or time.monotonic() - when >= _LINE_SECONDS):
            print_line(self._console, f"{title}: {amount}")
            self._printed[title] = amount, time.monotonic()


def print_stage(
    console: Console, stage: Mapping[str, Any], planned: StageBytes, capacity: Capacity
) -> None:
    """Print what a loaded stage runs on, and where its memory went."""
    (first, last), index = stage["layers"], stage["index"]
    parts = planned._asdict() | stage["bytes"]
    memory = ", ".join(
        f"{use.replace('_', ' ')} {format_bytes(count)}" for use, count in parts.items()
    )
    room = (
        f"slots {capacity.slots}, pages {capacity.pages:,} of {PAGE_TOKENS} tokens "
        f"(+{capacity.parked_pages:,} in RAM), "
        f"checkpoints {capacity.checkpoints} (+{capacity.parked_checkpoints} in RAM)"
    )
    print_line(
        console,
        f"stage {index} on {stage['device']} ({stage['device_model']}): layers {first}-{last}, "
        f"{stage['kernels']} kernels; {memory}; {room}",
    )
    if stage["notice"]:
        print_line(console, f"stage {index}: {stage['notice']}", "yellow")
