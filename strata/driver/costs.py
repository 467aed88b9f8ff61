"""Learns what windows cost, from the times that the stages report."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Sequence
from operator import mul
from statistics import median_low
from typing import NamedTuple

import numpy as np

# All as shares of a window's time.
_NOISE, _SPEED_DRIFT, _PART_DRIFT = 0.12, 0.02, 0.015
_SURPRISE = 1.5
_FALSE_START = 1 / 8  # no change of shape makes a window this much faster than expected
_SETTLING_WINDOWS = 8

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
        self.samples = self._shared = 0
        self._prior, self._doubt = prior, np.diag(np.square(doubt))
        self._covariance = self._doubt.copy()
        self._part_drift = self._doubt * (_PART_DRIFT / max(doubt)) ** 2
        self._suspects: dict[Hashable, float] = {}  # by shape: how many times too slow it was

    def seconds(self, features: Sequence[float]) -> float:
        total: float = sum(map(mul, self.weights, features))
        return total

    def learn(self, features: Sequence[float], seconds: float, shape: Hashable) -> bool:
        """Return whether the time was believed."""
        ratio = seconds / self.seconds(features)
        if ratio > _SURPRISE and self.samples and shape not in self._suspects:
            self._suspects[shape] = ratio
            return False
        ratio = min(ratio, self._suspects.pop(shape, ratio))
        # The first window sets the scale. If it was a slow one, learning starts again.
        if not self.samples or (ratio < _FALSE_START and self.samples < _SETTLING_WINDOWS):
            scale = seconds / sum(map(mul, self._prior, features))
            self.weights = [weight * scale for weight in self._prior]
            self._covariance, ratio = self._doubt * scale**2, 1.0
        self._update(features, min(ratio, _SURPRISE**3))
        self.samples += 1
        return True

    def share(self, stage_seconds: Sequence[float]) -> None:
        self._shared += 1
        weight, total = 1 / min(self._shared, 16), sum(stage_seconds)
        pairs = zip(self.shares, stage_seconds, strict=True)
        self.shares = [share + weight * (seconds / total - share) for share, seconds in pairs]

    def _update(self, features: Sequence[float], ratio: float) -> None:
        weights, covariance = np.array(self.weights), self._covariance
        expected = self.seconds(features)
        covariance += weights[:, None] * (weights * _SPEED_DRIFT**2)
        covariance += self._part_drift * (expected / sum(map(mul, self._prior, features))) ** 2
        spread = covariance.dot(column := np.array(features))
        gain = spread / (spread.dot(column) + (_NOISE * expected) ** 2)
        covariance -= gain[:, None] * spread
        fixed, *others = (weights + gain * (expected * (ratio - 1))).tolist()
        self.weights = [max(fixed, self.weights[0] / 4), *[max(each, 0.0) for each in others]]


class Timing(NamedTuple):
    stage_seconds: Sequence[float]
    latency: float | None = None  # known if the window waited behind no other
    guess: bool = False
    followed: bool = False  # by a guess


class Step(NamedTuple):
    """The features of a window of steps. A `Step` of weights has the seconds that each adds."""

    window: float
    segments: float  # after the first
    drafts: float
    any_drafts: float  # a lone row may have kernels of its own
    draft_steps: float  # these fall on the last stage alone


def step_of(segments: int, rows: int, draft_steps: int) -> Step:
    return Step(1, segments - 1, rows - segments, rows > segments, draft_steps)


class StepCosts:
    """What windows of steps cost, for one size of batch."""

    def __init__(self, stages: int) -> None:
        # It starts from a GPU's ratios.
        self.fit = Fit(Step(1, 0.2, 0.2, 0, 0.08), Step(0.5, 0.2, 0.3, 0.1, 0.1), stages)
        self.link_seconds = 0.0  # what a window spends outside the stages
        # The share by which two stages slow each other, as on one card or one memory bus.
        self.slowdown = 0.0
        # The later stages' time over the first's, where only they ran beside a guess.
        self._crowded: deque[float] = deque(maxlen=7)
        self._last_step: Step | None = None
        self._repeats = 0

    @property
    def weights(self) -> Step:
        return Step(*self.fit.weights)

    def learn(self, step: Step, timing: Timing) -> None:
        fit, (first, *later) = self.fit, timing.stage_seconds
        if later:
            drafting = min(self.weights.draft_steps * step.draft_steps, 0.75 * later[-1])
            layers = [first, *later[:-1], later[-1] - drafting]
            # Much drafting, whose time is only estimated, would blur the comparison.
            clear = fit.samples > _SETTLING_WINDOWS and drafting < 0.6 * first
            if clear and timing.followed and not timing.guess:
                self._crowded.append(sum(layers[1:]) / first)
            if len(self._crowded) > 1:
                ratio = median_low(self._crowded) / (1 / fit.shares[0] - 1)
                self.slowdown = ratio - 1 if ratio > 1 + _NOISE else 0.0
        self._repeats = self._repeats + 1 if step == self._last_step else 0
        self._last_step = step
        if self._repeats > 2 and self._repeats % 8:
            return  # a change of shape is what tells costs apart
        seconds = first / (1 + self.slowdown * timing.guess)
        seconds += sum(later) / (1 + self.slowdown * timing.followed)
        if not fit.learn(step, seconds, step):
            return
        if later and not (timing.guess or timing.followed):
            fit.share(layers)
        if timing.latency is not None:
            link = max(timing.latency - sum(timing.stage_seconds), 0.0)
            link = min(link, 2 * self.link_seconds + seconds / 8)
            self.link_seconds += (link - self.link_seconds) / 8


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
            self._most_rows = max(self._most_rows, 2 * rows)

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
