"""Turns the times at which tokens came, and the stages' counters, into figures."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from operator import sub, truediv
from statistics import median

from strata.bench.client import BenchError, Reply, Stage
from strata.bench.results import Figures


def of_prompt(reply: Reply, prompt_tokens: int) -> Figures:
    return Figures(
        first_token_ms=first_token_ms([reply]),
        tokens_per_second=prompt_tokens / (reply.arrivals[0] - reply.sent),
        server_tokens_per_second=reply.timings.prompt_per_second,
    )


def of_decode(reply: Reply, windows: dict[str, float]) -> Figures:
    seconds = reply.arrivals[-1] - reply.arrivals[0]
    if not seconds or not windows:
        raise BenchError(
            "the reply came all at once, or no stage counted it; raise --decode-tokens"
        )
    return Figures(
        first_token_ms=first_token_ms([reply]),
        tokens_per_second=(len(reply.arrivals) - 1) / seconds,
        server_tokens_per_second=reply.timings.predicted_per_second,
        **windows,
        **_drafts([reply]),
    )


def of_streams(
    replies: Sequence[Reply], windows: dict[str, float], least_tokens: int
) -> Figures | None:
    """None unless each stream got `least_tokens` in the span in which all of them were decoding."""
    start = max(reply.arrivals[0] for reply in replies)
    end = min(reply.arrivals[-1] for reply in replies)
    total = 0.0
    # Each stream is timed between windows of its own, or the span's edges would cut through some.
    for reply in replies:
        inside = [moment for moment in reply.arrivals if start <= moment <= end]
        tokens = sum(moment > inside[0] for moment in inside)
        if tokens < least_tokens:
            return None
        total += tokens / (inside[-1] - inside[0])
    seconds = max(reply.arrivals[-1] for reply in replies) - min(reply.sent for reply in replies)
    return Figures(
        first_token_ms=first_token_ms(replies),
        tokens_per_second=total,
        overall_tokens_per_second=sum(len(reply.arrivals) for reply in replies) / seconds,
        **windows,
        **_drafts(replies),
    )


def longest_gap_ms(stream: Reply, other: Reply) -> float:
    """Of the stream's gaps that overlap the reading of the other's prompt."""
    if stream.arrivals[-1] < other.arrivals[0]:
        raise BenchError("the stream filled the context before the prompt was read")
    return 1000 * max(
        later - earlier
        for earlier, later in pairwise(stream.arrivals)
        if later > other.sent and earlier < other.arrivals[0]
    )


def per_window(seconds: float, before: Sequence[Stage], after: Sequence[Stage]) -> dict[str, float]:
    """The figures of a decode window, if the stages ran any in the `seconds` between two counts."""
    pairs = list(zip(before, after, strict=True))
    busy = [new.decode_seconds - old.decode_seconds for old, new in pairs]
    ran = [
        new.decode_windows - old.decode_windows - (new.skipped_windows - old.skipped_windows)
        for old, new in pairs
    ]
    if min(ran) <= 0:
        return {}
    window_ms = 1000 * seconds / ran[-1]
    stages_ms = 1000 * sum(map(truediv, busy, ran))
    old, new = pairs[-1]
    return {
        "window_ms": window_ms,
        "stages_ms": stages_ms,
        "window_rows": (new.decode_rows - old.decode_rows)
        / (new.decode_windows - old.decode_windows),
        **({"outside_ms": window_ms - stages_ms} if window_ms >= stages_ms else {}),
    }


def hit_rate(before: Sequence[Stage], after: Sequence[Stage]) -> float | None:
    """Of the expert caches between two counts, if the stages have any."""

    def count(stages: Sequence[Stage]) -> tuple[int, int]:
        layers = [layer for s in stages if s.expert_cache for layer in s.expert_cache.layers]
        hits = sum(layer.hits for layer in layers)
        return hits, hits + sum(
            each.fetches + each.helper_hits + each.cpu_misses for each in layers
        )

    hits, uses = map(sub, count(after), count(before))
    return hits / uses if uses else None


def first_token_ms(replies: Sequence[Reply]) -> float:
    return 1000 * median(reply.arrivals[0] - reply.sent for reply in replies)


def _drafts(replies: Sequence[Reply]) -> dict[str, float]:
    timings = [reply.timings for reply in replies]
    return {
        "drafts": sum(each.draft_n for each in timings),
        "accepted_drafts": sum(each.draft_n_accepted for each in timings),
        "guesses": sum(each.guess_n for each in timings),
        "held_guesses": sum(each.guess_n_held for each in timings),
    }
