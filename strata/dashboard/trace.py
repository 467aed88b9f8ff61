"""The timeline in the Trace Event format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import msgspec

from strata.dashboard.records import Records, crossings
from strata.dashboard.status import Crossing, Stage

_ARGUMENTS = ("serial", "segments", "rows", "tokens", "drafted", "accepted")


def encode_trace(model: str, stages: Sequence[Stage], records: Records) -> bytes:
    events = [{"ph": "M", "name": "process_name", "pid": 1, "args": {"name": f"Strata: {model}"}}]
    for stage in stages:
        first, last = stage.layers
        name = f"stage {stage.index}: {stage.device} on {stage.node}, layers {first}-{last}"
        events.append(
            {"ph": "M", "name": "thread_name", **_track(stage.index), "args": {"name": name}}
        )
    # Event by event: one call over a full ring would hold the interpreter, and so every stream.
    parts = [msgspec.json.encode(event) for event in chain(events, _slices(crossings(records)))]
    return b'{"displayTimeUnit":"ms","traceEvents":[' + b",".join(parts) + b"]}"


def _track(stage: int) -> dict[str, Any]:
    return {"pid": 1, "tid": 100 + stage}  # a viewer takes thread 0 for the kernel's idle task


def _slices(windows: Sequence[Crossing]) -> Iterator[dict[str, Any]]:
    free_at: Counter[int] = Counter()  # by stage, in microseconds
    for window in windows:
        arguments = {name: getattr(window, name) for name in _ARGUMENTS}
        for stage, (start, seconds) in enumerate(zip(window.starts, window.seconds, strict=True)):
            # Each was rounded, and a viewer drops a slice that starts inside the one before it.
            begin = max(round((start - windows[0].sent) * 1e6), free_at[stage])
            free_at[stage] = max(round((start + seconds - windows[0].sent) * 1e6), begin)
            micros = {"ts": begin, "dur": free_at[stage] - begin}
            yield {"ph": "X", "name": window.kind, **_track(stage), **micros, "args": arguments}
