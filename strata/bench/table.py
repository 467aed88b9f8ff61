"""`strata bench --table`: times the published rows, on synthetic models."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
from msgspec import Struct, structs
from rich.console import Console

from strata.bench.cases import Case, Workload
from strata.bench.client import BenchError
from strata.bench.measure import started, time_case, where_not_given
from strata.bench.memory import Meter
from strata.bench.model_file import provide_synthetic
from strata.bench.peer import Peer
from strata.bench.results import CaseResult, number, percent, print_columns
from strata.bench.runs import Runs
from strata.bench.table_rows import WINDOW_ROWS, Row, Server
from strata.settings import Config
from strata.settings.report import print_line


class RowResult(Struct, frozen=True, kw_only=True):
    row: str
    model: str
    work: str
    unit: Literal["tok/s", "ms"]
    value: float
    peer: float | None = None  # llama.cpp, run beside it
    # On an H100, for the full work and settings.
    recorded_peer: float | None
    target: float | None
    devices: list[str]
    vram_mib: int | None
    notices: list[str]
    timed: CaseResult
    config: dict[str, Any]  # the server's

    def figure(self, value: float | None) -> str:
        return number(value, 2) + " ms" if value and self.unit == "ms" else number(value)

    def gain_over(self, other: float) -> float:
        return other / self.value if self.unit == "ms" else self.value / other

    def __str__(self) -> str:
        peer = f", llama.cpp {number(self.peer, 2)}" if self.peer else ""
        return f"row {self.row}: {self.model}, {self.work}: {self.value:,.2f} {self.unit}{peer}"


@dataclass
class TableRun:
    words: Sequence[str]  # the user's settings, which win over those of the rows
    config: Config
    path: str  # of each model in turn
    repeats: int
    tiny: bool
    tokenizer: bool
    peer: Peer | None
    console: Console
    faults: list[str] = field(default_factory=list)

    def run(self, servers: Sequence[Server], as_json: bool) -> None:
        """Prints each row as it finishes, so that a run that is cut short has lost none."""
        done, out = [], self.console if as_json else Console()
        served = {s.preset for s in servers for row in s.rows if self.peer and row.peer_serves}
        for server in servers:
            tokenizer = self.tokenizer or server.preset in served
            provide_synthetic(
                self.path,
                server.preset,
                self.tiny,
                server.router_skew,
                self.console,
                tokenizer=tokenizer,
            )
            for result in self._with_peer(server, self.peer) if self.peer else self._time(server):
                done.append(result)
                print_line(out, str(result), "bold")
                if as_json:
                    print(msgspec.json.encode(result).decode(), flush=True)
        if done:
            _print_table(sorted(done, key=lambda result: result.row), self.repeats, out)
        print_line(self.console, f"{self.path} is kept for the next run")

    def _time(self, server: Server) -> Iterator[RowResult]:
        words = [self.path, *self.words, *where_not_given(self.config, server.flags)]
        meter = Meter(self.config)
        try:
            with started(words, self.config, self.console) as client:
                runs = Runs(client, Workload([row.case for row in server.rows], self.repeats))
                for row in server.rows:
                    try:
                        yield self._time_row(server, row, runs, meter)
                    except BenchError as error:
                        self._fault([row], error)
        except BenchError as error:
            self._fault(server.rows, error)

    def _time_row(self, server: Server, row: Row, runs: Runs, meter: Meter) -> RowResult:
        case = row.case.fitted(runs.model.max_model_len)
        timed = time_case(runs, case, self.repeats, self.console)
        value = timed.median.window_ms if row.per_window else timed.median.tokens_per_second
        assert value, "every row is of a kind that gives its figure"
        vram_mib = meter.vram_mib(runs.client.stages())
        notices = runs.notices() if case.kind == "streams" else []
        if case != row.case:
            notices.append(f"cut to {case}, to fit the context")
        limit_mib = runs.config["settings"]["vram-limit-mib"]["effective"]
        if vram_mib and limit_mib and vram_mib > limit_mib:
            notices.append(f"it took {vram_mib:,} MiB of VRAM, above the limit of {limit_mib:,}")
        whole = not self.tiny and case == row.case
        return RowResult(
            row=row.letter,
            model=server.model + " (tiny)" * self.tiny,
            work=row.work,
            unit="ms" if row.per_window else "tok/s",
            value=value,
            recorded_peer=row.recorded_peer if whole else None,
            target=row.target if whole else None,
            devices=runs.client.devices(),
            vram_mib=vram_mib,
            notices=notices,
            timed=timed,
            config=runs.config,
        )

    def _with_peer(self, server: Server, peer: Peer) -> Iterator[RowResult]:
        rows = {row.letter: row for row in server.rows}
        for result in list(self._time(server)):  # our server has to leave the card first
            try:
                with self.console.status(f"llama.cpp: row {result.row}"):
                    result = self._time_peer(peer, rows[result.row], result)
            except BenchError as error:
                self._fault([rows[result.row]], error)
            yield result

    def _time_peer(self, peer: Peer, row: Row, ours: RowResult) -> RowResult:
        case = Case("prompt", WINDOW_ROWS) if row.per_window else ours.timed.case
        if row.peer_serves:
            found = peer.time_served(self.path, Workload([case], self.repeats), row.peer_flags)
        else:
            found = peer.time(self.path, case, self.repeats, row.peer_flags)
        speed = found.tokens_per_second
        value = 1000 * WINDOW_ROWS / speed if row.per_window else speed
        return structs.replace(ours, peer=value, timed=structs.replace(ours.timed, peer=found))

    def _fault(self, rows: Sequence[Row], error: BenchError) -> None:
        self.faults.append(f"row {', '.join(row.letter for row in rows)}: {error}")
        print_line(self.console, self.faults[-1], "red")


def _print_table(results: Sequence[RowResult], repeats: int, console: Console) -> None:
    print_line(console, f"On {', '.join(results[0].devices)}, with random weights", "bold")
    print_columns(console, list(map(_columns, results)))
    print_line(console, f"Tokens a second unless marked; medians of {repeats} after a warm-up.")
    for result in results:
        for notice in result.notices:
            print_line(console, f"notice: row {result.row}: {notice}", "yellow")


def _columns(result: RowResult) -> dict[str, str]:
    middle = result.timed.median
    return {
        "row": f"{result.row} {result.model}: {result.work}",
        "Strata": result.figure(result.value),
        "llama.cpp": result.figure(result.peer),
        "ratio": number(result.peer and result.gain_over(result.peer), 2),
        "H100\ntarget": result.figure(result.target),
        "H100\nllama.cpp": result.figure(result.recorded_peer),
        "window\nrows": number(middle.window_rows, 2),
        "outside\nms": number(middle.outside_ms, 2),
        "cache\nhits": percent(middle.hit_rate),
        "VRAM\nMiB": number(result.vram_mib, 0),
    }
