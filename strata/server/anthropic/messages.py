"""POST /v1/messages and /v1/messages/count_tokens"""

from __future__ import annotations

from typing import Any

from strata.server.anthropic.request import HIDDEN_THINKING, read_body
from strata.server.blocks import Block, BlockExchange, Event, new_id
from strata.server.body import decode_object
from strata.server.events import Ending, timings
from strata.server.faults import Fault
from strata.server.request import Request, ServedModel
from strata.text.errors import RequestError

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def error_body(fault: Fault) -> dict[str, Any]:
    usual = "invalid_request_error" if fault.status < 500 else "api_error"
    error = {"type": _ERROR_TYPES.get(fault.status, usual), "message": fault.message}
    return {"type": "error", "error": error}


def count(model: ServedModel, data: bytes) -> dict[str, int]:
    return {"input_tokens": model.count_tokens(read_body(data)[1])}


class MessageExchange(BlockExchange):
    def __init__(self, model: ServedModel, data: bytes) -> None:
        body, chat = read_body(data)
        request = Request(
            prompts=[chat],
            max_tokens=body.max_tokens,
            sampling=body.chosen(),
            stop_strings=body.stop_sequences,
            cache_prompt=body.cache_prompt,
            thinking_budget=body.thinking.budget_tokens,
        )
        super().__init__(model, request, body.stream)
        self._id = new_id("msg")
        self._hides_thinking = body.thinking.display == "omitted"

    def opening(self) -> bytes:
        return self._encode({"type": "message_start", "message": self._body()})

    def keep_alive(self) -> bytes:
        return self._encode({"type": "ping"})

    def closing(self) -> bytes:
        delta = {"type": "message_delta", "delta": _stop(self._ending), **self._totals()}
        return self._encode(delta, {"type": "message_stop"})

    def failure(self, fault: Fault) -> bytes:
        return self._encode(error_body(fault))

    def _opened(self, block: Block) -> list[Event]:
        content = self._content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def _grown(self, block: Block, text: str) -> list[Event]:
        if block.kind == "reasoning" and self._hides_thinking:
            return []
        return [_delta(block, *_DELTAS[block.kind], text)]

    def _closed(self, block: Block) -> list[Event]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind != "reasoning":
            return [stop]
        return [_delta(block, "signature_delta", "signature", self._signature(block)), stop]

    def _body(self) -> dict[str, Any]:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model_name,
            "content": [self._content(block) for block in self._blocks],
            **_stop(self._ending),
            **self._totals(),
        }

    def _content(self, block: Block) -> dict[str, Any]:
        if block.kind == "content":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            shown = "" if self._hides_thinking else block.text
            return {"type": "thinking", "thinking": shown, "signature": self._signature(block)}
        try:
            arguments = decode_object(block.text.encode())
        except RequestError:  # cut off, and the field must be an object
            arguments = {}
        return {
            "type": "tool_use",
            "id": f"toolu_{block.id}",
            "name": block.name,
            "input": arguments,
        }

    def _signature(self, block: Block) -> str:
        """Clients drop thinking that has none."""
        return HIDDEN_THINKING + block.text if self._hides_thinking else block.id

    def _totals(self) -> dict[str, Any]:
        """In this API `input_tokens` leaves out the cached ones."""
        ending = self._ending
        cached_tokens = ending.last_output.cached_tokens if ending else 0
        usage = {
            "input_tokens": len(self.choices[0].prompt) - cached_tokens,
            "cache_read_input_tokens": cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": ending.reply_tokens if ending else 0,
        }
        return {"usage": usage, "timings": timings([ending])} if ending else {"usage": usage}


def _delta(block: Block, kind: str, field: str, text: str) -> Event:
    return {
        "type": "content_block_delta",
        "index": block.index,
        "delta": {"type": kind, field: text},
    }


def _stop(ending: Ending | None) -> dict[str, str | None]:
    if ending and ending.reason == "stop" and ending.stop_string:
        return {"stop_reason": "stop_sequence", "stop_sequence": ending.stop_string}
    return {"stop_reason": _STOP_REASONS[ending.reason] if ending else None, "stop_sequence": None}
