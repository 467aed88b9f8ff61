"""Merges the sources of settings into one config."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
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

    requests = _merge(readers)
    settings = Settings(**{flag.field: requests[name].value for name, flag in FLAGS.items()})
    draft = Draft(requests, settings, [])
    converted = [name for name in ("pack", "mtp") if _is_converted(draft[name])]
    named = [name for name in MODEL_FLAGS if draft[name] and name not in converted]
    if named:
        _choose_model(draft, named[0])
    notices = [notice for reader in readers for notice in reader.notices]
    notices += [_converted_notice(draft, name) for name in converted]
    shown = hide_secrets(argv if command_line is None else command_line, settings.api_key)
    config = Config(settings=settings, argv=shown, requests=draft.requests, notices=tuple(notices))
    return config.ruled(draft)


def _merge(readers: Sequence[Reader]) -> dict[str, Request]:
    requests: dict[str, Request] = {}
    for source, reader in zip(PRECEDENCE, readers, strict=True):
        # The ways to name the model count as one setting, so they come from one source.
        outranked = MODEL_FLAGS if requests.keys() & MODEL_FLAGS and source != "default" else ()
        for name, value in reader.values.items():
            if name not in outranked:
                requests.setdefault(name, Request(value, source))
    return requests


def _choose_model(draft: Draft, winner: str) -> None:
    model, reason = draft[winner], f"overruled by {'MODEL' if winner == 'model' else '--native'}"
    if draft.given("model"):
        draft.adjust("model", model, reason)
    else:
        draft.requests = {**draft.requests, "model": draft.requests[winner]}
        draft.settings = structs.replace(draft.settings, model=model)
    if draft["pack"] != model:
        draft.adjust("pack", None, reason)


def _converted_notice(draft: Draft, name: str) -> str:
    remedy = "download the GGUF that it was made from, and name that instead"
    if name == "pack" and draft["model"]:
        remedy = f"the model is {draft['model']}"
    elif name == "mtp":
        remedy = "an MTP block in or beside the model is used, or else download its mtp-*.gguf"
    return (
        f"--{name} {draft.requests[name].value} holds no GGUF or safetensors file, and folders "
        f"converted for the C++ engine are not read; {remedy}"
    )


def _is_converted(name: str | None) -> bool:
    if name is None:
        return False
    try:
        return not any(file.suffix in (".gguf", ".safetensors") for file in Path(name).iterdir())
    except OSError:  # a file, a repository's name, or nothing at all
        return False
