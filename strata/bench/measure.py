"""Runs a workload against a server."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

from strata.bench.cases import SHORTEST_PROMPT, Case, Workload
from strata.bench.client import BenchError, Client
from strata.bench.launch import launched
from strata.bench.results import CaseResult, Result, medians
from strata.bench.runs import Runs
from strata.settings import Config, SettingsError
from strata.settings.report import print_line


def where_not_given(config: Config, flags: Mapping[str, object]) -> list[str]:
    """The words for those of the flags that the user has left open."""
    return [f"--{n}={v}" for n, v in flags.items() if config.requests[n].source == "default"]


def room_for(config: Config, cases: Sequence[Case]) -> list[str]:
    """The words that give each of the streams a slot."""
    if any(case.kind == "streams" for case in cases):
        return where_not_given(config, {"batch": max(case.slots for case in cases)})
    return []


@contextmanager
def started(words: Sequence[str], config: Config, log: Console) -> Iterator[Client]:
    """`words` are MODEL and the settings, which `config` was resolved from."""
    port = [] if config.requests["port"].source == "argv" else ["--port", "0"]
    with launched([[*words, *port]], log) as (url,):
        yield Client(url, config.settings.api_key)


def time_launched(
    words: Sequence[str], config: Config, workload: Workload, console: Console
) -> Result:
    launch = time.perf_counter()
    with started([*words, *room_for(config, workload.cases)], config, console) as client:
        return time_workload(client, workload, console, launch)


def time_running(url: str, config: Config, workload: Workload, console: Console) -> Result:
    for name, request in config.requests.items():
        if request.source == "argv" and name not in ("model", "api-key", "config"):
            raise SettingsError(f"--{name} cannot change the running server that --url names")
    result = time_workload(Client(url, config.settings.api_key), workload, console)
    if config.settings.model or config.settings.config:
        result.notices.append("the model and the settings are the running server's own")
    return result


def time_case(runs: Runs, case: Case, repeats: int, console: Console) -> CaseResult:
    # A replay is many requests already, and a second would meet a cache that is full.
    warm_ups, repeats = (0, 1) if case.kind == "agents" else (1, repeats)
    hidden = not console.is_terminal
    with Progress(
        console=console, transient=True, refresh_per_second=2, disable=hidden
    ) as progress:
        rounds = progress.track(range(warm_ups + repeats), description=str(case))
        timed = [runs.time(case) for _ in rounds][warm_ups:]
    return CaseResult(case, medians(timed), timed)


def time_workload(
    client: Client, workload: Workload, console: Console, launch: float | None = None
) -> Result:
    runs = Runs(client, workload)
    first = runs.ask(Case("prompt", SHORTEST_PROMPT))
    model = runs.model
    cases = {case: case.fitted(model.max_model_len) for case in workload.cases}
    notices = [
        f"{case} is cut to {fitted}, to fit the context of {model.max_model_len:,} tokens"
        for case, fitted in cases.items()
        if fitted != case
    ]
    if workload.cache_depth:
        notices.append("at a depth, the first token is that of a prompt that was sent before")
    devices, results, faults = client.devices(), [], []
    for case in dict.fromkeys(cases.values()):
        try:
            results.append(time_case(runs, case, workload.repeats, console))
            print_line(console, str(results[-1]), "dim")
        except BenchError as error:  # the other cases' figures are still worth having
            faults.append(f"{case}: {error}")
    return Result(
        model=model.id,
        devices=devices,
        sampling=workload.sampling,
        repeats=workload.repeats,
        launch_to_first_token_seconds=None if launch is None else first.arrivals[0] - launch,
        cases=results,
        notices=notices + runs.notices(),
        faults=faults,
        config=runs.config,
    )
