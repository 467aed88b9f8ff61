"""Runs the arms of a sweep that differ, one after another."""

from __future__ import annotations

import time
from collections.abc import Sequence
from io import StringIO
from typing import Any

from msgspec import structs
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from strata.bench.arms import Arm
from strata.bench.cases import Workload
from strata.bench.client import BenchError
from strata.bench.measure import started, time_workload
from strata.bench.memory import Meter
from strata.bench.ranking import ArmResult
from strata.settings import SettingsError
from strata.settings.kinds import as_text
from strata.settings.report import print_line

_LOG_LINES = 10  # shown of a server that failed


def run_sweep(arms: Sequence[Arm], workload: Workload, console: Console) -> list[ArmResult]:
    results: list[ArmResult] = []
    for index, arm in enumerate(arms):
        adjustments = list(map(str, arm.planned.adjustments))
        results.append(ArmResult(arm.values, arm.config.fingerprint, adjustments=adjustments))
        if (twin := next(i for i, other in enumerate(arms) if arm.runs_like(other))) < index:
            _mark_same(results, index, twin, console)
    workload = _for_all(arms, workload, console)
    distinct = [index for index, result in enumerate(results) if result.same_as is None]
    name = TextColumn("{task.description}", markup=False)
    columns = name, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    hidden = not console.is_terminal
    with Progress(*columns, console=console, refresh_per_second=2, disable=hidden) as progress:
        task = progress.add_task("arms", total=len(distinct))
        for index in distinct:
            print_line(console, f"running arm {index} ({results[index]})")
            log = StringIO()
            try:
                _run_arm(arms[index], results, index, workload, Console(file=log), console)
            except (BenchError, SettingsError) as error:  # the other arms may yet run
                results[index].error = str(error)
            if results[index].error:
                for line in log.getvalue().splitlines()[-_LOG_LINES:]:
                    print_line(console, line, "red")
            progress.advance(task)
    return results


def _for_all(arms: Sequence[Arm], workload: Workload, console: Console) -> Workload:
    """Arms that cut the work to their own contexts could not be compared."""
    contexts = [n for arm in arms if (n := arm.planned.settings.max_context) != "auto"]
    if not contexts:
        return workload
    cases = {case: case.fitted(min(contexts)) for case in workload.cases}
    for case, fitted in cases.items():
        if fitted != case:
            print_line(console, f"notice: {case} is cut to {fitted}, to fit every arm", "yellow")
    return structs.replace(workload, cases=list(cases.values()))


def _run_arm(
    arm: Arm,
    results: Sequence[ArmResult],
    index: int,
    workload: Workload,
    log: Console,
    console: Console,
) -> None:
    mine, meter, launch = results[index], Meter(arm.config), time.perf_counter()
    with started(arm.words, arm.config, log) as client:
        loaded = client.config()
        mine.adjustments = _adjustments(arm, loaded["settings"])
        for twin, other in enumerate(results):
            if other.result and other.result.config["fingerprint"] == loaded["fingerprint"]:
                _mark_same(results, index, twin, console)
                return
        mine.result = time_workload(client, workload, log, launch)
        mine.error = "; ".join(mine.result.faults) or None
        stages = client.stages()
        mine.vram_mib, mine.ram_mib = meter.vram_mib(stages), meter.ram_mib(stages)


def _adjustments(arm: Arm, settings: dict[str, Any]) -> list[str]:
    """Those that follow from the settings and the model, then those that the server made."""
    known = {change.name: change.after for change in arm.config.adjustments}
    return [*map(str, arm.config.adjustments)] + [
        f"--{name} {as_text(entry['requested'])} is {entry['reason']}, using {effective}"
        for name, entry in settings.items()
        if entry["reason"] and entry["source"] != "default"
        if (effective := as_text(entry["effective"]))
        != as_text(known.get(name, entry["requested"]))
    ]


def _mark_same(results: Sequence[ArmResult], index: int, twin: int, console: Console) -> None:
    first = twin if (earlier := results[twin].same_as) is None else earlier
    for result in results:  # some may be waiting on this one
        if result is results[index] or result.same_as == index:
            result.same_as, result.fingerprint = first, results[first].fingerprint
    mine = results[index]
    print_line(
        console, f"arm {index} ({mine}) is the same as arm {first}, and is not run", "yellow"
    )
    for line in mine.adjustments:
        print_line(console, f"  {line}", "yellow")
