"""What the commands share in reading their options."""

import math
import os
import sys
from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from typer import Option

from stages.errors import ModelError, StrataError
from strata.settings import Config, SettingsError, resolve
from strata.settings.report import print_line

if TYPE_CHECKING:
    from strata.cluster.forecast import Forecast

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def resolve_words(ctx: typer.Context) -> Config:
    words = sys.argv[1:]
    own = {name: option for option in ctx.command.get_params(ctx) for name in option.opts}
    for name, count in Counter(word.partition("=")[0] for word in words).items():
        if name in own and count > 1 and not own[name].multiple:
            print_line(Console(stderr=True), f"notice: {name} is given twice; the last counts")
    command_line = ["strata", *words]
    return resolve(ctx.args, os.environ, command_line=command_line, command_flags=list(own))


def require_model(config: Config) -> str:
    if config.settings.model is None:
        raise SettingsError(
            "no model to run: give MODEL, a Hugging Face name, a checkpoint folder or a GGUF file"
        )
    return config.settings.model


def with_model(config: Config, *, download: bool) -> tuple[Config, "Forecast | None"]:
    """The config checked against its model, and the memory plan if one can be made here."""
    if config.settings.model is None:
        return config, None
    from strata.hub import find_local_model, locate_model

    unchecked = "nothing is checked against the model"
    try:
        path = (locate_model if download else find_local_model)(config.settings.model)
    except ModelError as error:  # the settings may be meant for another machine
        if download:
            raise
        return config.noting(f"{unchecked}. {error}"), None
    if path is None:
        return config.noting(f"{unchecked}, which is not downloaded yet"), None
    from stages.weights.checkpoint import open_checkpoint
    from strata.cluster.forecast import make_forecast
    from strata.cluster.mtp import find_mtp
    from strata.cluster.vision import find_vision

    checkpoint = open_checkpoint(path)
    config, block = find_mtp(config.for_model(checkpoint.spec), checkpoint, download=download)
    config, tower = find_vision(config, checkpoint, download=download)
    try:
        return config, make_forecast(checkpoint, block, tower, config)
    except StrataError as error:
        return config.noting(f"there is no memory plan for this machine: {error}"), None


def finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter(f"needs a number, not {value}")
    return value
