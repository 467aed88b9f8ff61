"""The `strata` command. Each command imports its own work, so that the quick ones stay quick."""

import json
import math
import os
import sys
from collections import Counter
from io import TextIOWrapper
from typing import Annotated, Any

import typer
from rich.console import Console
from typer import Option
from typer.core import TyperCommand

from stages.errors import ModelError, StrataError
from strata.settings import Config, SettingsError, reference, resolve
from strata.settings.report import Report, print_line


class Command(TyperCommand):
    """Reads its own options, and leaves MODEL and the settings in `ctx.args`."""

    allow_extra_args = True
    ignore_unknown_options = True

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[MODEL]", "[OPTIONS]", "[SETTINGS]"]

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        for heading, rows in reference.help_sections().items():
            with formatter.section(heading):
                formatter.write_dl(rows)
        with formatter.section("Rules"):
            for line in reference.RULE_LINES:
                formatter.write_text(line)
        formatter.write_paragraph()
        formatter.write_text("A flag wins over STRATA_<NAME>, which wins over the --config file.")


app = typer.Typer(
    help="Serves large mixture-of-experts models on the GPUs you have.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"max_content_width": 120},
)
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def _resolve(ctx: typer.Context) -> Config:
    words = sys.argv[1:]
    own = [name for option in ctx.command.get_params(ctx) for name in option.opts]
    for name, count in Counter(word.partition("=")[0] for word in words).items():
        if name in own and count > 1:
            print_line(Console(stderr=True), f"notice: {name} is given twice; the last counts")
    command_line = ["strata", *words]
    return resolve(ctx.args, os.environ, command_line=command_line, command_flags=own)


def _require_model(config: Config) -> str:
    if config.settings.model is None:
        raise SettingsError(
            "no model to run: give MODEL, a Hugging Face name, a checkpoint folder or a GGUF file"
        )
    return config.settings.model


def _start(ctx: typer.Context) -> tuple[Config, Console, Report]:
    config, console = _resolve(ctx), Console(stderr=True)
    report = Report(console)
    report(config)
    _require_model(config)
    return config, console, report


def _finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter(f"needs a number, not {value}")
    return value


@app.command(cls=Command)
def serve(ctx: typer.Context) -> None:
    """Serve MODEL over HTTP."""
    start = _start(ctx)
    from strata.server import run

    run.serve(*start)


@app.command(cls=Command)
def generate(
    ctx: typer.Context,
    prompt: Annotated[str, Option(help="The text to reply to.")],
    max_tokens: Annotated[int | None, Option(min=1, help="The longest reply.")] = None,
    temperature: Annotated[
        float | None, Option(min=0, max=100, callback=_finite, help="0 is greedy.")
    ] = None,
    seed: Annotated[int | None, Option(help="Makes a sampled reply repeatable.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt: no chat template.")] = False,
) -> None:
    """Stream one reply to stdout. All else goes to stderr."""
    start = _start(ctx)
    from strata.server import run

    run.generate_reply(
        *start, prompt, max_tokens=max_tokens, temperature=temperature, seed=seed, raw=raw
    )


@app.command("config", cls=Command)
def show_config(
    ctx: typer.Context,
    as_json: AsJson = False,
    schema: Annotated[bool, Option("--schema", help="Print the config file's schema.")] = False,
) -> None:
    """Show the effective config. Reads no weights and starts nothing."""
    config = _resolve(ctx)
    if schema:
        print(json.dumps(reference.schema(), indent=2))
    elif as_json:
        print(json.dumps(_with_local_model(config).to_json(), indent=2))
    else:
        Report(Console())(_with_local_model(config))


def _with_local_model(config: Config) -> Config:
    if config.settings.model is None:
        return config
    from strata.hub import find_local_model

    try:
        path = find_local_model(config.settings.model)
    except ModelError as error:  # the settings may be meant for another machine
        return config.noting(f"nothing is checked against the model. {error}")
    if path is None:
        return config.noting("nothing is checked against the model, which is not downloaded yet")
    from stages.weights.checkpoint import open_checkpoint

    return config.for_model(open_checkpoint(path).spec)


@app.command(cls=Command)
def bench(
    ctx: typer.Context,
    url: Annotated[str | None, Option(help="Time a running server, and start none.")] = None,
    prompt_tokens: Annotated[
        str, Option(metavar="LIST", help="Prompt lengths to time. 0: none.")
    ] = "4096",
    depth: Annotated[
        str, Option(metavar="LIST", help="Context lengths to time decoding at.")
    ] = "0",
    decode_tokens: Annotated[int, Option(min=0, help="Tokens to decode. 0: none.")] = 128,
    repeats: Annotated[int, Option(min=1, help="Timed runs of each case, after a warm-up.")] = 5,
    greedy: Annotated[bool, Option("--greedy", help="Take the likeliest token.")] = False,
    synthetic: Annotated[
        str | None, Option(metavar="PRESET", help="First write this random-weight model to MODEL.")
    ] = None,
    tiny: Annotated[bool, Option("--tiny", help="Shrink the synthetic model.")] = False,
    router_skew: Annotated[
        float, Option(min=0, callback=_finite, help="How unevenly it uses its experts.")
    ] = 0.0,
    as_json: AsJson = False,
) -> None:
    """Time MODEL through the HTTP API."""
    from strata.bench import cases, measure, results

    config, console = _resolve(ctx), Console(stderr=True)
    workload = cases.Workload(
        cases.plan_cases(prompt_tokens, depth, decode_tokens), repeats=repeats, greedy=greedy
    )
    if not synthetic and (tiny or router_skew):
        raise SettingsError("--tiny and --router-skew need --synthetic")
    if url and synthetic:
        raise SettingsError("--url times a running server, so --synthetic would do nothing")
    if url:
        result = measure.time_running(url, config, workload, console)
    else:
        model = _require_model(config)
        if synthetic:
            from strata.bench.model_file import provide_synthetic

            provide_synthetic(model, synthetic, tiny, router_skew, console)
        result = measure.time_launched(ctx.args, config, workload, console)
    if as_json:
        print(results.to_json(result))
    else:
        results.print_table(result, Console())


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does, in any locale
    words = sys.argv[1:]
    if "--serve" in words and words[0] not in typer.main.get_group(app).commands:
        words = ["serve", *words]
    try:
        app(words, prog_name="strata")
    except StrataError as error:
        for line in f"error: {error}".splitlines():
            print_line(Console(stderr=True), line, "red")
        sys.exit(2 if isinstance(error, SettingsError) else 1)
