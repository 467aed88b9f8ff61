"""A conversation in no protocol's terms, and the prompt that a template makes of it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, takewhile
from typing import Any, Literal

from msgspec import Struct

from strata.text.errors import RequestError
from strata.text.template import EFFORTS, ChatTemplate, Effort
from strata.text.tools import LIST_OPEN, Schema, Tool, to_json

MAX_TOOLS = 1024
MAX_SCHEMA_CHARACTERS = 256 << 10
_TOOL_NAME = re.compile(r"[\w.:/-]{1,256}")

Role = Literal["system", "user", "assistant", "tool"]


class ImageUrl(Struct, frozen=True):
    url: str


Content = list[str | ImageUrl]


class Call(Struct, frozen=True):
    id: str | None
    name: str
    arguments: Mapping[str, Any]


class Turn(Struct):
    role: Role
    content: Content = []
    reasoning: str | None = None
    calls: list[Call] = []
    call_id: str | None = None  # of the call that a tool's turn answers
    name: str | None = None


class ToolChoice(Struct, frozen=True):
    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None  # the only tool that may be called
    parallel: bool = True


class Chat(Struct, frozen=True):
    turns: Sequence[Turn]
    variables: Mapping[str, Any] = {}  # for the template; they win over `thinking` and `effort`
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()
    schema: Schema | None = None  # the answer is JSON that meets it
    thinking: bool | None = None  # None: as the effort implies, or else as the template has it
    effort: Effort | None = None
    reply_start: str = ""  # the reply goes on from this text

    def image_urls(self) -> list[str]:
        """In the order of the prompt."""
        parts = (part for turn in _results_in_order(self.turns) for part in turn.content)
        return [part.url for part in parts if isinstance(part, ImageUrl)]


def render_chat(chat: Chat, template: ChatTemplate) -> str:
    _check_tools(chat, template)
    variables = _thinking_variables(chat, template)
    if chat.tools:
        variables["tools"] = [tool.declaration() for tool in chat.tools]
    messages = [_message(turn, template) for turn in _arrange(chat.turns, template)]
    return template.render(messages, variables) + chat.reply_start


def check_schema_size(characters: int, field: str) -> None:
    if characters > MAX_SCHEMA_CHARACTERS:
        raise RequestError(
            f"the schemas in `{field}` are too large: over {MAX_SCHEMA_CHARACTERS} characters",
            field,
        )


def _check_tools(chat: Chat, template: ChatTemplate) -> None:
    names = {tool.name for tool in chat.tools}
    if template.call_style is None and (names or any(turn.calls for turn in chat.turns)):
        raise RequestError("this model's chat template has no known way to call `tools`", "tools")
    if not len(names) == len(chat.tools) <= MAX_TOOLS:
        raise RequestError(f"`tools` takes at most {MAX_TOOLS} tools, with distinct names", "tools")
    for tool in chat.tools:
        if not _TOOL_NAME.fullmatch(tool.name):
            raise RequestError("a tool's name is 1 to 256 letters, digits or _ . : / -", "tools")
        check_schema_size(len(to_json(tool.parameters)), "tools")
    choice = chat.tool_choice
    if (choice.mode == "required" and not names) or choice.name not in {None, *names}:
        raise RequestError("`tool_choice` asks for a tool that `tools` lacks", "tool_choice")


def _thinking_variables(chat: Chat, template: ChatTemplate) -> dict[str, Any]:
    variables = dict(chat.variables)
    effort = chat.effort
    if variables.get("reasoning_effort") in EFFORTS:
        effort = variables.pop("reasoning_effort")
    thinking = effort != "none" if chat.thinking is None and effort else chat.thinking
    if thinking is not None:
        variables.setdefault("enable_thinking", thinking)
    if effort and effort != "none" and (level := template.nearest_effort(effort)):
        variables.setdefault("reasoning_effort", level)
    return variables


def _arrange(turns: Sequence[Turn], template: ChatTemplate) -> Iterator[Turn]:
    """Leading system turns become one. Later ones stay in place, so that the prefix holds."""
    leading = list(takewhile(lambda turn: turn.role == "system", turns))
    if leading:
        parts = [part for turn in leading for part in ("\n\n", *turn.content)]
        yield Turn("system", parts[1:], name=leading[0].name)
    for turn in _results_in_order(turns[len(leading) :]):
        refused = turn.role == "system" and not template.takes_late_system
        yield Turn("user", turn.content) if refused else turn


def _results_in_order(turns: Sequence[Turn]) -> Iterator[Turn]:
    """Templates write no call ids, so only its place ties a result to its call."""
    places: dict[str | None, int] = {}
    for are_results, run in groupby(turns, lambda turn: turn.role == "tool"):
        if are_results:
            yield from sorted(run, key=lambda turn: places.get(turn.call_id, len(places)))
            continue
        for turn in run:
            places = {call.id: place for place, call in enumerate(turn.calls)} or places
            yield turn


def _message(turn: Turn, template: ChatTemplate) -> dict[str, Any]:
    parts = list(turn.content)
    functions = [{"name": call.name, "arguments": call.arguments} for call in turn.calls]
    if functions and not template.writes_calls:  # Granite's takes them as the model wrote them
        parts.append(LIST_OPEN + json.dumps(functions, ensure_ascii=False))
    calls = [
        {"id": call.id, "type": "function", "function": function}
        for call, function in zip(turn.calls, functions, strict=True)
    ]
    fields = {
        "role": turn.role,
        "content": _content(parts),
        "reasoning_content": turn.reasoning,
        "tool_calls": calls or None,
        "tool_call_id": turn.call_id,
        "name": turn.name,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _content(parts: Content) -> str | list[dict[str, str]]:
    """Only the templates of models that see take a list."""
    if len(texts := [part for part in parts if isinstance(part, str)]) == len(parts):
        return "".join(texts)
    return [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts]
