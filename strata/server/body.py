"""Reads JSON bodies within limits, so that no field is dropped without a word."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from strata.text.errors import RequestError

MAX_BODY_BYTES = 32 << 20
MAX_NESTING = 64

# Fields that are not read, each with the values that ask for nothing. None stands for any value.
Unread = Mapping[str, tuple[Any, ...] | None]


def decode_object(data: bytes) -> dict[str, Any]:
    """The decoder itself refuses NaN, numbers that overflow and lone surrogates."""
    too_deep = RequestError(f"the body is nested more than {MAX_NESTING} levels deep")
    try:
        fields = msgspec.json.decode(data, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"the body is not a valid JSON object: {error}") from None
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [fields]
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return fields
    raise too_deep


def read_fields[Body: msgspec.Struct](
    fields: Mapping[str, Any], kind: type[Body], unread: Unread, at: str = ""
) -> Body:
    """Null counts as absent. `at` is the path of `fields` in the body, with a closing dot."""
    given = {name: value for name, value in fields.items() if value is not None}
    for name, value in given.items():
        neutral = unread.get(name, ())
        if name not in kind.__struct_fields__ and neutral is not None and value not in neutral:
            only = f", except as {msgspec.json.encode(neutral[0]).decode()}" if neutral else ""
            raise RequestError(
                f"`{at}{name}` is not supported{only}", at + name, "unsupported_parameter"
            )
    try:
        return msgspec.convert(given, kind, str_keys=True)
    except msgspec.ValidationError as error:
        message = str(error).replace("`$.", f"`{at}")
        field = re.search(r"(?:`\$\.|required field `)(\w+)", str(error))
        raise RequestError(message, at + field[1] if field else None) from None


def read_arguments(text: str) -> dict[str, Any]:
    """An earlier call's arguments. A broken call stays in a client's history, so it must pass."""
    try:
        return decode_object(text.encode() or b"{}")
    except RequestError:
        return {"arguments": text}
