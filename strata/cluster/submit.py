"""`strata submit`: hands `strata serve`, this code and the config file to `ray job submit`."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from io import TextIOWrapper
from os.path import abspath, exists, expanduser
from pathlib import Path
from typing import Any

import msgspec

import stages
import strata
from strata.cluster.errors import EngineError
from strata.server.door import DRAIN_SECONDS
from strata.settings import Config
from strata.settings.sources import OPTIONS, VARIABLES

_PATH_FLAGS = ("model", "native", "pack", "mtp", "expert-profile")
# After `ray job stop`, open requests finish and the stages are ended. Ray would allow 3 s.
_STOP_SECONDS = int(DRAIN_SECONDS) + 60


def submit(
    config: Config, words: Sequence[str], address: str, python: str, options: Sequence[str]
) -> None:
    """`config` is what `words` come to here, and `options` are those of `ray job submit`."""
    from ray.dashboard.modules.job.cli import job_cli_group
    from ray.exceptions import AuthenticationError

    arguments, variables = job_settings(config, words, os.environ)
    os.environ["RAY_API_SERVER_ADDRESS"] = address  # Ray lets its variables overrule --address
    if isinstance(sys.stdout, TextIOWrapper):  # the job's log must also reach a file or a pipe
        sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory(prefix="strata-") as folder:
        runtime: dict[str, Any] = {
            "py_modules": [package.__path__[0] for package in (strata, stages)],
            "working_dir": folder,  # even if empty: the head's own may hold another Strata
            "excludes": ["__pycache__"],
            "env_vars": variables | {"RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_SECONDS)},
        }
        if file := config.settings.config:
            shutil.copy(_absolute(file), folder)
        described = ["--runtime-env-json", msgspec.json.encode(runtime).decode()]
        command = ["submit", *options, *described, "--", python, "-m", "strata", "serve"]
        try:
            job_cli_group([*command, *arguments], standalone_mode=False)
        except (AuthenticationError, OSError, RuntimeError, ValueError) as error:
            raise EngineError(f"the job server at {address}: {str(error).strip():.600}") from None


def job_settings(
    config: Config, words: Sequence[str], environ: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Return the words and variables that mean the same in the job's own folder.

    The API key goes among the variables, since Ray writes the words into the job's log.
    """
    moved = _moved_paths(config)
    variables = {name: text for name, text in environ.items() if name.startswith("STRATA_")}
    for variable, flag in VARIABLES.items():
        request = config.requests[flag.name]
        if flag.name in moved and request.source != "argv":
            variables[variable] = moved[flag.name]
        elif flag.name == "api-key" and request.source == "argv":
            variables[variable] = request.value
    arguments = []
    prefix: str | None  # what stands before the value; None: the word holds no value
    for previous, word in zip(["", *words], words, strict=False):
        option, equals, _ = word.partition("=")
        if (owner := OPTIONS.get(previous)) and owner.kind.takes(word):
            name, prefix = owner.name, ""
        elif option in OPTIONS:
            name, prefix = OPTIONS[option].name, f"{option}=" if equals else None
        else:
            name, prefix = "model", None if word.startswith("-") else ""
        if name != "api-key":
            arguments.append(prefix + moved[name] if name in moved and prefix is not None else word)
    return arguments, variables


def _moved_paths(config: Config) -> dict[str, str]:
    """A model that is not here is a hub name, or a path on the cluster."""
    moved = {}
    for name in _PATH_FLAGS:
        text = config.requests[name].value
        if text and text != "auto" and (name == "expert-profile" or exists(_absolute(text))):  # noqa: PTH110
            moved[name] = _absolute(text)
    if file := config.settings.config:
        moved["config"] = Path(file).name
    return moved


def _absolute(name: str) -> str:
    return abspath(expanduser(name))  # noqa: PTH100, PTH111 (Path's own raise on odd names)
