"""Reads the body of a Messages request."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from strata.server.body import Unread, decode_object, read_fields
from strata.server.thinking import Thinking
from strata.text.chat import Call, Chat, Content, ImageUrl, ToolChoice, Turn
from strata.text.errors import RequestError
from strata.text.sampling import SamplingOptions
from strata.text.template import Effort
from strata.text.tools import Tool

# Thinking that is not displayed travels in its signature, so that it comes back as history.
HIDDEN_THINKING = "strata:"
# Claude Code opens its system prompt with a block that differs in every request.
_BILLING_HEADER = "x-anthropic-billing-header:"
_UNREAD: Unread = {
    **dict.fromkeys(("model", "metadata", "cache_control", "service_tier", "speed")),
    **dict.fromkeys(("inference_geo", "diagnostics", "user_profile_id", "workspace_id")),
    "mcp_servers": ([],),
}


class _Text(Struct, frozen=True, tag="text"):
    text: str


class _Base64(Struct, frozen=True, tag="base64"):
    media_type: str
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class _Url(Struct, frozen=True, tag="url"):
    url: str


class _Image(Struct, frozen=True, tag="image"):
    source: _Base64 | _Url


class _Thought(Struct, frozen=True, tag="thinking"):
    thinking: str
    signature: str | None = None


class _Redacted(Struct, frozen=True, tag="redacted_thinking"):
    """Only the model that wrote it can read it."""


class _ToolUse(Struct, frozen=True, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class _ToolReference(Struct, frozen=True, tag="tool_reference"):
    tool_name: str


class _ToolResult(Struct, frozen=True, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text | _Image | _ToolReference] | None = None
    is_error: bool | None = None


class _Message(Struct, frozen=True):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Text | _Image | _Thought | _Redacted | _ToolUse | _ToolResult]


class _Tool(Struct, frozen=True):
    name: str
    input_schema: dict[str, Any]
    type: Literal["custom"] | None = None
    description: str | None = None
    strict: bool | None = None


class _ToolChoice(Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Format(Struct, frozen=True, tag="json_schema"):
    schema: dict[str, Any]


class _OutputConfig(Struct, frozen=True, forbid_unknown_fields=True):
    effort: Effort | None = None
    format: _Format | None = None


class _KeepThinking(Struct, frozen=True):
    """The one context edit that removes nothing. Claude Code sends it."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class _ContextManagement(Struct, frozen=True):
    edits: list[_KeepThinking] = []


class MessagesBody(SamplingOptions, frozen=True, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    system: str | Sequence[_Text] = ()
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    stop_sequences: Sequence[str] = ()
    stream: bool = False
    tools: Sequence[_Tool] = ()
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: Thinking = Thinking()
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None  # the older place of `output_config.format`
    context_management: _ContextManagement | None = None
    cache_prompt: bool = True


def read_body(data: bytes) -> tuple[MessagesBody, Chat]:
    body = read_fields(decode_object(data), MessagesBody, _UNREAD)
    turns = [*_system(body.system), *(turn for m in body.messages for turn in _turns(m))]
    reply_start = _reply_start(turns.pop()) if body.messages[-1].role == "assistant" else ""
    effort, thinking = body.output_config.effort, body.thinking.enabled
    if reply_start or (thinking is None and effort is None):  # in this API it is off by default
        thinking = False
    output_format = body.output_config.format or body.output_format
    keeps_thinking = body.context_management and body.context_management.edits
    return body, Chat(
        turns,
        {"preserve_thinking": True} if keeps_thinking else {},
        [Tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in body.tools],
        _tool_choice(body.tool_choice),
        output_format.schema if output_format else None,
        thinking,
        effort,
        reply_start,
    )


def _system(system: str | Sequence[_Text]) -> list[Turn]:
    texts = [system] if isinstance(system, str) else [block.text for block in system]
    kept = (t.partition("\n")[2] if t.startswith(_BILLING_HEADER) else t for t in texts)
    return [Turn("system", [text]) for text in kept if text]


def _turns(message: _Message) -> Iterator[Turn]:
    """A user's message holds the results of calls, which templates take as turns before it."""
    blocks = [_Text(message.content)] if isinstance(message.content, str) else message.content
    results = [block for block in blocks if isinstance(block, _ToolResult)]
    for result in results:
        given = result.content or ""
        content = _content([_Text(given)] if isinstance(given, str) else given)
        yield Turn(
            "tool", ["Error: " * bool(result.is_error), *content], call_id=result.tool_use_id
        )
    content = _content([block for block in blocks if isinstance(block, _Text | _Image)])
    thoughts = [_thought(block) for block in blocks if isinstance(block, _Thought)]
    calls = [Call(b.id, b.name, b.input) for b in blocks if isinstance(b, _ToolUse)]
    if content or not results or message.role == "assistant":
        yield Turn(message.role, content, "\n\n".join(thoughts) or None, calls)


def _thought(block: _Thought) -> str:
    signature = block.signature or ""
    hidden = signature.startswith(HIDDEN_THINKING)
    return signature.removeprefix(HIDDEN_THINKING) if hidden else block.thinking


def _content(blocks: Sequence[_Text | _Image | _ToolReference]) -> Content:
    """Texts that follow one another become paragraphs."""
    parts: Content = []
    for block in blocks:
        if isinstance(block, _Image):
            parts.append(ImageUrl(block.source.url))
            continue
        if parts and isinstance(parts[-1], str):
            parts.append("\n\n")
        parts.append(block.text if isinstance(block, _Text) else block.tool_name)
    return parts


def _reply_start(turn: Turn) -> str:
    texts = [part for part in turn.content if isinstance(part, str)]
    if turn.calls or len(texts) < len(turn.content):
        raise RequestError("a last message by the assistant may hold only text", "messages")
    return "".join(texts)


def _tool_choice(choice: _ToolChoice) -> ToolChoice:
    parallel = not choice.disable_parallel_tool_use
    if choice.type == "tool":
        return ToolChoice("required", choice.name or "", parallel=False)
    return ToolChoice("required" if choice.type == "any" else choice.type, parallel=parallel)
