"""What the user sees of the memory plan, and while the stages load."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any, Self

from msgspec.structs import asdict
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from stages.messages import PAGE_TOKENS
from stages.probe import Memory
from strata.cluster.fitter import format_bytes
from strata.cluster.plan import Plan
from strata.cluster.ram import RamBytes, home_of, pooled
from strata.settings.kinds import as_text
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


def describe_plan(plan: Plan) -> dict[str, Any]:
    """Return where the memory goes, as JSON."""
    return {
        "stages": [_describe_stage(plan, index) for index in range(len(plan.layers))],
        "helper": _describe_helper(plan),
        "capacity": asdict(plan.capacity),
        "ram": describe_ram(plan, pooled(plan.rams), plan.ram_bytes),
    }


def describe_ram(plan: Plan, ram: Memory, uses: RamBytes) -> dict[str, Any]:
    home = home_of(plan.config.settings) if any(plan.caches) else None
    return {"free_bytes": ram.free_bytes, "home": home, "bytes": uses._asdict()}


def _describe_stage(plan: Plan, index: int) -> dict[str, Any]:
    device, layers, cache = plan.devices[index], plan.layers[index], plan.caches[index]
    parts = plan.stage_bytes[index]._asdict()
    if context_bytes := device.memory.context_bytes:
        unused = plan.allowed_bytes[index] + parts["runtime"] - sum(parts.values())
        parts |= {"cuda_context": context_bytes, "spare": unused}
    return {
        "index": index,
        "device": plan.config.settings.devices[index],
        "device_model": device.hardware.model,
        "layers": [layers[0], layers[-1]],
        "bytes": parts,
        "expert_cache": {"slots": cache.slots, "experts": cache.experts} if cache else None,
    }


def _describe_helper(plan: Plan) -> dict[str, Any] | None:
    if not (helper := plan.helper):
        return None
    return {
        "device": plan.config.settings.helper_device,
        "device_model": helper.device_model,
        "stages": [stage for stage, nbytes in enumerate(helper.arena_bytes) if nbytes],
        "slots": helper.slots,
        "bytes": helper.parts | {"cuda_context": helper.context_bytes},
    }


def _list_bytes(parts: Mapping[str, int]) -> str:
    return ", ".join(f"{use.replace('_', ' ')} {format_bytes(n)}" for use, n in parts.items())


def print_stage(console: Console, stage: Mapping[str, Any], capacity: Mapping[str, int]) -> None:
    """Print what a stage runs on, and where its memory goes. A loaded one names its kernels."""
    (first, last), index = stage["layers"], stage["index"]
    kernels = f", {stage['kernels']} kernels" if "kernels" in stage else ""
    room = (
        f"slots {capacity['slots']}, pages {capacity['pages']:,} of {PAGE_TOKENS} tokens "
        f"(+{capacity['parked_pages']:,} in RAM), "
        f"checkpoints {capacity['checkpoints']} (+{capacity['parked_checkpoints']} in RAM)"
    )
    if cache := stage["expert_cache"]:
        slots, experts = cache["slots"], cache["experts"]
        room += f"; expert slots {slots:,} for {experts:,} experts ({slots / experts:.0%})"
    print_line(
        console,
        f"stage {index} on {stage['device']} ({stage['device_model']}): layers {first}-{last}"
        f"{kernels}; {_list_bytes(stage['bytes'])}; {room}",
    )


def print_helper(console: Console, helper: Mapping[str, Any] | None) -> None:
    if helper:
        kernels = f", {helper['kernels']} kernels" if "kernels" in helper else ""
        print_line(
            console,
            f"helper on {helper['device']} ({helper['device_model']}): "
            f"for stage {as_text(helper['stages'])}{kernels}; {_list_bytes(helper['bytes'])}; "
            f"expert slots {helper['slots']:,}",
        )


def print_ram(console: Console, ram: Mapping[str, Any], where: str = "") -> None:
    parts = {
        f"{ram['home']} experts" if use == "experts" and ram["home"] else use: count
        for use, count in ram["bytes"].items()
    }
    parts["spare"] = ram["free_bytes"] - sum(parts.values())
    available = format_bytes(ram["free_bytes"])
    print_line(console, f"RAM{where}, {available} available: {_list_bytes(parts)}")
