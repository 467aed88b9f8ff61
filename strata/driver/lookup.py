"""Drafts by copying what followed the longest earlier match of the text's end."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

LONG_MATCH = 32  # matches of this many tokens are not told apart from longer ones
_KEY_TOKENS = 4
_CANDIDATES = 256  # the latest places with the right key that are compared


def _key(tokens: Any) -> Any:
    """Mix some tokens into 16 bits. Given arrays of tokens, it gives an array of keys."""
    key = 0
    for token in tokens:
        key = (key * 25033 + token) & 0xFFFF
    return key


class Lookup:
    """One sequence's index: for each position, a key of the tokens before it.

    Scanning 200,000 such keys takes tens of microseconds, which saves building a table of them.
    There is no scan while a long match goes on, nor for a key that the text has never had.
    """

    def __init__(self, text: NDArray[np.intc], limit: int, shortest: int) -> None:
        self._shortest, self._longest = shortest, max(shortest, LONG_MATCH)
        self._width = width = min(shortest, _KEY_TOKENS)
        self._keys = np.zeros(limit + 1, np.uint16)
        self._seen = bytearray(1 << 16)  # by key
        self._keyed = max(len(text), width)  # positions before this one have keys
        self._distance = 0  # from the text's end back to its latest match
        if starts := self._keyed - width:
            keys = _key(text[i : starts + i] for i in range(width))
            self._keys[width : self._keyed] = keys
            np.frombuffer(self._seen, np.uint8)[keys] = 1

    def copy(self, tokens: list[int], ahead: list[int], count: int) -> tuple[list[int], int]:
        """Return `count` tokens to follow `tokens + ahead`, or none, and the match's length."""
        known = len(tokens)
        tokens += ahead  # for this call only: joining the lists would copy the whole text
        match_tokens = self._longest if self._goes_on(tokens) else self._search(tokens, known)
        source = len(tokens) - self._distance
        copied = tokens[source : source + count] if match_tokens else []
        del tokens[known:]
        # A source that runs into the text's end repeats itself.
        return (copied * count)[:count] if len(copied) < count else copied, match_tokens

    def _goes_on(self, tokens: list[int]) -> bool:
        source, longest = len(tokens) - self._distance, self._longest
        if not self._distance or source < longest:
            return False
        return tokens[source - longest : source] == tokens[-longest:]

    def _search(self, tokens: list[int], known: int) -> int:
        """Return the longest match's length, or 0, and note where it is. The latest wins a tie."""
        keys, width, end = self._keys, self._width, len(tokens)
        for position in range(self._keyed, known):
            keys[position] = key = _key(tokens[position - width : position])
            self._seen[key] = 1
            self._keyed += 1
        if not self._seen[key := _key(tokens[-width:])]:
            return 0
        (places,) = (keys[:known] == key).nonzero()
        best = self._shortest - 1
        for place in places[: -_CANDIDATES - 1 : -1].tolist():
            # One token rules most places out: the one that a longer match needs.
            if place <= best or tokens[place - best - 1] != tokens[end - best - 1]:
                continue
            length, most = 0, min(place, self._longest)
            while length < most and tokens[place - length - 1] == tokens[end - length - 1]:
                length += 1
            if length > best:
                best, self._distance = length, end - place
            if best == self._longest:
                break
        return best if best >= self._shortest else 0
