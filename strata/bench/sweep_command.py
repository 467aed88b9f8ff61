"""The options of `strata sweep`. Its work is imported late, so that `--help` stays quick."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from typer import Option

from strata.bench.cases import Case, Workload, plan_cases
from strata.bench.command import DecodeTokens, Depths, Greedy, Prompt, PromptTokens, Streams
from strata.options import AsJson, require_model, resolve_words
from strata.settings import SettingsError
from strata.settings.report import print_line


def sweep(
    ctx: typer.Context,
    vary: Annotated[
        list[str] | None,
        Option(metavar="NAME=A,B", help="A setting and its values, or A;B if they hold commas."),
    ] = None,
    prompt_tokens: PromptTokens = "256",
    depth: Depths = "0",
    decode_tokens: DecodeTokens = 64,
    prompt: Prompt = None,
    streams: Streams = "0",
    repeats: Annotated[int, Option(min=1, help="Timed runs of each case, after a warm-up.")] = 5,
    greedy: Greedy = False,
    rank_by: Annotated[
        str | None,
        Option(metavar="KIND", help="decode, text, prompt or streams. Default: the first case."),
    ] = None,
    write_config: Annotated[
        str | None, Option(metavar="FILE", help="Save the winner in this new TOML file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare settings on MODEL. An arm that would run like an earlier one is not run."""
    from strata.bench.arms import config_file, plan_arms
    from strata.bench.client import BenchError
    from strata.bench.measure import room_for
    from strata.bench.ranking import print_sweep, rank
    from strata.bench.results import to_json
    from strata.bench.sweep import run_sweep

    config, console = resolve_words(ctx), Console(stderr=True)
    cases = plan_cases(
        prompt_tokens=prompt_tokens,
        depths=depth,
        decode_tokens=decode_tokens,
        streams=streams,
        text=prompt,
    )
    kind = _ranked_kind(cases, rank_by)
    path = None if write_config is None else _new_file(write_config)
    arms = plan_arms([*ctx.args, *room_for(config, cases)], vary or [])
    require_model(arms[0].config)
    for notice in dict.fromkeys(notice for arm in arms for notice in arm.config.notices):
        print_line(console, f"notice: {notice}", "yellow")

    results = run_sweep(arms, Workload(cases, repeats, greedy, prompt or "", seed=0), console)
    rankings = rank(results)
    decisive = next((ranking for ranking in rankings if ranking.case.kind == kind), None)
    print_sweep(results, rankings, console if as_json else Console())
    if as_json:
        print(to_json({"arms": results, "winner": decisive and decisive.best}))
    if path and decisive:
        _save(
            path, f"# From strata sweep. {decisive.verdict()}\n{config_file(arms[decisive.best])}"
        )
        print_line(console, f"wrote arm {decisive.best} to {path}")
    if faults := [f"arm {index}: {arm.error}" for index, arm in enumerate(results) if arm.error]:
        raise BenchError("\n".join(faults))


def _ranked_kind(cases: Sequence[Case], rank_by: str | None) -> str:
    kinds = list(dict.fromkeys(case.kind for case in cases))
    if rank_by is not None and rank_by not in kinds:
        raise SettingsError(f"--rank-by needs a kind that is timed: {', '.join(kinds)}")
    return rank_by or kinds[0]


def _new_file(name: str) -> Path:
    """Checked before the sweep, which may take long."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises on an unknown user)
    if os.path.lexists(path):
        raise SettingsError(f"--write-config: {path} is there already, and is not overwritten")
    if name.lower().endswith(".json"):
        raise SettingsError("--write-config writes TOML, and a .json file would be read as JSON")
    if not os.access(f"{path.parent}/", os.W_OK):
        raise SettingsError(f"--write-config: {path.parent} is not a folder that can be written")
    return path


def _save(path: Path, text: str) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise SettingsError(f"--write-config: cannot write {path}: {error.strerror}") from None
