"""The `strata` command. Each command imports its own work, so that the quick ones stay quick."""

import json
import sys
from io import TextIOWrapper
from typing import Annotated, Any

import typer
from rich.console import Console
from typer import Option
from typer.core import TyperCommand

from stages.errors import StrataError
from strata.bench.command import bench
from strata.bench.sweep_command import sweep
from strata.dashboard.command import status
from strata.options import AsJson, finite, require_model, resolve_words, with_model
from strata.settings import Config, SettingsError, reference
from strata.settings.report import Report, print_line


class Command(TyperCommand):
    """Reads its own options, and leaves MODEL and the settings in `ctx.args`."""

    allow_extra_args = True
    ignore_unknown_options = True

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[MODEL]", "[OPTIONS]", "[SETTINGS]"]

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Settings"):
            formatter.write_dl(reference.help_rows())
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


def _start(ctx: typer.Context) -> tuple[Config, Console, Report]:
    config, console = resolve_words(ctx), Console(stderr=True)
    report = Report(console)
    report(config)
    require_model(config)
    return config, console, report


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
        float | None, Option(min=0, max=100, callback=finite, help="0 is greedy.")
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


@app.command(cls=Command)
def submit(
    ctx: typer.Context,
    address: Annotated[
        str,
        Option(
            envvar=["RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"],
            show_envvar=True,
            help="The cluster's job server.",
        ),
    ] = "http://127.0.0.1:8265",
    submission_id: Annotated[str | None, Option(help="The job's name in Ray.")] = None,
    no_wait: Annotated[bool, Option("--no-wait", help="Do not follow the job's log.")] = False,
    python: Annotated[str, Option(help="The interpreter on the cluster's head.")] = "python",
) -> None:
    """Serve MODEL on a running Ray cluster, through `ray job submit`."""
    config = resolve_words(ctx)
    require_model(config)
    from strata.cluster.submit import submit

    options = [f"--submission-id={submission_id}"] if submission_id else []
    submit(config, ctx.args, address, python, options + ["--no-wait"] * no_wait)


@app.command("config", cls=Command)
def show_config(
    ctx: typer.Context,
    as_json: AsJson = False,
    schema: Annotated[bool, Option("--schema", help="Print the config file's schema.")] = False,
) -> None:
    """Show the effective config and the memory plan. Reads no weights and starts nothing."""
    config = resolve_words(ctx)
    if schema:
        print(json.dumps(reference.schema(), indent=2))
        return
    config, forecast = with_model(config, download=False)
    if as_json:
        print(json.dumps(config.to_json() | {"plan": forecast and forecast.to_json()}, indent=2))
        return
    console = Console()
    report = Report(console)
    report(config)
    if forecast:
        forecast.show(console, report)


app.command(cls=Command)(bench)
app.command(cls=Command)(sweep)
app.command()(status)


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
