"""What the commands share in reading their options."""

import math
import os
import sys
from collections import Counter
from typing import Annotated

import typer
from rich.console import Console
from typer import Option

from strata.settings import Config, SettingsError, resolve
from strata.settings.report import print_line

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def resolve_words(ctx: typer.Context) -> Config:
    words = sys.argv[1:]
    own = [name for option in ctx.command.get_params(ctx) for name in option.opts]
    for name, count in Counter(word.partition("=")[0] for word in words).items():
        if name in own and count > 1:
            print_line(Console(stderr=True), f"notice: {name} is given twice; the last counts")
    command_line = ["strata", *words]
    return resolve(ctx.args, os.environ, command_line=command_line, command_flags=own)


def require_model(config: Config) -> str:
    if config.settings.model is None:
        raise SettingsError(
            "no model to run: give MODEL, a Hugging Face name, a checkpoint folder or a GGUF file"
        )
    return config.settings.model


def finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter(f"needs a number, not {value}")
    return value
