"""The `strata_*` series, in Prometheus's text format."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import Metric, generate_latest
from prometheus_client.core import HistogramMetricFamily

from strata.dashboard.status import Driver, Stage, Status
from strata.dashboard.traffic import BUCKET_SECONDS, Durations, Traffic

Points = Iterable[tuple[dict[str, object], float]]

# By the driver's own names. A series is a counter if its name ends in _total.
_DRIVER = {
    "waiting": ("requests_waiting", "Replies that wait for a slot"),
    "slots": ("slots", "Replies that can run together"),
    "free_slots": ("slots_free", "Slots that no reply holds"),
    "pages": ("kv_pages", "KV pages on the devices"),
    "free_pages": ("kv_pages_free", "KV pages that no reply holds"),
    "cached_pages": ("kv_pages_cached", "Free KV pages that hold a cached prefix"),
    "cached_prefixes": ("cached_prefixes", "Prefixes in the prompt cache"),
    "windows": ("windows_total", "Windows sent to the stages"),
    "prompt_tokens": ("prompt_tokens_total", "Prompt tokens computed"),
    "cached_tokens": ("cached_tokens_total", "Prompt tokens taken from the prompt cache"),
    "generated_tokens": ("generated_tokens_total", "Tokens generated"),
    "drafted_tokens": ("drafted_tokens_total", "Drafts verified"),
    "accepted_tokens": ("accepted_tokens_total", "Drafts kept"),
    "guesses": ("guesses_total", "Guesses sent"),
    "held_guesses": ("held_guesses_total", "Guesses that held"),
    "preemptions": ("preemptions_total", "Replies that gave up their slot for lack of KV pages"),
}
_STAGE = {
    "busy_seconds": "Time spent on windows",
    "windows": "Windows finished",
    "rows": "Rows in those windows",
}
_EXPERT_ROUTES = {"hit": "hits", "fetch": "fetches", "helper": "helper_hits", "cpu": "cpu_misses"}


@dataclass(frozen=True)
class Scrape:
    status: Status
    traffic: Traffic
    open_requests: int
    fingerprint: str

    def encode(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        status, traffic = self.status, self.traffic
        names: dict[str, object] = {"model": status.model, "fingerprint": self.fingerprint}
        yield _series("info", "The model and the effective config", [(names, 1)])
        yield _series("up", "1 while the engine can answer", [({}, not status.failure)])
        yield _series("restarts_total", "Restarts that have finished", [({}, status.restarts)])
        yield _series("requests_open", "Requests running or waiting", [({}, self.open_requests)])
        outcomes: Points = [({"outcome": name}, n) for name, n in traffic.outcomes.items()]
        yield _series("requests_total", "Requests that reached the engine", outcomes)
        yield _histogram("first_token", "From a request to its first token", traffic.first_token)
        yield _histogram("request", "From a request to its last token", traffic.whole_request)
        if status.driver:
            yield from _driver_series(status.driver)
        yield from _stage_series(status.stages)
        yield from _expert_series(status.stages)


def _series(name: str, meaning: str, points: Points) -> Metric:
    family = name.removesuffix("_total")
    metric = Metric(f"strata_{family}", meaning, "gauge" if family == name else "counter")
    for labels, value in points:
        metric.add_sample(f"strata_{name}", {k: str(v) for k, v in labels.items()}, value)
    return metric


def _histogram(name: str, meaning: str, durations: Durations) -> Metric:
    limits = [*(str(float(limit)) for limit in BUCKET_SECONDS), "+Inf"]
    buckets = list(zip(limits, accumulate(durations.counts), strict=True))
    return HistogramMetricFamily(
        f"strata_{name}_seconds", meaning, buckets, durations.total_seconds
    )


def _driver_series(driver: Driver) -> Iterator[Metric]:
    for field, (name, meaning) in _DRIVER.items():
        yield _series(name, meaning, [({}, getattr(driver, field))])


def _stage_series(stages: Sequence[Stage]) -> Iterator[Metric]:
    health: Points = [
        ({"stage": s.index, "node": s.node, "device": s.device}, s.health == "serving")
        for s in stages
    ]
    yield _series("stage_up", "1 while the stage serves", health)
    # The others give no counts, and a 0 would read as a reset.
    serving = [stage for stage in stages if stage.health == "serving"]
    for field, meaning in _STAGE.items():
        counts: Points = [({"stage": s.index}, getattr(s, field)) for s in serving]
        yield _series(f"stage_{field}_total", meaning, counts)
    held: Points = [
        ({"stage": s.index, "use": use}, count) for s in serving for use, count in s.bytes.items()
    ]
    yield _series("stage_memory_bytes", "Memory of the stage's device, by use", held)


def _expert_series(stages: Sequence[Stage]) -> Iterator[Metric]:
    layers = [(s.index, each) for s in stages if s.expert_cache for each in s.expert_cache.layers]
    slots: Points = [({"stage": stage, "layer": each.layer}, each.slots) for stage, each in layers]
    yield _series("expert_slots", "Experts that the cache has room for", slots)
    uses: Points = [
        ({"stage": stage, "layer": each.layer, "route": route}, getattr(each, field))
        for stage, each in layers
        for route, field in _EXPERT_ROUTES.items()
    ]
    yield _series("expert_uses_total", "Uses of an expert by a window, by where it was found", uses)
