"""POST /v1/responses. Nothing is stored, so each request carries its whole history."""

from __future__ import annotations

import itertools
import time
from typing import Any

from strata.server.blocks import Block, BlockExchange, Event, new_id
from strata.server.body import decode_object, read_arguments
from strata.server.events import Ending, timings
from strata.server.faults import Fault
from strata.server.openai.response_request import read_body
from strata.server.request import Request, ServedModel

# A response repeats these fields of its request.
_ECHOED: dict[str, Any] = {
    **dict.fromkeys(("instructions", "max_output_tokens", "metadata", "reasoning", "text")),
    **dict.fromkeys(("temperature", "top_p")),
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
}


class ResponseExchange(BlockExchange):
    def __init__(self, model: ServedModel, data: bytes) -> None:
        fields = decode_object(data)
        body, chat, declared = read_body(fields)
        request = Request(
            prompts=[chat],
            max_tokens=body.max_output_tokens,
            sampling=body.chosen(),
            cache_prompt=body.cache_prompt,
            thinking_budget=body.reasoning.max_tokens,
        )
        super().__init__(model, request, body.stream)
        self._declared = {each.tool.name: each for each in declared}
        self._sequence = itertools.count()
        self._items: list[dict[str, Any]] = []  # those that are done
        self._head = {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "store": False,
            **{k: usual if fields.get(k) is None else fields[k] for k, usual in _ECHOED.items()},
        }

    def opening(self) -> bytes:
        created = self._encode({"type": "response.created", "response": self._body()})
        return created + self.keep_alive()

    def keep_alive(self) -> bytes:
        """A real event, since Codex's idle timer ignores comments."""
        return self._encode({"type": "response.in_progress", "response": self._body()})

    def closing(self) -> bytes:
        body = self._body()
        return self._encode({"type": f"response.{body['status']}", "response": body})

    def failure(self, fault: Fault) -> bytes:
        error = {"code": "server_error", "message": fault.message}
        body = self._body() | {"status": "failed", "error": error}
        return self._encode({"type": "response.failed", "response": body})

    def _encode(self, *events: Event) -> bytes:
        return super()._encode(*({**e, "sequence_number": next(self._sequence)} for e in events))

    def _opened(self, block: Block) -> list[Event]:
        item = self._item(block, "in_progress")
        if block.kind == "call":
            return [_item_event("added", block, item)]
        return [
            _item_event("added", block, item | {"content": []}),
            _event("content_part.added", block, part=item["content"][0]),
        ]

    def _grown(self, block: Block, text: str) -> list[Event]:
        if block.kind == "content":
            return [_event("output_text.delta", block, delta=text, logprobs=[])]
        if block.kind == "reasoning":
            return [_event("reasoning_text.delta", block, delta=text)]
        if self._declared[block.name].custom:  # its text is known once its JSON is whole
            return []
        return [_event("function_call_arguments.delta", block, delta=text)]

    def _closed(self, block: Block) -> list[Event]:
        item = self._item(block, _status(self._ending) if self._ending else "completed")
        self._items.append(item)
        if "input" in item:
            events = [
                _event("custom_tool_call_input.delta", block, delta=item["input"]),
                _event("custom_tool_call_input.done", block, input=item["input"]),
            ]
        elif block.kind == "call":
            fields = {"name": item["name"], "arguments": block.text}
            events = [_event("function_call_arguments.done", block, **fields)]
        else:
            part = item["content"][0]
            events = [
                _event(f"{part['type']}.done", block, text=block.text, logprobs=[]),
                _event("content_part.done", block, part=part),
            ]
        return [*events, _item_event("done", block, item)]

    def _item(self, block: Block, status: str) -> dict[str, Any]:
        item: dict[str, Any] = {"id": _item_id(block), "status": status}
        if block.kind == "reasoning":
            part: dict[str, Any] = {"type": "reasoning_text", "text": block.text}
            return item | {"type": "reasoning", "summary": [], "content": [part]}
        if block.kind == "content":
            part = {"type": "output_text", "text": block.text, "annotations": []}
            return item | {"type": "message", "role": "assistant", "content": [part]}
        tool = self._declared[block.name]
        item |= {"call_id": f"call_{block.id}", "name": tool.name}
        item |= {"namespace": tool.namespace} if tool.namespace else {}
        if tool.custom:
            text = str(read_arguments(block.text).get("input", ""))
            return item | {"type": "custom_tool_call", "input": text}
        return item | {"type": "function_call", "arguments": block.text}

    def _body(self) -> dict[str, Any]:
        ending = self._ending
        status = _status(ending) if ending else "in_progress"
        return {
            **self._head,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": self._items,
            **({"usage": _usage(ending), "timings": timings([ending])} if ending else {}),
        }


def _status(ending: Ending) -> str:
    return "incomplete" if ending.reason == "length" else "completed"


def _item_id(block: Block) -> str:
    return {"reasoning": "rs_", "content": "msg_", "call": "fc_"}[block.kind] + block.id


def _item_event(stage: str, block: Block, item: dict[str, Any]) -> Event:
    return {"type": f"response.output_item.{stage}", "output_index": block.index, "item": item}


def _event(name: str, block: Block, /, **fields: Any) -> Event:
    place = {"item_id": _item_id(block), "output_index": block.index}
    part = {} if block.kind == "call" else {"content_index": 0}
    return {"type": f"response.{name}", **place, **part, **fields}


def _usage(ending: Ending) -> dict[str, Any]:
    cached_tokens = ending.last_output.cached_tokens
    return {
        "input_tokens": ending.prompt_tokens,
        "input_tokens_details": {"cached_tokens": cached_tokens, "cache_write_tokens": 0},
        "output_tokens": ending.reply_tokens,
        "output_tokens_details": {"reasoning_tokens": ending.thinking_tokens},
        "total_tokens": ending.prompt_tokens + ending.reply_tokens,
    }
