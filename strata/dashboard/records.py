"""Reads the driver's records of windows: as crossings on one clock, and as speeds over time."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.dashboard.status import Crossing, Second
from strata.driver.timeline import Fate

Records = NDArray[np.void]
Times = NDArray[np.float64]

_DRIFT = 1e-4  # the most by which two machines' clocks are taken to part, in seconds a second
_PAUSE_SECONDS = 0.005  # a shorter gap between two windows is the driver at work, not idleness
_KINDS = [fate.name.lower() for fate in Fate]


def aligned_starts(records: Records) -> Times:
    """Return [windows, stages]: when each stage began each window, on the driver's clock.

    A stage begins a window after the one before it has finished, and before the verdict is back.
    One whose times say otherwise has another clock. It is moved as early as that order allows, so
    it is drawn early by the time that its quickest hand-over took.
    """
    starts, ready, back = records["starts"].copy(), records["sent"], records["back"]
    for start, seconds in zip(starts.T, records["seconds"].T, strict=True):
        if np.any(start < ready) or np.any(start + seconds > back):
            start += _highest_nearby(ready - start, back)
        ready = start + seconds
    return starts


def _highest_nearby(values: Times, at: Times) -> Times:
    """Return for each moment the highest value, each less the drift since or until its own."""
    drift = at * _DRIFT
    earlier = np.maximum.accumulate(values + drift) - drift
    later = np.maximum.accumulate((values - drift)[::-1])[::-1] + drift
    return np.maximum(earlier, later)


def crossings(records: Records, skip: int = 0) -> list[Crossing]:
    """The first `skip` records only help to place the stages' clocks."""
    starts, records = aligned_starts(records)[skip:], records[skip:]
    counts = (records[name] for name in ("segments", "rows", "tokens", "drafted", "accepted"))
    times = records["sent"], records["back"], starts, records["seconds"]
    columns = records["serial"], np.take(_KINDS, records["fate"]), *counts
    lists = (column.tolist() for column in (*columns, *(each.round(6) for each in times)))
    return list(map(Crossing, *lists))


def history(records: Records) -> list[Second]:
    fate, drafted, accepted = records["fate"], records["drafted"], records["accepted"]
    prompt = fate == Fate.PROMPT
    seconds, bins = np.unique(records["back"].astype(np.int64), return_inverse=True)

    def totals(values: NDArray[Any], kind: type = int) -> list[float]:
        return np.bincount(bins, values, len(seconds)).astype(kind).tolist()

    columns = (
        totals(records["tokens"] * ~prompt),
        totals(_flying_seconds(records, ~prompt), float),
        totals(records["rows"] * prompt),
        totals(_flying_seconds(records, prompt), float),
        totals(drafted),
        totals(accepted),
        totals(fate >= Fate.GUESSED),
        totals(fate == Fate.GUESSED),
    )
    return list(map(Second, seconds.tolist(), *columns))


def _flying_seconds(records: Records, chosen: NDArray[np.bool_]) -> Times:
    """Share out, among the chosen windows, the time for which any of them was in flight."""
    sent, back, seconds = records["sent"][chosen], records["back"][chosen], np.zeros(len(records))
    before = np.concatenate(([-np.inf], back))[:-1]
    seconds[chosen] = back - np.where(sent - before > _PAUSE_SECONDS, sent, before)
    return seconds
