"""The pieces that a reply is made of."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby
from typing import Literal, NamedTuple

Kind = Literal["reasoning", "content", "call", "arguments"]


class Part(NamedTuple):
    """A call's text is its tool's name. The arguments that follow it join to a JSON object."""

    kind: Kind
    text: str


def join_parts(parts: Iterable[Part]) -> list[Part]:
    """The same parts, with each run of one kind as one. A call always has arguments after it."""
    return [
        Part(kind, "".join(part.text for part in run))
        for kind, run in groupby(parts, lambda part: part.kind)
    ]
