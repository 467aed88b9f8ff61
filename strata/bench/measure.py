"""Runs a workload against a server."""

from __future__ import annotations

import random
import time
from collections.abc import Sequence
from statistics import median

from msgspec import structs
from rich.console import Console
from rich.progress import Progress

from strata.bench.cases import SHORTEST_PROMPT, Case, Workload
from strata.bench.client import BenchError, Client, Reply, Stage
from strata.bench.launch import launched
from strata.bench.results import CaseResult, Figures, Result
from strata.settings import Config, SettingsError


def time_launched(
    words: Sequence[str], config: Config, workload: Workload, console: Console
) -> Result:
    """`words` are MODEL and the settings, which `config` was resolved from."""
    port = [] if config.requests["port"].source == "argv" else ["--port", "0"]
    launch = time.perf_counter()
    with launched([*words, *port], console) as url:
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
    model = client.model()
    first = _ask(client, Case("prompt", SHORTEST_PROMPT), model.vocab_size, workload)
    cases = {case: case.fitted(model.max_model_len) for case in workload.cases}
    notices = [
        f"{case} is cut to {fitted}, to fit the context of {model.max_model_len:,} tokens"
        for case, fitted in cases.items()
        if fitted != case
    ]
    distinct = list(dict.fromkeys(cases.values()))
    results = []
    with Progress(console=console, transient=True, refresh_per_second=2) as progress:
        task = progress.add_task("", total=len(distinct) * (1 + workload.repeats))
        for case in distinct:
            progress.update(task, description=str(case))
            runs = []
            for _ in range(1 + workload.repeats):
                before = client.stages()
                reply = _ask(client, case, model.vocab_size, workload)
                runs.append(figures(case, reply, before, client.stages()))
                progress.advance(task)
            results.append(CaseResult(case, _medians(runs[1:]), runs[1:]))
    return Result(
        model=model.id,
        devices=[f"{stage.device_model} ({stage.device})" for stage in client.stages()],
        sampling=workload.sampling,
        launch_to_first_token_seconds=None if launch is None else first.arrivals[0] - launch,
        cases=results,
        notices=notices,
        config=client.config(),
    )


def _ask(client: Client, case: Case, vocab: int, workload: Workload) -> Reply:
    # Unseeded, so that no run, not even another benchmark's, finds its prompt in a cache.
    prompt = random.choices(range(vocab), k=case.prompt_tokens)
    return client.complete(prompt, 1 + case.decode_tokens, workload.sampling)


def figures(case: Case, reply: Reply, before: Sequence[Stage], after: Sequence[Stage]) -> Figures:
    """`before` and `after` are the stages' counters around the reply."""
    first_token_seconds = reply.arrivals[0] - reply.sent
    if case.kind == "prompt":
        return Figures(
            tokens_per_second=case.prompt_tokens / first_token_seconds,
            server_tokens_per_second=reply.timings.prompt_per_second,
            first_token_ms=1000 * first_token_seconds,
        )
    token_seconds = (reply.arrivals[-1] - reply.arrivals[0]) / case.decode_tokens
    growths = [
        (new.decode_seconds - old.decode_seconds, new.decode_windows - old.decode_windows)
        for old, new in zip(before, after, strict=True)
    ]
    if not token_seconds or not all(windows > 0 for _, windows in growths):
        raise BenchError(
            "the reply came all at once, or no stage counted it; raise --decode-tokens"
        )
    stage_seconds = sum(seconds / windows for seconds, windows in growths)
    return Figures(
        tokens_per_second=1 / token_seconds,
        server_tokens_per_second=reply.timings.predicted_per_second,
        first_token_ms=1000 * first_token_seconds,
        stages_ms=1000 * stage_seconds,
        outside_ms=1000 * (token_seconds - stage_seconds),
    )


def _medians(runs: Sequence[Figures]) -> Figures:
    rows = [structs.asdict(run) for run in runs]
    measured = (name for name, value in rows[0].items() if value is not None)
    return Figures(**{name: median(row[name] for row in rows) for name in measured})
