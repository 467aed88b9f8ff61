"""What chat completions and text completions share."""

from __future__ import annotations

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from stages.messages import MAX_TOP_LOGPROBS
from strata.server.body import Unread
from strata.server.events import Delta, Ending, timings
from strata.server.faults import Fault
from strata.server.request import Prompt, Request, ServedModel
from strata.text.errors import RequestError
from strata.text.sampling import SamplingOptions

Count = Annotated[int, Meta(ge=1)]
Alternatives = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]

UNREAD: Unread = {
    # These change no answer.
    **dict.fromkeys(("model", "user", "metadata", "store", "service_tier", "safety_identifier")),
    **dict.fromkeys(("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention")),
    "response_format": ({"type": "text"},),
    "echo": (False,),
    "best_of": (1,),
    # Samplers of llama.cpp and vLLM, which some clients send at their resting values.
    **dict.fromkeys(("typical_p", "tfs_z", "length_penalty"), (1,)),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "min_tokens"), (0,)),
    "skip_special_tokens": (True,),
}
_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None


class Body(SamplingOptions, frozen=True, kw_only=True):
    n: Count = 1
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logit_bias: Mapping[int, Annotated[float, Meta(ge=-100, le=100)]] = {}
    stop: str | tuple[str, ...] = ()
    ignore_eos: bool = False
    cache_prompt: bool = True
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class JsonSchema(Struct, frozen=True):
    schema: dict[str, Any] | None = None


class Format(JsonSchema, frozen=True, kw_only=True):
    """Chat completions nest the schema in `json_schema`, and Responses do not."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    def demand(self, field: str) -> dict[str, Any] | None:
        schema = (self.json_schema or self).schema
        if self.type == "json_schema" and schema is None:
            raise RequestError(f"`{field}` lacks its schema", field)
        if self.type == "text":
            return None
        return {"type": "object"} if schema is None else schema


def error_body(fault: Fault) -> dict[str, Any]:
    usual = "invalid_request_error" if fault.status < 500 else "server_error"
    kind = _ERROR_TYPES.get(fault.status, usual)
    return {
        "error": {"message": fault.message, "type": kind, "param": fault.field, "code": fault.code}
    }


def finite(logprob: float | None) -> float:
    return logprob if logprob is not None and logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def _event(body: Any) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body)


class OpenAIExchange(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self,
        model: ServedModel,
        body: Body,
        prompts: Sequence[Prompt],
        logprobs: int | None,
        thinking_budget: int | None = None,
    ) -> None:
        request = Request(
            prompts=prompts,
            choices_per_prompt=body.n,
            max_tokens=body.max_completion_tokens or body.max_tokens,
            sampling=body.chosen(),
            logit_bias=body.logit_bias,
            logprobs=logprobs,
            stop_strings=[body.stop] if isinstance(body.stop, str) else body.stop,
            ignore_eos=body.ignore_eos,
            cache_prompt=body.cache_prompt,
            thinking_budget=thinking_budget,
        )
        self.choices = model.prepare(request)
        self.streamed = body.stream
        self._body = body
        self._tokenizer = model.text.tokenizer
        self._with_logprobs = logprobs is not None
        self._with_token_ids = body.return_token_ids or self._tokenizer is None
        self._endings: dict[int, Ending] = {}  # by choice
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if self.streamed else self.whole_object,
            "created": int(time.time()),
            "model": model.name,
        }

    @abstractmethod
    def _text(self, delta: Delta) -> dict[str, Any]:
        """The fields of a choice that hold its text."""

    @abstractmethod
    def _logprobs(self, delta: Delta) -> dict[str, Any]: ...

    def whole(self, replies: list[Delta]) -> dict[str, Any]:
        self._endings = {reply.choice: reply.ending for reply in replies if reply.ending}
        return {**self._head, "choices": [self._choice(r) for r in replies], **self._totals()}

    def opening(self) -> bytes:
        return b""

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def events(self, delta: Delta) -> bytes:
        totals = {}
        if delta.ending:
            self._endings[delta.choice] = delta.ending
            if len(self._endings) == len(self.choices):
                totals = {"timings": self._totals()["timings"]}
        return self._chunk([self._choice(delta)], **totals)

    def closing(self) -> bytes:
        usage = (
            self._chunk([], **self._totals()) if self._body.stream_options.include_usage else b""
        )
        return usage + b"data: [DONE]\n\n"

    def failure(self, fault: Fault) -> bytes:
        return _event(error_body(fault))

    def _chunk(self, choices: list[dict[str, Any]], **totals: Any) -> bytes:
        return _event({**self._head, "choices": choices, **totals})

    def _choice(self, delta: Delta) -> dict[str, Any]:
        choice = {
            "index": delta.choice,
            **self._text(delta),
            "logprobs": self._logprobs(delta) if self._with_logprobs else None,
            "finish_reason": delta.ending.reason if delta.ending else None,
        }
        if self._with_token_ids:
            choice["token_ids"] = [sample.token for sample in delta.samples]
        return choice

    def _totals(self) -> dict[str, Any]:
        endings = [self._endings[choice.index] for choice in self.choices]
        firsts = endings[:: self._body.n]  # usage counts a prompt once, however many replies it has
        prompt_tokens = sum(ending.prompt_tokens for ending in firsts)
        cached_tokens = sum(ending.last_output.cached_tokens for ending in firsts)
        reply_tokens = sum(ending.reply_tokens for ending in endings)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": reply_tokens,
            "total_tokens": prompt_tokens + reply_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": sum(ending.thinking_tokens for ending in endings)
            },
        }
        return {"usage": usage, "timings": timings(endings)}

    def _bytes_of(self, token: int) -> bytes:
        return self._tokenizer.bytes_of(token) if self._tokenizer else b""

    def _label(self, token: int) -> str:
        """A token's text. Tokens without one get labels that differ, since labels serve as keys."""
        data = self._bytes_of(token)
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
