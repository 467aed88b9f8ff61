"""What a benchmark found, and its two printed forms."""

from __future__ import annotations

from typing import Any

import msgspec
from msgspec import Struct
from rich import box
from rich.console import Console
from rich.table import Table

from strata.bench.cases import Case
from strata.settings.report import print_line


class Figures(Struct, frozen=True, kw_only=True):
    """Of one run, or the medians of several. They are on the client's clock unless named."""

    tokens_per_second: float
    server_tokens_per_second: float
    first_token_ms: float
    # For a decode window: the time within the stages, and that in driver, links and front end.
    stages_ms: float | None = None
    outside_ms: float | None = None


class CaseResult(Struct, frozen=True):
    case: Case
    median: Figures
    runs: list[Figures]


class Result(Struct, frozen=True, kw_only=True):
    model: str
    devices: list[str]
    sampling: dict[str, float]
    launch_to_first_token_seconds: float | None
    cases: list[CaseResult]
    notices: list[str]
    config: dict[str, Any]  # the server's


def to_json(result: Result) -> str:
    return msgspec.json.format(msgspec.json.encode(result)).decode()


def print_table(result: Result, console: Console) -> None:
    print_line(console, f"{result.model} on {', '.join(result.devices)}", "bold")
    table = Table("case", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in (
        "tok/s",
        "range",
        "server\ntok/s",
        "first\ntoken ms",
        "stages\nms",
        "outside\nms",
    ):
        table.add_column(heading, justify="right", no_wrap=True)
    for entry in result.cases:
        median, speeds = entry.median, [run.tokens_per_second for run in entry.runs]
        table.add_row(
            str(entry.case),
            f"{median.tokens_per_second:,.1f}",
            f"{min(speeds):,.0f}-{max(speeds):,.0f}",
            f"{median.server_tokens_per_second:,.1f}",
            f"{median.first_token_ms:,.1f}",
            *("" if ms is None else f"{ms:.3f}" for ms in (median.stages_ms, median.outside_ms)),
        )
    console.print(table)
    sampling = ", ".join(f"{name} {value}" for name, value in result.sampling.items())
    print_line(console, f"Medians of {len(result.cases[0].runs)} after a warm-up; {sampling}.")
    if any(entry.median.stages_ms is not None for entry in result.cases):
        print_line(
            console, "Stages and outside: a decode window's time in the stages, and the rest."
        )
    if (seconds := result.launch_to_first_token_seconds) is not None:
        print_line(console, f"From launch to first token: {seconds:.1f} s")
    for notice in result.notices:
        print_line(console, f"notice: {notice}", "yellow")
