"""POST /v1/chat/completions"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from strata.server.body import Unread, decode_object, read_fields
from strata.server.events import Delta
from strata.server.openai.common import UNREAD, Alternatives, Body, OpenAIExchange, finite
from strata.server.request import Chat, ServedModel
from strata.text.errors import RequestError

_UNREAD: Unread = {
    **UNREAD,
    **dict.fromkeys(("tools", "functions"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "parallel_tool_calls": None,
    "prediction": None,  # only a hint for speed
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
}
_UNREAD_IN_MESSAGE: Unread = {"tool_calls": ([],), "annotations": None, "cache_control": None}


class _Part(Struct, frozen=True):
    type: str
    text: str | None = None


class _Message(Struct, frozen=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part] | None = None
    reasoning_content: str | None = None
    name: str | None = None


class _ChatBody(Body, frozen=True, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    chat_template_kwargs: Mapping[str, Any] = {}
    logprobs: bool = False
    top_logprobs: Alternatives = 0


def _read_message(fields: dict[str, Any], at: str) -> dict[str, str]:
    """A message as templates expect it."""
    message = read_fields(fields, _Message, _UNREAD_IN_MESSAGE, at)
    content = message.content
    if content is None and message.role != "assistant":
        raise RequestError(f"`{at}content` is missing", f"{at}content")
    if isinstance(content, list):
        content = "".join(_part_text(part, f"{at}content[{i}]") for i, part in enumerate(content))
    turn = {
        "role": "system" if message.role == "developer" else message.role,
        "content": content or "",
        "reasoning_content": message.reasoning_content,
        "name": message.name,
    }
    return {name: value for name, value in turn.items() if value is not None}


def _part_text(part: _Part, at: str) -> str:
    if part.type != "text":
        raise RequestError(f"`{at}` is of type {part.type}; only text is supported", at)
    if part.text is None:
        raise RequestError(f"`{at}.text` is missing", at)
    return part.text


class ChatExchange(OpenAIExchange):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: ServedModel, data: bytes) -> None:
        body = read_fields(decode_object(data), _ChatBody, _UNREAD)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
        if reserved := body.chat_template_kwargs.keys() & {"messages", "tools"}:
            raise RequestError(
                f"`chat_template_kwargs` cannot set `{min(reserved)}`", "chat_template_kwargs"
            )
        messages = [_read_message(m, f"messages[{i}].") for i, m in enumerate(body.messages)]
        chat = Chat(messages, body.chat_template_kwargs)
        super().__init__(model, body, [chat], body.top_logprobs if body.logprobs else None)

    def opening(self) -> bytes:
        start = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return b"".join(self._chunk([{"index": choice.index, **start}]) for choice in self.choices)

    def _text(self, delta: Delta) -> dict[str, Any]:
        thinking = {"reasoning_content": delta.reasoning} if delta.reasoning else {}
        if self.streamed:
            return {"delta": {**thinking, "content": delta.content} if delta.content else thinking}
        return {"message": {"role": "assistant", **thinking, "content": delta.content}}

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
