"""Turns a reply's tokens into parts. The result does not depend on how they were grouped."""

from __future__ import annotations

import codecs
from collections.abc import Sequence
from typing import NamedTuple

from strata.text.calls import CallParser, Toolbox
from strata.text.parts import Kind, Part, join_parts
from strata.text.reasoning import THINK_CLOSE, Phase, ReasoningSplitter
from strata.text.scanner import Scanner
from strata.text.tokenizer import Tokenizer
from strata.text.tools import CALL_CLOSE

END_OF_THINKING = f"\n{THINK_CLOSE}\n\n"

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_KINDS: tuple[Kind, Kind] = ("reasoning", "content")


class Piece(NamedTuple):
    parts: list[Part]
    # For each token that was used, the characters before it. Once the decoder has stopped or is
    # over its budget, the rest are unused.
    offsets: list[int]


class ReplyDecoder:
    def __init__(
        self,
        tokenizer: Tokenizer | None,
        stop_tokens: frozenset[int],
        stop_strings: Sequence[str],
        phase: Phase,
        toolbox: Toolbox | None = None,
        overtime: range = range(0),
    ) -> None:
        """`overtime` holds the reply lengths, in tokens, at which open thinking is over budget."""
        self._tokenizer = tokenizer
        self._silent = stop_tokens | (tokenizer.control_tokens if tokenizer else frozenset())
        if tokenizer and toolbox:
            self._silent -= set(map(tokenizer.added_token, (toolbox.style.opener, CALL_CLOSE)))
        self._utf8 = _Utf8Decoder("replace")
        self._scanner = Scanner(stop_strings)
        self._splitter = ReasoningSplitter(phase)
        # A model may call a tool without closing its thinking, so both are searched.
        self._parsers = [CallParser(toolbox, kind) for kind in _KINDS] if toolbox else []
        self._single_call = bool(toolbox and not toolbox.parallel)
        self._overtime = overtime
        self._characters = 0
        self._tokens = 0
        self.thinking_tokens = 0
        self.stopped = False  # by a stop string, or by the end of the only call that is allowed
        self.over_budget = False  # until `end_thinking`

    @property
    def stop_string(self) -> str | None:
        return self._scanner.found

    @property
    def called(self) -> bool:
        """Whether there are calls, and all of them are whole."""
        begun = sum(parser.begun_calls for parser in self._parsers)
        return 0 < begun == sum(parser.finished_calls for parser in self._parsers)

    def feed(self, tokens: Sequence[int], *, last: bool) -> Piece:
        """Bytes of a character that the reply's end cuts off are dropped."""
        parts: list[Part] = []
        offsets: list[int] = []
        for token in tokens:
            if self._splitter.thinking and not (self._parsers and self._parsers[0].begun_calls):
                if self._tokens in self._overtime:
                    self.over_budget = True
                    return Piece(join_parts(parts), offsets)
                self.thinking_tokens = self._tokens + 1
            self._tokens += 1
            offsets.append(self._characters)
            characters = self._utf8.decode(self._bytes_of(token))
            self._characters += len(characters)
            clear, rest = self._scanner.feed(characters)
            parts += self._parse(*self._splitter.feed(clear))
            self.stopped = rest is not None or (self._single_call and self.called)
            if self.stopped:
                break
        if last or self.stopped:
            parts += self._parse(*self._splitter.feed(self._scanner.held))
            parts += self._parse(*self._splitter.flush(), last=True)
        return Piece(join_parts(parts), offsets)

    def end_thinking(self) -> list[Part]:
        """Goes on as if the model had written `END_OF_THINKING`."""
        self._utf8.reset()
        held, self._scanner.held, self.over_budget = self._scanner.held, "", False
        return self._parse(*self._splitter.feed(held + END_OF_THINKING))

    def _parse(self, reasoning: str, content: str, *, last: bool = False) -> list[Part]:
        if not self._parsers:
            return [
                Part(*part) for part in zip(_KINDS, (reasoning, content), strict=True) if part[1]
            ]
        in_thinking, in_answer = self._parsers
        parts = in_thinking.feed(reasoning, last=last or bool(content))
        return parts + in_answer.feed(content, last=last)

    def _bytes_of(self, token: int) -> bytes:
        if self._tokenizer is None or token in self._silent:
            return b""
        return self._tokenizer.bytes_of(token)
