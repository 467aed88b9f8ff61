"""Finds tool calls in text that arrives in pieces.

The parser is a generator that yields whenever it needs more text, so it reads like a parser of
whole strings, and its result does not depend on where the pieces were cut.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from typing import NamedTuple

from strata.text.parts import Kind, Part
from strata.text.scanner import Scanner
from strata.text.tools import CALL_CLOSE, CALL_OPEN, CallStyle, Tool, to_json, typed_json

type _Reading[Result] = Generator[None, None, Result]

_SPACE = re.compile(r"\s*")
_AFTER_VALUE = ("<parameter=", "</function>", CALL_CLOSE)
_WORD_TYPES = {"string", "boolean", "null"}
_LONGEST_WORD = 8  # characters; a longer value of those types can only be a string


class Toolbox(NamedTuple):
    style: CallStyle
    tools: Mapping[str, Tool]  # by name
    parallel: bool = True


class _MismatchError(Exception):
    """The text is not what the parser looked for, or has ended."""


class _Reader:
    """`take` and `json_object` only look ahead, until `commit` or `until` drops what they read."""

    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False

    def commit(self) -> None:
        self.text, self.at = self.text[self.at :], 0

    def take(self, *literals: str) -> _Reading[str]:
        """The literal that comes next, after any white space. None may begin another."""
        while True:
            start = _SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]
            rest = self.text[start:]
            if found := next(filter(rest.startswith, literals), None):
                self.at = start + len(found)
                return found
            if self.ended or not any(literal.startswith(rest) for literal in literals):
                raise _MismatchError
            yield

    def maybe(self, *literals: str) -> _Reading[str | None]:
        with suppress(_MismatchError):
            return (yield from self.take(*literals))
        return None

    def until(self, markers: tuple[str, ...], emit: Callable[[str], object]) -> _Reading[str]:
        """Passes on the text before the next marker, and returns that marker."""
        self.commit()
        scanner = Scanner(markers)
        while True:
            clear, rest = scanner.feed(self.text)
            self.text = rest or ""
            emit(clear)
            if scanner.found:
                return scanner.found
            if self.ended:
                emit(scanner.held)
                raise _MismatchError
            yield

    def json_object(self, emit: Callable[[str], object]) -> _Reading[None]:
        """Passes on the rest of an object whose opening brace has been taken."""
        depth, quoted, escaped = 1, False, False
        while True:
            start = self.at
            while depth and self.at < len(self.text):
                character = self.text[self.at]
                self.at += 1
                quoted ^= character == '"' and not escaped
                escaped = quoted and character == "\\" and not escaped
                depth += 0 if quoted else (character == "{") - (character == "}")
            emit(self.text[start : self.at])
            if not depth:
                return
            if self.ended:
                raise _MismatchError
            yield


class CallParser:
    """A call begins once it names a declared tool and opens its arguments. All else is prose.

    White space next to a call is dropped: the template puts it back.
    """

    def __init__(self, toolbox: Toolbox, prose: Kind) -> None:
        self._toolbox = toolbox
        self._prose = prose
        self._reader = _Reader()
        self._parts: list[Part] = []
        self._space = ""  # what the prose so far ends in
        self._after_call = False
        self._steps = self._read()
        self.begun_calls = 0
        self.finished_calls = 0

    def feed(self, text: str, *, last: bool = False) -> list[Part]:
        """The arguments of a call that the end cuts off stay unclosed, so no client runs it."""
        self._reader.text += text
        self._reader.ended = last
        next(self._steps, None)
        parts, self._parts = self._parts, []
        return parts

    def _read(self) -> _Reading[None]:
        style, reader = self._toolbox.style, self._reader
        with suppress(_MismatchError):
            while self._toolbox.parallel or not self.finished_calls:
                # Granite's models also spell their opener as the others do.
                opener = yield from reader.until((style.opener, CALL_OPEN), self._say)
                begun = self.begun_calls
                with suppress(_MismatchError):
                    yield from self._tagged() if style is CallStyle.TAGGED else self._listed()
                if begun == self.begun_calls:
                    reader.at = 0
                    self._say(opener)
        self._add(self._prose, self._space)

    def _add(self, kind: Kind, text: str) -> None:
        if text:
            self._parts.append(Part(kind, text))

    def _say(self, text: str) -> None:
        text = text.lstrip() if self._after_call else self._space + text
        words = text.rstrip()
        self._space = text[len(words) :]
        self._after_call &= not words
        self._add(self._prose, words)

    def _begin(self, name: str) -> None:
        self._space, self._after_call = "", True
        self.begun_calls += 1
        self._add("call", name)
        self._argue("{")

    def _argue(self, text: str) -> None:
        self._add("arguments", text)

    def _name(self, spelling: str) -> _Reading[str]:
        names = {spelling.format(name): name for name in self._toolbox.tools}
        return names[(yield from self._reader.take(*names))]

    def _tagged(self) -> _Reading[None]:
        reader = self._reader
        name = yield from self._name("<function={}>")
        tag = yield from reader.take(*_AFTER_VALUE)
        self._begin(name)
        comma = ""
        while tag == "<parameter=":
            letters: list[str] = []
            yield from reader.until((">",), letters.append)
            key, comma_before, comma = "".join(letters), comma, ", "
            self._argue(f"{comma_before}{to_json(key)}: ")
            tag = yield from self._value(
                _Value(self._toolbox.tools[name].types_of(key), self._argue)
            )
        self._argue("}")
        if tag != CALL_CLOSE:
            yield from reader.maybe(CALL_CLOSE)
        self.finished_calls += 1

    def _value(self, value: _Value) -> _Reading[str]:
        """A closing tag counts only where another tag follows, so a value may hold one."""
        while True:
            closer = yield from self._reader.until(("\n</parameter>", "</parameter>"), value.add)
            if tag := (yield from self._reader.maybe(*_AFTER_VALUE)):
                value.close()
                return tag
            value.add(closer)

    def _listed(self) -> _Reading[None]:
        reader = self._reader
        in_list = yield from reader.maybe("[")
        yield from self._object()
        while in_list and self._toolbox.parallel and (yield from reader.maybe(",")):
            start = reader.at
            begun = self.begun_calls
            try:
                yield from self._object()
            except _MismatchError:
                reader.at = start if begun == self.begun_calls else reader.at
                raise
        if in_list:
            yield from reader.maybe("]")
        yield from reader.maybe(CALL_CLOSE)

    def _object(self) -> _Reading[None]:
        """Arguments stream if the name comes first, and otherwise wait for it."""
        reader = self._reader
        yield from reader.take("{")
        name_first = (yield from reader.take('"name"', '"arguments"')) == '"name"'
        early: list[str] = []
        if not name_first:
            yield from self._literals(":", "{")
            yield from reader.json_object(early.append)
            yield from self._literals(",", '"name"')
        yield from reader.take(":")
        name = yield from self._name('"{}"')
        if name_first and (yield from reader.maybe(",")):
            yield from self._literals('"arguments"', ":", "{")
            self._begin(name)
            yield from reader.json_object(self._argue)
            yield from reader.maybe("}")
        else:
            yield from reader.take("}")
            self._begin(name)
            self._argue("".join(early) or "}")
        self.finished_calls += 1

    def _literals(self, *literals: str) -> _Reading[None]:
        for literal in literals:
            yield from self._reader.take(literal)


class _Value:
    """Writes a tagged parameter as JSON: as it comes, once it can only be a string."""

    def __init__(self, types: set[str], emit: Callable[[str], None]) -> None:
        self._types = types
        self._emit = emit
        self._held = ""
        self._fresh = True
        self._streaming = False

    def add(self, text: str) -> None:
        if self._fresh and text:
            text, self._fresh = text.removeprefix("\n"), False  # the template's own newline
        if self._streaming:
            self._emit(to_json(text)[1:-1])
            return
        self._held += text
        if {"string"} <= self._types <= _WORD_TYPES and len(self._held) > _LONGEST_WORD:
            self._streaming = True
            self._emit(to_json(self._held)[:-1])

    def close(self) -> None:
        self._emit('"' if self._streaming else typed_json(self._held, self._types))
