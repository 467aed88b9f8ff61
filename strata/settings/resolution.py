"""Merges the sources of settings into one config."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from strata.settings.config import Config
from strata.settings.draft import PRECEDENCE, Draft, Request
from strata.settings.files import read_file
from strata.settings.sources import Reader, hide_secrets
from strata.settings.table import FLAGS, Settings

MODEL_FLAGS = ("native", "model", "pack")  # within one source, the first wins


def resolve(
    argv: Sequence[str],
    environ: Mapping[str, str],
    *,
    command_line: Sequence[str] | None = None,
    command_flags: Sequence[str] = (),
) -> Config:
    """`argv` holds MODEL and the settings.

    A command that has taken its own `command_flags` out of it passes the whole `command_line`,
    for the log.
    """
    words, variables = Reader(), Reader()
    words.read_words(argv, others=command_flags)
    variables.read_variables(environ)
    file = words.values.get("config") or variables.values.get("config")
    defaults = Reader(values={name: flag.default for name, flag in FLAGS.items()})
    readers = (words, variables, read_file(file) if file else Reader(), defaults)

    requests: dict[str, Request] = {}
    for source, reader in zip(PRECEDENCE, readers, strict=True):
        for name, value in reader.values.items():
            requests.setdefault(name, Request(value, source))
    settings = Settings(**{flag.field: requests[name].value for name, flag in FLAGS.items()})
    draft = Draft(requests, settings, [])
    notices = [notice for reader in readers for notice in reader.notices]
    notices += _choose_model(draft, requests)
    shown = hide_secrets(argv if command_line is None else command_line)
    config = Config(settings=settings, argv=shown, requests=requests, notices=tuple(notices))
    return config.ruled(draft)


def _choose_model(draft: Draft, requests: dict[str, Request]) -> list[str]:
    """Sets `model` from whichever flag names it. Returns notices on converted folders."""
    converted = [name for name in ("pack", "mtp") if _is_converted(draft[name])]
    named = [name for name in MODEL_FLAGS if draft[name] and name not in converted]
    named.sort(key=lambda name: PRECEDENCE.index(requests[name].source))
    model = draft[named[0]] if named else None
    notices = [
        f"--{name} {draft[name]} holds no GGUF or safetensors file, and folders converted for the "
        "C++ engine are not read; "
        + (
            f"the model is {model}"
            if model and name == "pack"
            else "download the GGUF that it was made from, and name that instead"
        )
        for name in converted
    ]
    if named:
        for name in MODEL_FLAGS:
            if draft[name] not in (None, model):
                winner = "MODEL" if named[0] == "model" else f"--{named[0]}"
                loser = model if name == "model" else None
                if requests[name].source == requests[named[0]].source:
                    draft.adjust(name, loser, f"overruled by {winner}")
                else:  # plain precedence
                    draft.settings = structs.replace(draft.settings, **{name: loser})
                    requests[name] = Request(None, "default")
        if not draft.given("model"):
            requests["model"] = replace(requests[named[0]])
        draft.settings = structs.replace(draft.settings, model=model)
    return notices


def _is_converted(name: str | None) -> bool:
    if name is None:
        return False
    try:
        return not any(file.suffix in (".gguf", ".safetensors") for file in Path(name).iterdir())
    except OSError:  # a file, a repository's name, or nothing at all
        return False
