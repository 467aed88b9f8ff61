"""What Messages and Responses share: one reply, as blocks that open, grow and close in turn."""

from __future__ import annotations

import secrets
from abc import ABC, abstractmethod
from typing import Any

import msgspec
from msgspec import Struct

from strata.server.events import Delta, Ending
from strata.server.request import Request, ServedModel
from strata.text.parts import Kind

Event = dict[str, Any]


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


class Block(Struct):
    """A run of thinking, a run of text, or a call with its arguments."""

    index: int
    kind: Kind
    name: str  # of a call's tool
    id: str
    pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockExchange(ABC):
    def __init__(self, model: ServedModel, request: Request, streamed: bool) -> None:
        self.choices = model.prepare(request)
        self.streamed = streamed
        self._model_name = model.name
        self._blocks: list[Block] = []
        self._ending: Ending | None = None

    @abstractmethod
    def _opened(self, block: Block) -> list[Event]: ...

    @abstractmethod
    def _grown(self, block: Block, text: str) -> list[Event]: ...

    @abstractmethod
    def _closed(self, block: Block) -> list[Event]: ...

    @abstractmethod
    def _body(self) -> dict[str, Any]:
        """The reply as it stands."""

    def whole(self, replies: list[Delta]) -> dict[str, Any]:
        self._advance(replies[0])
        return self._body()

    def events(self, delta: Delta) -> bytes:
        return self._encode(*self._advance(delta))

    def _encode(self, *events: Event) -> bytes:
        return b"".join(
            b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event))
            for event in events
        )

    def _advance(self, delta: Delta) -> list[Event]:
        events, blocks = [], self._blocks
        for kind, text in delta.parts:
            if kind == "call" or (kind != "arguments" and (not blocks or blocks[-1].kind != kind)):
                events += self._closed(blocks[-1]) if blocks else []
                name = text if kind == "call" else ""
                blocks.append(Block(len(blocks), kind, name, secrets.token_hex(12)))
                events += self._opened(blocks[-1])
            if kind != "call":
                blocks[-1].pieces.append(text)
                events += self._grown(blocks[-1], text)
        self._ending = delta.ending
        return events + (self._closed(blocks[-1]) if blocks and delta.ending else [])
