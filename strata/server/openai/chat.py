"""POST /v1/chat/completions"""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from strata.server.body import Unread, decode_object, read_arguments, read_fields
from strata.server.events import Delta
from strata.server.openai.common import (
    UNREAD,
    Alternatives,
    Body,
    Format,
    OpenAIExchange,
    finite,
)
from strata.server.request import ServedModel
from strata.server.thinking import Budget, Reasoning, Thinking
from strata.text.chat import Call, Chat, ImageUrl, ToolChoice, Turn
from strata.text.errors import RequestError
from strata.text.template import Effort
from strata.text.tools import Tool

_UNREAD: Unread = {
    **UNREAD,
    "functions": ([],),
    "function_call": ("none", "auto"),
    "prediction": None,  # only a hint for speed
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
}
_UNREAD_IN_MESSAGE: Unread = dict.fromkeys(("annotations", "cache_control", "parsed"))


class _Text(Struct, frozen=True, tag="text"):
    text: str


class _Image(Struct, frozen=True, tag="image_url"):
    image_url: ImageUrl | str


class _Function(Struct, frozen=True):
    name: str
    arguments: str | dict[str, Any] = ""


class _Call(Struct, frozen=True, tag="function"):
    """Also the shape of a `tool_choice` that names a function."""

    function: _Function
    id: str | None = None


class _Tool(Struct, frozen=True, tag="function"):
    function: Tool


class _Message(Struct, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text | _Image] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] = []
    tool_call_id: str | None = None
    name: str | None = None


class _ChatBody(Body, frozen=True, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    chat_template_kwargs: Mapping[str, Any] = {}
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Sequence[_Tool] = ()
    tool_choice: Literal["auto", "none", "required"] | _Call = "auto"
    parallel_tool_calls: bool = True
    response_format: Format = Format()
    reasoning_effort: Effort | None = None
    reasoning: Reasoning = Reasoning()
    thinking: Thinking = Thinking()
    enable_thinking: bool | None = None
    thinking_budget: Budget | None = None


def _read_message(fields: dict[str, Any], at: str) -> Turn:
    message = read_fields(fields, _Message, _UNREAD_IN_MESSAGE, at)
    content = message.content
    if content is None and message.role != "assistant":
        raise RequestError(f"`{at}content` is missing", f"{at}content")
    return Turn(
        "system" if message.role == "developer" else message.role,
        list(map(_read_part, content)) if isinstance(content, list) else [content or ""],
        message.reasoning_content or message.reasoning,
        list(map(_read_call, message.tool_calls)),
        message.tool_call_id,
        message.name,
    )


def _read_part(part: _Text | _Image) -> str | ImageUrl:
    if isinstance(part, _Text):
        return part.text
    return ImageUrl(part.image_url) if isinstance(part.image_url, str) else part.image_url


def _read_call(call: _Call) -> Call:
    given = call.function.arguments
    return Call(
        call.id, call.function.name, read_arguments(given) if isinstance(given, str) else given
    )


def _read_chat(body: _ChatBody) -> Chat:
    if reserved := body.chat_template_kwargs.keys() & {"messages", "tools"}:
        raise RequestError(
            f"`chat_template_kwargs` cannot set `{min(reserved)}`", "chat_template_kwargs"
        )
    choice = body.tool_choice
    return Chat(
        [_read_message(m, f"messages[{i}].") for i, m in enumerate(body.messages)],
        {**body.reasoning.variables(), **body.chat_template_kwargs},
        [tool.function for tool in body.tools],
        ToolChoice("required", choice.function.name, parallel=False)
        if isinstance(choice, _Call)
        else ToolChoice(choice, parallel=body.parallel_tool_calls),
        body.response_format.demand("response_format"),
        _first(body.enable_thinking, body.reasoning.enabled, body.thinking.enabled),
        body.reasoning_effort or body.reasoning.effort,
    )


def _first(*spellings: Any) -> Any:
    return next((value for value in spellings if value is not None), None)


class ChatExchange(OpenAIExchange):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: ServedModel, data: bytes) -> None:
        body = read_fields(decode_object(data), _ChatBody, _UNREAD)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
        logprobs = body.top_logprobs if body.logprobs else None
        budget = _first(
            body.thinking_budget, body.reasoning.max_tokens, body.thinking.budget_tokens
        )
        super().__init__(model, body, [_read_chat(body)], logprobs, budget)
        self._calls: Counter[int] = Counter()  # by choice

    def opening(self) -> bytes:
        start = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return b"".join(self._chunk([{"index": choice.index, **start}]) for choice in self.choices)

    def _text(self, delta: Delta) -> dict[str, Any]:
        fields = {
            "reasoning_content": delta.text("reasoning"),
            "content": delta.text("content"),
            "tool_calls": self._tool_calls(delta),
        }
        filled = {name: value for name, value in fields.items() if value}
        if self.streamed:
            return {"delta": filled}
        empty = None if fields["tool_calls"] else ""
        return {"message": {"role": "assistant", "content": empty, **filled}}

    def _tool_calls(self, delta: Delta) -> list[dict[str, Any]]:
        calls: list[dict[str, Any]] = []
        for kind, text in delta.parts:
            if kind == "call":
                index = {"index": self._calls[delta.choice]} if self.streamed else {}
                self._calls[delta.choice] += 1
                head = {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
                calls.append({**index, **head, "function": {"name": text}})
            elif kind == "arguments" and calls:
                calls[-1]["function"]["arguments"] = text
            elif kind == "arguments":
                calls.append(
                    {"index": self._calls[delta.choice] - 1, "function": {"arguments": text}}
                )
        return calls

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        return {
            "content": [
                {
                    **self._entry(sample.token, sample.logprob),
                    "top_logprobs": [self._entry(*other) for other in sample.alternatives],
                }
                for sample in delta.samples
            ]
        }

    def _entry(self, token: int, logprob: float | None) -> dict[str, Any]:
        data = list(self._bytes_of(token))
        return {"token": self._label(token), "logprob": finite(logprob), "bytes": data}
