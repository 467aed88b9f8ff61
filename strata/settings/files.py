"""Reads a config file: TOML with the flags' names, or the C++ engine's JSON."""

from __future__ import annotations

import json
import tomllib
from collections import Counter
from functools import partial
from os.path import expanduser
from pathlib import Path
from typing import Any

from strata.settings.errors import suggest
from strata.settings.kinds import Numbers, Secret, Text, as_text
from strata.settings.sources import Reader
from strata.settings.table import FLAGS, SAMPLING, SPELLINGS, Flag

MAX_FILE_CHARACTERS = 1 << 20
JSON_KEYS = {
    "gpu": "devices",
    "layer_split": "layer-split",
    "parallel": "batch",
    "host": "host",
    "port": "port",
    "api_key": "api-key",
    "model_name": "model-name",
    "sampling": "sampling",
}


def read_file(name: str) -> Reader:
    reader = Reader(place=f"{name}: ")
    is_json = name.lower().endswith(".json")
    try:
        text = _text(reader, name)
        if is_json:
            _read_json(reader, json.loads(text, object_pairs_hook=partial(_object, reader)))
        else:
            _read_toml(reader, tomllib.loads(text))
    except (ValueError, RecursionError) as error:
        raise reader.error(f"not valid {'JSON' if is_json else 'TOML'}: {error}") from None
    if "config" in reader.values:
        raise reader.error("a config file cannot name another")
    if not reader.values:
        reader.notice("holds no settings")
    return reader


def _text(reader: Reader, name: str) -> str:
    try:
        path = Path(expanduser(name))  # noqa: PTH111 (Path's own raises on an unknown user)
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_CHARACTERS + 1)
        if len(text) > MAX_FILE_CHARACTERS:
            raise reader.error("too large for a config file, which holds at most 1 MiB of text")
        return text
    except OSError as error:
        raise reader.error(f"cannot read the config file: {error.strerror}") from None
    except UnicodeDecodeError:
        raise reader.error("not UTF-8 text; save the config file as UTF-8") from None


def _put(reader: Reader, flag: Flag, key: str, value: Any) -> None:
    if isinstance(value, dict) and not isinstance(flag.kind, Numbers):
        raise reader.error(f"{key} needs a value, not a table")
    if isinstance(flag.kind, Text | Secret) and not isinstance(value, str):
        if value is not True or flag.kind.bare is None:
            raise reader.error(f"{key} needs text in quotes")
        value = flag.kind.bare
    if isinstance(flag.kind, Numbers) and isinstance(value, dict):
        # A setting written below the table's header lands in the table, and it may be the key.
        for member in value:
            if member.lower().replace("-", "_") not in flag.kind.members:
                hint = suggest(member, flag.kind.members) or "; other settings go above the table"
                raise reader.error(f"unknown key {member} in {key}{hint}")
    reader.put(flag, key, value if isinstance(value, str) else as_text(value))


def _read_toml(reader: Reader, table: dict[str, Any]) -> None:
    for key, value in table.items():
        name = key.lower().replace("_", "-")
        if name not in SPELLINGS:
            raise reader.error(f"unknown key {key}{suggest(name, SPELLINGS, cutoff=0)}")
        _put(reader, SPELLINGS[name], key, value)


def _object(reader: Reader, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            reader.notice(f"{key} is given twice; the last counts")
    return dict(pairs)


def _read_json(reader: Reader, body: Any) -> None:
    if not isinstance(body, dict):
        raise reader.error("needs a JSON object, with keys such as args")
    body = {key: value for key, value in body.items() if value not in (None, "", [], {})}
    args, env = body.pop("args", []), body.pop("env", {})
    if not isinstance(args, list) or not all(isinstance(arg, str | int | float) for arg in args):
        raise reader.error("args needs a list of strings")
    if not isinstance(env, dict):
        raise reader.error("env needs an object of names and values")

    reader.read_variables({name: str(value) for name, value in env.items() if value is not None})
    for name in env:
        if not name.startswith("STRATA_"):
            reader.notice(f"{name} in env is not applied; set it before starting Strata")
    reader.read_words([str(arg) for arg in args], lenient=True)
    for key, value in body.items():
        if key == "sampling" and isinstance(value, dict):
            value = _known_sampling(reader, value)
        if key in JSON_KEYS:
            _put(reader, FLAGS[JSON_KEYS[key]], key, value)
        elif (name := key.replace("_", "-")) in SPELLINGS:
            reader.notice(f"{key} means nothing here; --{name} goes in args")
        else:
            hint = suggest(key.lower(), [*JSON_KEYS, "args", "env"], cutoff=0.8)
            reader.notice(f"{key} means nothing here{hint}")


def _known_sampling(reader: Reader, table: dict[str, Any]) -> dict[str, Any]:
    for key in table:
        if key not in SAMPLING.members:
            reader.notice(f"{key} in sampling means nothing here{suggest(key, SAMPLING.members)}")
    return {key: v for key, v in table.items() if key in SAMPLING.members and v is not None}
