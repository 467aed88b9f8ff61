"""Learns how often drafts come true, from the text that follows them, verified or not."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stages.messages import STEP_ROWS, Draft
from strata.driver.lookup import LONG_MATCH

_PRIOR_SAMPLES, _MOST_SAMPLES = 3, 48
# Drafter probabilities fall in even bins, with one more for near certainty.
_BINS, _NEAR_CERTAIN = 6, 0.97
_MATCH_EDGES = (1, 2, 3, 4, 6, 9, 14, 21, LONG_MATCH)


@dataclass(slots=True)
class Rate:
    """The chance that a draft of one kind is right, if those before it are."""

    chance: float
    samples: int = _PRIOR_SAMPLES


class Forecast(NamedTuple):
    """Drafts that follow the first `start` tokens and then `ahead`."""

    start: int
    ahead: list[int]
    tokens: list[int]
    rates: list[Rate]


NO_FORECAST = Forecast(0, [], [], [])


def _mtp_rates() -> list[Rate]:
    return [*(Rate((index + 0.5) / _BINS) for index in range(_BINS)), Rate(_NEAR_CERTAIN)]


class Acceptance:
    def __init__(self) -> None:
        # Sampled drafts share the verifier's noise, so they pass more often than they are likely.
        # Later drafts rest on the drafter's own states, and pass less often than the first.
        self._mtp = {sampled: (_mtp_rates(), _mtp_rates()) for sampled in (False, True)}
        by_edge = {edge: Rate(edge**1.5 / (edge**1.5 + 8)) for edge in _MATCH_EDGES}
        self._by_match = [
            by_edge[max(edge for edge in _MATCH_EDGES if edge <= max(length, 1))]
            for length in range(LONG_MATCH + STEP_ROWS + 1)
        ]

    def of_mtp(self, drafts: Sequence[Draft], *, sampled: bool) -> list[Rate]:
        table, later = self._mtp[sampled]
        rates = []
        for draft in drafts:
            probability = math.exp(draft.logprob)
            rates.append(table[int(probability * _BINS) if probability < _NEAR_CERTAIN else _BINS])
            table = later
        return rates

    def of_copy(self, match_tokens: int, count: int) -> list[Rate]:
        """Each token that is copied rightly makes the match one longer."""
        first = min(match_tokens, LONG_MATCH)
        return self._by_match[first : first + count]


def score(forecasts: deque[Forecast], tokens: list[int]) -> None:
    """Learn from the forecasts that the text has passed."""
    while forecasts:
        start, ahead, drafts, rates = forecasts[0]
        first = start + len(ahead)
        if first + len(drafts) > len(tokens):
            return
        forecasts.popleft()
        if ahead and tokens[start:first] != ahead:
            continue
        for rate, draft in zip(rates, drafts, strict=False):
            right = draft == tokens[first]
            if rate.samples < _MOST_SAMPLES:
                rate.samples += 1
            rate.chance += (right - rate.chance) / rate.samples
            if not right:
                break
            first += 1
