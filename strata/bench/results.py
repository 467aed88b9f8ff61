"""What a benchmark found, and its two printed forms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import msgspec
from msgspec import Struct, structs
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from strata.bench.cases import Case
from strata.settings.report import print_line


class Figures(Struct, frozen=True, kw_only=True):
    """Of one run, or the medians of several. They are on the client's clock unless named."""

    first_token_ms: float
    tokens_per_second: float | None = None  # of streams: their total, while all of them decode
    server_tokens_per_second: float | None = None
    overall_tokens_per_second: float | None = None  # of streams: with the time of their prompts
    # For a decode window: its time, the part within the stages, and that in driver, links and
    # front end. Where windows overlap, the stages' part is the longer and there is no rest.
    window_ms: float | None = None
    stages_ms: float | None = None
    outside_ms: float | None = None
    window_rows: float | None = None
    drafts: float | None = None
    accepted_drafts: float | None = None
    guesses: float | None = None
    held_guesses: float | None = None
    hit_rate: float | None = None  # of the expert cache, in a decode case
    longest_gap_ms: float | None = None
    cached_share: float | None = None  # of the prompts' tokens that were sent before


def medians(runs: Sequence[Figures]) -> Figures:
    rows = [structs.asdict(run) for run in runs]
    measured = {name: [row[name] for row in rows if row[name] is not None] for name in rows[0]}
    return Figures(**{name: median(values) for name, values in measured.items() if values})


class PeerResult(Struct, frozen=True):
    """llama.cpp's time for the same work, on its own clock."""

    tokens_per_second: float  # the median
    command: list[str]


class CaseResult(Struct, frozen=True):
    case: Case
    median: Figures
    runs: list[Figures]
    peer: PeerResult | None = None

    def __str__(self) -> str:
        middle = self.median
        speed = f"{middle.tokens_per_second:,.1f} tok/s, " if middle.tokens_per_second else ""
        return f"{self.case}: {speed}first token {middle.first_token_ms:,.1f} ms"


class Result(Struct, frozen=True, kw_only=True):
    model: str
    devices: list[str]
    sampling: dict[str, float]
    repeats: int
    launch_to_first_token_seconds: float | None
    cases: list[CaseResult]
    notices: list[str]
    faults: list[str]  # one for each case that could not be timed
    config: dict[str, Any]  # the server's


def to_json(result: object) -> str:
    return msgspec.json.format(msgspec.json.encode(result)).decode()


def number(value: float | None, decimals: int = 1) -> str:
    return "" if value is None else f"{value:,.{decimals}f}"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def spread(values: Sequence[float | None], decimals: int = 0) -> str:
    known = [value for value in values if value is not None]
    return f"{min(known):,.{decimals}f}-{max(known):,.{decimals}f}"


def out_of(part: float | None, whole: float | None) -> str:
    return f"{part:.0f}/{whole:.0f}" if whole else ""


def print_columns(console: Console, rows: Sequence[dict[str, str]]) -> None:
    """Prints the columns that hold something, and cuts none to fit the terminal."""
    first, *others = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    table = Table(first, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
    for heading in others:
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(*(Text(row[heading]) for heading in (first, *others)))
    table.width = console.measure(table, options=console.options.update_width(1000)).maximum
    console.print(table, crop=False)


def print_table(result: Result, console: Console) -> None:
    print_line(console, f"{result.model} on {', '.join(result.devices)}", "bold")
    if rows := [_row(entry) for entry in result.cases if entry.case.kind not in _SENTENCES]:
        print_columns(console, rows)
    for entry in result.cases:
        if sentence := _SENTENCES.get(entry.case.kind):
            print_line(console, f"{entry.case}: {sentence(entry)}")
    sampling = ", ".join(f"{name} {value}" for name, value in result.sampling.items())
    print_line(console, f"Medians of {result.repeats} after a warm-up; {sampling}.")
    if any(entry.median.stages_ms is not None for entry in result.cases):
        print_line(
            console, "Stages and outside: a decode window's time in the stages, and the rest."
        )
    if any(entry.case.kind == "streams" for entry in result.cases):
        print_line(console, "Streams: tok/s while all decode; overall with the prompts' time.")
    if (seconds := result.launch_to_first_token_seconds) is not None:
        print_line(console, f"From launch to first token: {seconds:.1f} s")
    for notice in result.notices:
        print_line(console, f"notice: {notice}", "yellow")


def _row(entry: CaseResult) -> dict[str, str]:
    middle = entry.median
    return {
        "case": str(entry.case),
        "tok/s": number(middle.tokens_per_second),
        "range": spread([run.tokens_per_second for run in entry.runs]),
        "llama.cpp\ntok/s": number(entry.peer.tokens_per_second if entry.peer else None),
        "server\ntok/s": number(middle.server_tokens_per_second),
        "overall\ntok/s": number(middle.overall_tokens_per_second),
        "first\ntoken ms": number(middle.first_token_ms),
        "window\nms": number(middle.window_ms, 3),
        "stages\nms": number(middle.stages_ms, 3),
        "outside\nms": number(middle.outside_ms, 3),
        "window\nrows": number(middle.window_rows, 2),
        "cache\nhits": percent(middle.hit_rate),
        "drafts\naccepted": out_of(middle.accepted_drafts, middle.drafts),
        "guesses\nheld": out_of(middle.held_guesses, middle.guesses),
    }


def _stall(entry: CaseResult) -> str:
    middle, gaps = entry.median, spread([run.longest_gap_ms for run in entry.runs])
    return (
        f"longest gap {middle.longest_gap_ms:,.0f} ms (range {gaps}); "
        f"the prompt is read at {middle.tokens_per_second:,.0f} tok/s"
    )


def _agents(entry: CaseResult) -> str:
    return (
        f"{entry.median.cached_share:.1%} of the tokens sent before came from the cache; "
        f"median first token {entry.median.first_token_ms:,.1f} ms"
    )


_SENTENCES: dict[str, Callable[[CaseResult], str]] = {"stall": _stall, "agents": _agents}
