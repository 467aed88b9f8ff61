"""Turns a reply's tokens into text. The result does not depend on how they were grouped."""

from __future__ import annotations

import codecs
from collections.abc import Sequence
from typing import NamedTuple

from strata.text.reasoning import Phase, ReasoningSplitter
from strata.text.scanner import Scanner
from strata.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Piece(NamedTuple):
    reasoning: str
    content: str
    # For each token that was used, the characters before it. A stop string leaves the rest unused.
    offsets: list[int]


class ReplyDecoder:
    def __init__(
        self,
        tokenizer: Tokenizer | None,
        stop_tokens: frozenset[int],
        stop_strings: Sequence[str],
        phase: Phase,
    ) -> None:
        self._tokenizer = tokenizer
        self._stop_tokens = stop_tokens
        self._utf8 = _Utf8Decoder("replace")
        self._scanner = Scanner(stop_strings)
        self._splitter = ReasoningSplitter(phase)
        self._characters = 0
        self.stopped = False  # by a stop string

    def feed(self, tokens: Sequence[int], *, last: bool) -> Piece:
        """Bytes of a character that the reply's end cuts off are dropped."""
        text, offsets = "", []
        for token in tokens:
            offsets.append(self._characters)
            characters = self._utf8.decode(self._bytes_of(token))
            self._characters += len(characters)
            clear, rest = self._scanner.feed(characters)
            text += clear
            if rest is not None:
                self.stopped = True
                break
        if not (last or self.stopped):
            return Piece(*self._splitter.feed(text), offsets)
        reasoning, content = self._splitter.feed(text + self._scanner.held)
        held_reasoning, held_content = self._splitter.flush()
        return Piece(reasoning + held_reasoning, content + held_content, offsets)

    def _bytes_of(self, token: int) -> bytes:
        tokenizer = self._tokenizer
        if tokenizer is None or token in tokenizer.control_tokens or token in self._stop_tokens:
            return b""
        return tokenizer.bytes_of(token)
