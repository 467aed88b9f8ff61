"""Turns the cost of rows, draft steps and guesses into tokens, for one size of batch.

Time is worth the tokens that windows of this size have lately given in it. A draft pays if its
chance of being kept is above the price of its row.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, count, cycle

from strata.driver.costs import Step, StepCosts, step_of
from strata.driver.policy import Policy

_MEMORY_WINDOWS = 32
_REFRESH_WINDOWS = 8
_PROBE_SHARE = 0.004  # of the time, spent on drafting more than pays, and again on less
_PROBE_AFTER_FULL = 2  # windows; one short window may only be the end of a reply
_REFUSALS = 64  # one in so many guesses is made although stages seem to slow each other
_NO_ROWS = -1 << 10  # a change in rows that leaves no draft
_GUESS_OVERHEAD = 0.02  # of a window: the messages, and a margin for what is not modelled


class Prices:
    def __init__(self, policy: Policy, most_steps: int, step_rows: int) -> None:
        self._policy, self._most_steps, self._step_rows = policy, most_steps, step_rows
        self.costs = StepCosts(policy.stages)
        self._fit = self.costs.fit
        self._tokens_per_second = 0.0
        self._windows = self._refreshed_at = 0
        # Sums over recent windows, which fade.
        self._tokens = self._segments = self._drafts = self._any_drafts = self._steps = 0.0
        self._count = 0.0
        # The tokens that each draft step gains for a segment, and the window that last told.
        self._step_gains = [0.4 * 0.6**step for step in range(most_steps)]
        self._gains_seen_at = [0] * most_steps
        self._less_at, self._more_at = 2, 5  # the windows at which each kind of probe is due
        self._probe_rows = cycle((1, 2))
        self._refusals = count(1)
        self._bare_guess = 1.0, 0.0, 0.0

        self.row = 0.0
        self.first_row = 0.0  # on top of `row`
        self.draft_steps = most_steps  # how many are worth asking for

    @property
    def probe_is_due(self) -> bool:
        return self._windows >= self._less_at or self._windows >= self._more_at

    def refresh(self, segments: int, streams: int) -> None:
        """Bring the prices up to date, if they are due. `streams` decode, in all groups."""
        windows = self._windows
        if self._policy.always or (
            windows > _MEMORY_WINDOWS and windows < self._refreshed_at + _REFRESH_WINDOWS
        ):
            return
        self._fade(windows - self._refreshed_at)
        self._refreshed_at = windows
        cost = self.costs.weights
        plain = segments / self._plain_seconds(segments)
        self._tokens_per_second = self._recent_rate() if self._count else plain
        rate = max(self._tokens_per_second, plain)  # drafts must beat having none
        self.row = cost.drafts * rate
        if segments > 1 and segments * self._policy.segment_rows > self._step_rows:
            self.row += cost.window * rate / self._step_rows  # rows overflow into more windows
        self.first_row = cost.any_drafts * rate / segments
        if self._policy.guesses:
            bare = step_of(1, 1, self.draft_steps)
            self._bare_guess = self._guess_prices(bare, bare)
        # Groups keep every stage busy, and the others then wait for the last one.
        side_by_side = min(self._policy.groups, self._policy.stages, streams)
        step_price = cost.draft_steps * rate * side_by_side
        net = [0.0, *accumulate(gain * segments - step_price for gain in self._step_gains)]
        self.draft_steps = net.index(max(net))

    def probe(self, segments: int) -> tuple[int, int] | None:
        """Now and then, return draft steps to ask for and rows to add to the window after.

        Costs and gains are seen only for what is tried.
        """
        if not self.probe_is_due:
            return None
        plain_seconds = self._plain_seconds(segments)
        if self._windows >= self._less_at:
            gain = max(1 - segments / plain_seconds / self._tokens_per_second, 0.0)
            self._less_at = self._next_probe(3 * gain)
            return 0, _NO_ROWS
        rows = next(self._probe_rows)
        extra = Step(0, 0, rows * segments, 1, self._most_steps - self.draft_steps)
        self._more_at = self._next_probe(self._fit.seconds(extra) / plain_seconds)
        return self._most_steps, rows

    def guess_gain(self, first: Step, guess: Step, chance: float, tokens: float) -> float:
        """Return the tokens gained by a guess that holds by `chance` and then gives `tokens`."""
        if_held, if_failed, slowed = self._guess_prices(first, guess)
        gain = chance * (tokens - if_held) - (1 - chance) * if_failed
        if 0 < gain <= slowed and not next(self._refusals) % _REFUSALS:
            return gain  # only a guess can show that stages no longer slow each other
        return gain - slowed

    def bare_guess_gain(self, chance: float) -> float:
        """The same for a guess of one row behind a window of one row."""
        if_held, if_failed, slowed = self._bare_guess
        return chance * (1 - if_held) - (1 - chance) * if_failed - slowed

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
        # While full windows are kept whole, a probe could only break a run of guesses.
        if tokens == (1 + step.segments) * self._policy.segment_rows:
            later = self._windows + _PROBE_AFTER_FULL
            self._less_at = max(self._less_at, later)
            if self.draft_steps == self._most_steps:
                self._more_at = max(self._more_at, later)

    def _next_probe(self, lost_windows: float) -> int:
        """Probes come often at first, and then as often as their cost allows."""
        lost_windows += self._policy.guesses / 2  # it may have ended a run of guesses
        wait = max(lost_windows / _PROBE_SHARE, _MEMORY_WINDOWS)
        return self._windows + int(min(wait, 3 * self._windows))

    def _guess_prices(self, first: Step, guess: Step) -> tuple[float, float, float]:
        """Return the price of a guess that holds, of one that fails, and of slowing `first`."""
        cost, shares = self.costs.weights, self._fit.shares
        first_drafting, drafting = (cost.draft_steps * each.draft_steps for each in (first, guess))
        first_layers = self._fit.seconds(first) - first_drafting
        layers = self._fit.seconds(guess) - drafting
        # If it holds, its verdict follows the first window's by its slowest stage's time.
        added = max(max(shares) * layers, shares[-1] * layers + drafting)
        # If it fails, the right window may find the first stage still busy with it.
        first_verdict = first_layers + first_drafting + self.costs.link_seconds
        delay = max(shares[0] * (first_layers + layers) - first_verdict, 0.0)
        overhead, rate = _GUESS_OVERHEAD * first_verdict, self._tokens_per_second
        slowed = self.costs.slowdown * min(
            shares[0] * layers, first_verdict - shares[0] * first_layers
        )
        return (added + overhead) * rate, (delay + overhead) * rate, slowed * rate

    def _plain_seconds(self, segments: int) -> float:
        return self._fit.seconds((1, segments - 1)) + self.costs.link_seconds

    def _recent_rate(self) -> float:
        """Return tokens a second, as if each window had waited for the one before it."""
        sums = self._count, self._segments, self._drafts, self._any_drafts, self._steps
        return self._tokens / (self._fit.seconds(sums) + self._count * self.costs.link_seconds)

    def _fade(self, windows: int) -> None:
        kept = (1 - 1 / _MEMORY_WINDOWS) ** windows
        self._count *= kept
        self._tokens *= kept
        self._segments *= kept
        self._drafts *= kept
        self._any_drafts *= kept
        self._steps *= kept
