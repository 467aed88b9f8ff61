"""Turns the cost of rows, draft steps and guesses into tokens, for one size of batch.

Time is worth the tokens that windows of this size have lately given in it. A draft pays if its
chance of being kept is above the price of its row.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, cycle

from strata.driver.costs import Step, step_fit
from strata.driver.policy import Policy

_MEMORY_WINDOWS = 32
_REFRESH_WINDOWS = 8
_PROBE_SHARE = 0.005  # of the time, spent on choices that are not expected to pay
_NO_ROWS = -1 << 10
_GUESS_OVERHEAD = 0.02  # of a window: the messages, and a margin for what is not modelled


class Prices:
    def __init__(self, policy: Policy, most_steps: int, step_rows: int) -> None:
        self._policy, self._most_steps, self._step_rows = policy, most_steps, step_rows
        self._fit = step_fit(policy.stages)
        self._link_seconds = 0.0  # what a window spends outside the stages
        self._tokens_per_second = 0.0
        self._windows = self._refreshed_at = 0
        self._last_step: Step | None = None
        # Sums over recent windows, which fade.
        self._tokens = self._segments = self._drafts = self._any_drafts = self._steps = 0.0
        self._count = 0.0
        # The tokens that each draft step gains for a segment, and the window that last told.
        self._step_gains = [0.4 * 0.6**step for step in range(most_steps)]
        self._gains_seen_at = [0] * most_steps
        self._probes = cycle((_NO_ROWS, 1, _NO_ROWS, 2))
        self._probe_at = 2
        self._doubts_overlap = False
        self._overlap = 0.0  # the price of slowing the window ahead
        self._bare_guess = 1.0, 0.0

        self.row = 0.0
        self.first_row = 0.0  # on top of `row`
        self.draft_steps = most_steps  # how many are worth asking for

    def refresh(self, segments: int) -> None:
        """Bring the prices up to date, if they are due."""
        windows = self._windows
        if self._policy.always or (
            windows > _MEMORY_WINDOWS and windows < self._refreshed_at + _REFRESH_WINDOWS
        ):
            return
        self._fade(windows - self._refreshed_at)
        self._refreshed_at = windows
        cost = Step(*self._fit.weights)
        rate = self._tokens_per_second = self._rate(segments)
        self.row = cost.drafts * rate
        if segments > 1 and segments * self._policy.segment_rows > self._step_rows:
            self.row += cost.window * rate / self._step_rows  # rows overflow into more windows
        self.first_row = cost.any_drafts * rate / segments
        if self._policy.guesses:
            self._overlap = cost.overlap / 2 * rate
            bare = Step(1, 0, 0, 0, self.draft_steps, 0)
            self._bare_guess = self._guess_prices(bare, bare)
        # Groups keep every stage busy, and the others then wait for the last one.
        step_price = cost.draft_steps * rate * min(self._policy.groups, self._policy.stages)
        net = [0.0, *accumulate(gain * segments - step_price for gain in self._step_gains)]
        self.draft_steps = net.index(max(net))

    def probe(self, segments: int) -> tuple[int, int] | None:
        """Now and then, return draft steps to ask for and rows to add to the window after.

        Costs and gains are seen only for what is tried.
        """
        if self._windows < self._probe_at or self._policy.always:
            return None
        rows = next(self._probes)
        if rows < 0:
            plain = segments / self._plain_seconds(segments)
            steps, lost_windows = 0, 2 * (1 - plain / self._tokens_per_second)
        else:
            steps, self._doubts_overlap = self._most_steps, True
            extra = Step(0, 0, rows * segments, 1, steps - self.draft_steps, 0)
            lost_windows = self._fit.seconds(extra) / self._plain_seconds(segments)
        wait = max(lost_windows / _PROBE_SHARE, _MEMORY_WINDOWS)
        self._probe_at = self._windows + int(min(wait, 2 * self._windows))
        return steps, rows

    def guess_gain(self, first: Step, guess: Step, chance: float, tokens: float) -> float:
        """Return the tokens gained by a guess that holds by `chance` and then gives `tokens`."""
        if_held, if_failed = self._guess_prices(first, guess)
        gain = chance * (tokens - if_held) - (1 - chance) * if_failed
        if gain > 0 and self._doubts_overlap:
            self._doubts_overlap = False
            return gain
        return gain - self._overlap

    def bare_guess_gain(self, chance: float) -> float:
        """The same for a guess of one row behind a window of one row."""
        if_held, if_failed = self._bare_guess
        return chance * (1 - if_held) - (1 - chance) * if_failed - self._overlap

    def credit(self, credits: Sequence[Sequence[float]]) -> None:
        """Record, for each segment, the tokens that its draft steps were expected to gain."""
        windows, memory = self._windows, min(self._windows, _MEMORY_WINDOWS)
        for step, gains in enumerate(zip(*filter(None, credits), strict=False)):
            # A step that is rarely asked for has to learn from few samples.
            age = windows - self._gains_seen_at[step]
            weight = min(age / memory, len(gains) / (len(gains) + 3))
            self._step_gains[step] += weight * (sum(gains) / len(gains) - self._step_gains[step])
            self._gains_seen_at[step] = windows

    def count(self, step: Step, tokens: int) -> None:
        """Record the tokens that a window gave."""
        self._windows += 1
        self._count += 1
        self._tokens += tokens
        self._segments += step.segments
        self._drafts += step.drafts
        self._any_drafts += step.any_drafts
        self._steps += step.draft_steps

    def learn(self, step: Step, stage_seconds: Sequence[float], latency: float | None) -> None:
        """Record a window's times. `latency` is known if the window waited behind no other."""
        fit, repeated, self._last_step = self._fit, step == self._last_step, step
        if repeated and fit.samples > _MEMORY_WINDOWS and self._windows % _REFRESH_WINDOWS:
            return  # a change of shape is what tells costs apart
        seconds = sum(stage_seconds)
        if not fit.learn(step, seconds, step):
            return
        if len(stage_seconds) > 1:
            *others, last = stage_seconds
            drafting = Step(*fit.weights).draft_steps * step.draft_steps
            fit.share([*others, max(last - drafting, last / 4)])
        if latency is not None:
            link = min(max(latency - seconds, 0.0), 2 * self._link_seconds + seconds / 8)
            self._link_seconds += (link - self._link_seconds) / 8

    def _guess_prices(self, first: Step, guess: Step) -> tuple[float, float]:
        """Return the price of a guess that holds, and of one that fails."""
        cost, shares = Step(*self._fit.weights), self._fit.shares
        first_drafting, drafting = (cost.draft_steps * each.draft_steps for each in (first, guess))
        first_layers = self._fit.seconds(first) - first_drafting
        layers = self._fit.seconds(guess) - drafting
        # If it holds, its verdict follows the first window's by its slowest stage's time.
        added = max(max(shares) * layers, shares[-1] * layers + drafting)
        # If it fails, the right window may find the first stage still busy with it.
        first_verdict = first_layers + first_drafting + self._link_seconds
        delay = max(shares[0] * (first_layers + layers) - first_verdict, 0.0)
        overhead, rate = _GUESS_OVERHEAD * first_verdict, self._tokens_per_second
        return (added + overhead) * rate, (delay + overhead) * rate

    def _plain_seconds(self, segments: int) -> float:
        return self._fit.seconds((1, segments - 1)) + self._link_seconds

    def _rate(self, segments: int) -> float:
        """Return tokens a second, lately or without drafts, whichever is more."""
        plain = segments / self._plain_seconds(segments)
        if not self._count:
            return plain
        sums = self._count, self._segments, self._drafts, self._any_drafts, self._steps
        seconds = self._fit.seconds(sums) + self._count * self._link_seconds
        return max(self._tokens / seconds, plain)

    def _fade(self, windows: int) -> None:
        kept = (1 - 1 / _MEMORY_WINDOWS) ** windows
        self._count *= kept
        self._tokens *= kept
        self._segments *= kept
        self._drafts *= kept
        self._any_drafts *= kept
        self._steps *= kept
