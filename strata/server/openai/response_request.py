"""Reads the body of a Responses request."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from strata.server.body import Unread, read_arguments, read_fields
from strata.server.openai.common import UNREAD, Count, Format
from strata.server.thinking import Reasoning
from strata.text.chat import Call, Chat, Content, ImageUrl, ToolChoice, Turn
from strata.text.errors import RequestError
from strata.text.sampling import SamplingOptions
from strata.text.tools import Tool

_UNREAD: Unread = {
    **UNREAD,
    **dict.fromkeys(("client_metadata", "stream_options", "max_tool_calls")),
    "background": (False,),
    "truncation": ("disabled",),
    "top_logprobs": (0,),
}
# Tools that OpenAI's own servers run. Codex declares some in every request.
_HOSTED = ("web_search", "file_search", "tool_search", "code_interpreter", "image_generation")
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Text(Struct, frozen=True, tag="input_text"):
    text: str


class _OutputText(_Text, frozen=True, tag="output_text"):
    pass


class _Image(Struct, frozen=True, tag="input_image"):
    image_url: str


_Parts = str | list[_Text | _OutputText | _Image]


class _Tool(Struct, frozen=True):
    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None  # of a custom tool's text
    tools: list[_Tool] = []  # in a namespace


class _Message(Struct, frozen=True, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts


class _Thought(Struct, frozen=True):
    text: str


class _Reasoning(Struct, frozen=True, tag="reasoning"):
    content: list[_Thought] | None = None
    summary: list[_Thought] | None = None


class _FunctionCall(Struct, frozen=True, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class _CustomCall(Struct, frozen=True, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class _Output(Struct, frozen=True, tag="function_call_output"):
    call_id: str
    output: _Parts


class _CustomOutput(_Output, frozen=True, tag="custom_tool_call_output"):
    pass


class _MoreTools(Struct, frozen=True, tag="additional_tools"):
    tools: list[_Tool]


_Item = _Message | _Reasoning | _FunctionCall | _CustomCall | _Output | _CustomOutput | _MoreTools


class _NamedTool(Struct, frozen=True):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class _TextOptions(Struct, frozen=True, forbid_unknown_fields=True):
    format: Format | None = None
    verbosity: str | None = None  # a control that only OpenAI's models have; Codex sends it


class ResponsesBody(SamplingOptions, frozen=True, kw_only=True):
    input: str | list[_Item]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    stream: bool = False
    tools: Sequence[_Tool] = ()
    tool_choice: Literal["auto", "none", "required"] | _NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: _TextOptions = _TextOptions()
    include: Sequence[str] = ()
    cache_prompt: bool = True


class Declared(NamedTuple):
    """A tool as the model sees it, and as the client knows it."""

    tool: Tool
    name: str
    namespace: str | None
    custom: bool  # it takes free text, which the model passes as `input`


def read_body(fields: dict[str, Any]) -> tuple[ResponsesBody, Chat, list[Declared]]:
    if isinstance(items := fields.get("input"), list):  # a message may leave out its type
        typed = [{"type": "message", **i} if isinstance(i, dict) else i for i in items]
        fields = {**fields, "input": typed}
    body = read_fields(fields, ResponsesBody, _UNREAD)
    if "message.output_text.logprobs" in body.include:
        raise RequestError("`include` cannot ask for logprobs; use chat completions", "include")
    items = [_Message("user", body.input)] if isinstance(body.input, str) else body.input
    more = [tool for item in items if isinstance(item, _MoreTools) for tool in item.tools]
    declared = list(_declare([*body.tools, *more], None))
    turns = [Turn("system", [body.instructions])] if body.instructions else []
    for item in items:
        _add_item(turns, item)
    choice = body.tool_choice
    chat = Chat(
        turns,
        body.reasoning.variables(),
        [each.tool for each in declared],
        ToolChoice("required", _flat_name(choice.namespace, choice.name), parallel=False)
        if isinstance(choice, _NamedTool)
        else ToolChoice(choice, parallel=body.parallel_tool_calls),
        (body.text.format or Format()).demand("text.format"),
        body.reasoning.enabled,
        body.reasoning.effort,
    )
    return body, chat, declared


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _declare(tools: Sequence[_Tool], namespace: _Tool | None) -> Iterator[Declared]:
    space = namespace.name if namespace else None
    for tool in tools:
        if tool.type == "namespace" and not namespace:
            yield from _declare(tool.tools, tool)
        elif tool.type in ("function", "custom"):
            syntax = (tool.format or {}).get("definition")
            notes = (
                namespace.description if namespace and tool is tools[0] else None,
                tool.description,
                syntax and f"The input follows this grammar:\n{syntax}",
            )
            custom = tool.type == "custom"
            seen = Tool(
                _flat_name(space, tool.name),
                "\n\n".join(filter(None, notes)) or None,
                _FREE_TEXT if custom else tool.parameters,
                tool.strict,
            )
            yield Declared(seen, tool.name, space, custom)
        elif not tool.type.startswith(_HOSTED):
            raise RequestError(f"`tools` of type {tool.type} are not supported", "tools")


def _add_item(turns: list[Turn], item: _Item) -> None:
    if isinstance(item, _Output):
        turns.append(Turn("tool", _content(item.output), call_id=item.call_id))
    elif isinstance(item, _Message) and item.role != "assistant":
        turns.append(Turn("user" if item.role == "user" else "system", _content(item.content)))
    elif not isinstance(item, _MoreTools):
        # Thinking, text and calls are items of their own, and one turn to a template.
        if not turns or turns[-1].role != "assistant":
            turns.append(Turn("assistant"))
        _extend_reply(turns[-1], item)


def _extend_reply(turn: Turn, item: _Message | _Reasoning | _FunctionCall | _CustomCall) -> None:
    if isinstance(item, _Message):
        turn.content += _content(item.content)
    elif isinstance(item, _Reasoning):
        thoughts = [turn.reasoning, *(part.text for part in item.content or item.summary or [])]
        turn.reasoning = "\n\n".join(filter(None, thoughts))
    else:
        arguments = (
            {"input": item.input}
            if isinstance(item, _CustomCall)
            else read_arguments(item.arguments)
        )
        turn.calls.append(Call(item.call_id, _flat_name(item.namespace, item.name), arguments))


def _content(parts: _Parts) -> Content:
    if isinstance(parts, str):
        return [parts]
    return [part.text if isinstance(part, _Text) else ImageUrl(part.image_url) for part in parts]
