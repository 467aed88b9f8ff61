"""Tools, the ways in which models call them, and what their schemas say of a value's type."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

import msgspec
from msgspec import Struct

CALL_OPEN = "<tool_call>"
CALL_CLOSE = "</tool_call>"
LIST_OPEN = "<|tool_call|>"

Schema = Mapping[str, Any]

_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class CallStyle(Enum):
    TAGGED = auto()  # Qwen: <tool_call><function=NAME><parameter=KEY>VALUE</parameter>...
    JSON = auto()  # Hermes: <tool_call>{"name": ..., "arguments": ...}</tool_call>
    JSON_LIST = auto()  # Granite: <|tool_call|>[{"name": ..., "arguments": ...}, ...]

    @property
    def opener(self) -> str:
        return LIST_OPEN if self is CallStyle.JSON_LIST else CALL_OPEN


def style_of(template_source: str) -> CallStyle | None:
    signs = {"<function=": CallStyle.TAGGED, LIST_OPEN: CallStyle.JSON_LIST}
    signs[CALL_OPEN] = CallStyle.JSON
    return next((style for sign, style in signs.items() if sign in template_source), None)


class Tool(Struct, frozen=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None  # every call must meet the schema

    def declaration(self) -> dict[str, Any]:
        """As templates expect it."""
        fields = {"name": self.name, "description": self.description, "parameters": self.parameters}
        function = {name: value for name, value in fields.items() if value is not None}
        return {"type": "function", "function": function}

    def properties(self) -> dict[str, Any]:
        return {
            key: schema
            for branch in self.branches(self.parameters)
            if isinstance(listed := branch.get("properties"), dict)
            for key, schema in listed.items()
        }

    def branches(self, schema: Any) -> list[Schema]:
        """The plain schemas that one stands for, through references and unions."""
        found: list[Schema] = []
        pending, seen = [schema], set()
        while pending:
            if not isinstance(node := pending.pop(), dict) or id(node) in seen:
                continue
            seen.add(id(node))
            unions = [node.get(word) for word in ("anyOf", "oneOf", "allOf")]
            inner = [branch for union in unions if isinstance(union, list) for branch in union]
            if "$ref" in node:
                inner.append(self._follow(str(node["$ref"])))
            pending += inner
            if not inner or "type" in node:
                found.append(node)
        return found

    def types_of(self, key: str) -> set[str]:
        """The JSON types that a parameter may have; none if the schema does not say."""
        return {kind for b in self.branches(self.properties().get(key)) for kind in types_in(b)}

    def _follow(self, reference: str) -> Any:
        node: Any = self.parameters
        for step in reference.split("/")[1:]:
            node = node.get(step) if isinstance(node, dict) else None
        return node


def listed_values(branch: Schema) -> list[Any]:
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    return values if isinstance(values, list) else []


def types_in(branch: Schema) -> set[str]:
    named = branch.get("type") or [_JSON_TYPES[type(value)] for value in listed_values(branch)]
    return set(map(str, named)) if isinstance(named, list) else {str(named)}


def to_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def typed_json(text: str, types: set[str]) -> str:
    """A tagged parameter as JSON. It stays a string unless it reads as another type that fits."""
    spelled = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        kind = _JSON_TYPES[type(msgspec.json.decode(spelled))]
    except (msgspec.DecodeError, RecursionError):
        return to_json(text)
    numeric = kind in ("integer", "number") and bool(types & {"integer", "number"})
    return (
        spelled if kind != "string" and (kind in types or numeric or not types) else to_json(text)
    )
