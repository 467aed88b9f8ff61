"""Runs a workload against a server."""

from __future__ import annotations

import time
from collections.abc import Sequence

from rich.console import Console
from rich.progress import Progress

from strata.bench.cases import SHORTEST_PROMPT, Case, Workload
from strata.bench.client import BenchError, Client
from strata.bench.launch import launched
from strata.bench.results import CaseResult, Result, medians
from strata.bench.runs import Runs
from strata.settings import Config, SettingsError


def time_launched(
    words: Sequence[str], config: Config, workload: Workload, console: Console
) -> Result:
    """`words` are MODEL and the settings, which `config` was resolved from."""
    added = [] if config.requests["port"].source == "argv" else ["--port", "0"]
    streams = any(case.kind == "streams" for case in workload.cases)
    if streams and config.requests["batch"].source == "default":
        added += ["--batch", str(max(case.slots for case in workload.cases))]
    launch = time.perf_counter()
    with launched([[*words, *added]], console) as (url,):
        return _time(Client(url, config.settings.api_key), workload, console, launch)


def time_running(url: str, config: Config, workload: Workload, console: Console) -> Result:
    for name, request in config.requests.items():
        if request.source == "argv" and name not in ("model", "api-key", "config"):
            raise SettingsError(f"--{name} cannot change the running server that --url names")
    result = _time(Client(url, config.settings.api_key), workload, console, None)
    if config.settings.model or config.settings.config:
        result.notices.append("the model and the settings are the running server's own")
    return result


def _time(client: Client, workload: Workload, console: Console, launch: float | None) -> Result:
    runs = Runs(client, workload.sampling)
    first = runs.ask(Case("prompt", SHORTEST_PROMPT))
    model, stages = runs.model, client.stages()
    cases = {case: case.fitted(model.max_model_len) for case in workload.cases}
    notices = [
        f"{case} is cut to {fitted}, to fit the context of {model.max_model_len:,} tokens"
        for case, fitted in cases.items()
        if fitted != case
    ]
    results, faults = [], []
    with Progress(console=console, transient=True, refresh_per_second=2) as progress:
        task = progress.add_task("")
        for case in dict.fromkeys(cases.values()):
            # A replay is many requests already, and a second would meet a cache that is full.
            warm_ups, repeats = (0, 1) if case.kind == "agents" else (1, workload.repeats)
            progress.reset(task, description=str(case))
            try:
                rounds = progress.track(range(warm_ups + repeats), task_id=task)
                timed = [runs.time(case) for _ in rounds][warm_ups:]
                results.append(CaseResult(case, medians(timed), timed))
            except BenchError as error:  # the other cases' figures are still worth having
                faults.append(f"{case}: {error}")
    return Result(
        model=model.id,
        devices=[f"{stage.device_model} ({stage.device})" for stage in stages],
        sampling=workload.sampling,
        repeats=workload.repeats,
        launch_to_first_token_seconds=None if launch is None else first.arrivals[0] - launch,
        cases=results,
        notices=notices + runs.notices(),
        faults=faults,
        config=runs.config,
    )
