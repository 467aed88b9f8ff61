"""Learns what windows cost, from the times that the stages report."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from operator import mul
from typing import NamedTuple

import numpy as np

# All as shares of a window's time.
_NOISE, _SPEED_DRIFT, _PART_DRIFT = 0.08, 0.02, 0.003
_SURPRISE = 1.5

_DEPTH_TOKENS = 16_384
_LEAST_CHUNK_ROWS, _FIRST_CHUNK_ROWS = 24, 64


class Fit:
    """A window's time as a weighted sum of its features, followed by a Kalman filter.

    A machine's speed wanders far more than the ratios between the weights do, so those are learned
    from the differences between neighbouring windows. A slow window, such as one that captured a
    graph, is believed only when the next of its shape is slow too.
    """

    def __init__(self, prior: Sequence[float], doubt: Sequence[float], stages: int) -> None:
        """`prior` has the weights in any unit, and `doubt` their standard deviations."""
        self.weights = list(prior)
        self.shares = [1 / stages] * stages  # of the time, for each stage
        self.samples = 0
        self._covariance = np.diag(np.square(doubt))
        self._part_drift = np.diag(np.square(doubt)) * (_PART_DRIFT / max(doubt)) ** 2
        self._suspects: set[Hashable] = set()

    def seconds(self, features: Sequence[float]) -> float:
        total: float = sum(map(mul, self.weights, features))
        return total

    def learn(self, features: Sequence[float], seconds: float, shape: Hashable) -> bool:
        """Return whether the time was believed."""
        ratio = seconds / self.seconds(features)
        if ratio > _SURPRISE and self.samples and shape not in self._suspects:
            self._suspects.add(shape)
            return False
        self._suspects.discard(shape)
        # The first windows set the scale, and the very first may well have been a slow one.
        if not self.samples or (ratio < 1 / _SURPRISE**2 and self.samples < 4):
            self.weights = [weight * ratio for weight in self.weights]
            self._covariance *= ratio**2
            self._part_drift *= ratio**2
            ratio = 1.0
        self._update(np.array(features), min(ratio, _SURPRISE**3))
        self.samples += 1
        return True

    def share(self, stage_seconds: Sequence[float]) -> None:
        weight, total = max(1 / self.samples, 1 / 16), sum(stage_seconds)
        pairs = zip(self.shares, stage_seconds, strict=True)
        self.shares = [share + weight * (seconds / total - share) for share, seconds in pairs]

    def _update(self, features: np.ndarray, ratio: float) -> None:
        weights, covariance = np.array(self.weights), self._covariance
        covariance += weights[:, None] * (weights * _SPEED_DRIFT**2) + self._part_drift
        expected, spread = weights.dot(features), covariance.dot(features)
        gain = spread / (spread.dot(features) + (_NOISE * expected) ** 2)
        covariance -= gain[:, None] * spread
        fixed, *others = (weights + gain * (expected * (ratio - 1))).tolist()
        self.weights = [max(fixed, self.weights[0] / 4), *[max(each, 0.0) for each in others]]


class Step(NamedTuple):
    """The features of a window of steps. A `Step` of weights has the seconds that each adds."""

    window: float
    segments: float  # after the first
    drafts: float
    any_drafts: float  # a lone row may have kernels of its own
    draft_steps: float  # these fall on the last stage alone
    overlap: float  # with a guess, or as one: stages may share a card or a memory bus


def step_fit(stages: int) -> Fit:
    """Start from a GPU's ratios."""
    return Fit(Step(1, 0.2, 0.2, 0, 0.08, 0), Step(0.5, 0.2, 0.3, 0.1, 0.1, 0.2), stages)


class ChunkCosts:
    """Sizes the prompt chunks that run between other streams' windows."""

    def __init__(self, stages: int) -> None:
        self._fit = Fit((64, 1, 0.25), (64, 1, 0.5), stages)
        self._most_rows = _FIRST_CHUNK_ROWS  # no size is trusted far beyond those measured

    def learn(self, rows: int, row_depths: float, stage_seconds: Sequence[float]) -> None:
        """`row_depths` is the sum of the rows' positions."""
        features = 1, rows, row_depths / _DEPTH_TOKENS
        if self._fit.learn(features, sum(stage_seconds), rows.bit_length()):
            self._fit.share(stage_seconds)
            self._most_rows = max(self._most_rows, 4 * rows)

    def rows_within(self, seconds: float, depth: int, chunks: int) -> int:
        """Return a size at which `chunks`, one behind the other, pass all stages in `seconds`."""
        if not self._fit.samples:
            return self._most_rows
        fixed, per_row, per_deep_row = self._fit.weights
        each = seconds / (1 + (chunks - 1) * max(self._fit.shares))
        # Where the bound is out of reach, smaller chunks would only slow the prompt.
        for_rows = max(each - fixed, fixed / 4)
        per_row += per_deep_row * depth / _DEPTH_TOKENS
        if per_row * self._most_rows <= for_rows:
            return self._most_rows
        return max(int(for_rows / per_row), _LEAST_CHUNK_ROWS)
