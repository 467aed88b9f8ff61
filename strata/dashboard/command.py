"""The options of `strata status`. Its work is imported late, so that `--help` stays quick."""

from typing import Annotated

import typer
from rich.console import Console
from typer import Option

from strata.options import AsJson


def status(
    url: Annotated[str, Option(help="The server's address.")] = "http://127.0.0.1:8080",
    api_key: Annotated[
        str | None, Option(envvar="STRATA_API_KEY", help="The server's key, if it has one.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the stages of a running engine. Exits with 1 unless it is serving."""
    import msgspec

    from strata.dashboard.fetch import fetch
    from strata.dashboard.terminal import print_status

    state, config = fetch(url, api_key)
    if as_json:
        print(msgspec.json.encode(msgspec.to_builtins(state) | {"config": config}).decode())
    else:
        print_status(Console(), state, config)
    if state.failure or any(stage.health != "serving" for stage in state.stages):
        raise typer.Exit(1)
