"""What a sweep found: which arm is the fastest, and which differences are only noise."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median
from typing import Any

from msgspec import Struct
from rich.console import Console

from strata.bench.cases import Case
from strata.bench.results import Result, number, print_columns, spread
from strata.settings.kinds import as_text
from strata.settings.report import print_line

# Repeats on one server do not show what changes from one start to the next.
NOISE_SHARE = 0.03
LEAST_REPEATS = 3


class ArmResult(Struct):
    set: dict[str, Any]
    fingerprint: str
    same_as: int | None = None
    result: Result | None = None
    adjustments: list[str] = []
    error: str | None = None
    vram_mib: int | None = None
    ram_mib: int | None = None

    def __str__(self) -> str:
        return " ".join(f"{name}={as_text(value)}" for name, value in self.set.items())


def within_noise(slower: Sequence[float], faster: Sequence[float]) -> bool:
    return (
        min(len(slower), len(faster)) < LEAST_REPEATS
        or max(slower) >= min(faster)
        or median(slower) >= (1 - NOISE_SHARE) * median(faster)
    )


class Ranking:
    """Of the arms that timed one case."""

    def __init__(self, case: Case, arms: Sequence[ArmResult]) -> None:
        self.case = case
        self.speeds = {
            index: [run.tokens_per_second or 0.0 for run in entry.runs]
            for index, arm in enumerate(arms)
            for entry in (arm.result.cases if arm.result else ())
            if entry.case == case
        }
        self.best = max(self.speeds, key=lambda index: median(self.speeds[index]))
        self.tied = [
            index
            for index, speeds in self.speeds.items()
            if index != self.best and within_noise(speeds, self.speeds[self.best])
        ]

    def cell(self, index: int) -> str:
        if not (speeds := self.speeds.get(index)):
            return ""
        mark = "~ " if index in self.tied else "* " * (index == self.best and len(self.speeds) > 1)
        return f"{mark}{median(speeds):,.1f} ({spread(speeds, 1)})"

    def verdict(self) -> str:
        if len(self.speeds) == 1:
            return f"Only arm {self.best} was timed in {self.case}, so nothing is compared."
        if self.tied:
            others = ", ".join(map(str, self.tied))
            return (
                f"A tie in {self.case}: arm {self.best} leads arm {others} only within the noise."
            )
        second, first = sorted(map(median, self.speeds.values()))[-2:]
        return f"Arm {self.best} is the fastest in {self.case}, by {first / second - 1:.0%}."


def rank(arms: Sequence[ArmResult]) -> list[Ranking]:
    cases = (entry.case for arm in arms if arm.result for entry in arm.result.cases)
    return [Ranking(case, arms) for case in dict.fromkeys(cases)]


def print_sweep(arms: Sequence[ArmResult], rankings: Sequence[Ranking], console: Console) -> None:
    def row(index: int, arm: ArmResult) -> dict[str, str]:
        same = "" if arm.same_as is None else f"same as arm {arm.same_as}"
        return {
            "arm": f"{index} {arm}",
            **{f"{ranking.case}\ntok/s (range)": ranking.cell(index) for ranking in rankings},
            "VRAM\nMiB": number(arm.vram_mib, 0),
            "RAM\nMiB": number(arm.ram_mib, 0),
            "not run": "failed" if arm.error and not arm.result else same,
        }

    print_columns(console, [row(index, arm) for index, arm in enumerate(arms)])
    print_line(console, "* the fastest; ~ within the noise of the fastest.")
    for index, arm in enumerate(arms):
        for line in arm.adjustments + (arm.result.notices if arm.result else []):
            print_line(console, f"arm {index}: {line}", "yellow")
    for ranking in rankings:
        print_line(console, ranking.verdict(), "bold")
