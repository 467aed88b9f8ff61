"""The body of `GET /v1/status`. It holds counts, times and names, and nothing of any prompt."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from strata.driver.protocol import SlotUse

# silent: it gives no answer, but has not been given up. restarting: another's failure ended it.
Health = Literal["serving", "silent", "dead", "restarting"]


class CachedLayer(Struct, frozen=True):
    layer: int
    slots: int
    hits: int
    fetches: int
    cpu_misses: int
    helper_hits: int = 0

    @property
    def uses(self) -> int:
        return self.hits + self.fetches + self.helper_hits + self.cpu_misses


class ExpertCache(Struct, frozen=True, kw_only=True):
    slots: int
    home: str
    pcie_share: float
    layers: list[CachedLayer]


class Stage(Struct, frozen=True, kw_only=True):
    """A stage that does not answer has only what was planned."""

    index: int
    node: str
    device: str
    device_model: str
    layers: tuple[int, int]
    health: Health
    bytes: dict[str, int]  # by use
    pid: int | None = None
    error: str | None = None
    kernels: str | None = None
    busy_share: float = 0.0
    busy_seconds: float = 0.0
    windows: int = 0
    rows: int = 0
    expert_cache: ExpertCache | None = None


class Driver(Struct, frozen=True, kw_only=True):
    waiting: int
    slots: int
    free_slots: int
    pages: int
    free_pages: int
    cached_pages: int
    cached_prefixes: int
    windows: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    guesses: int
    held_guesses: int
    preemptions: int


class Crossing(Struct, frozen=True):
    """A window's way through the stages. Times are seconds on the driver's clock."""

    serial: int
    kind: str  # a `Fate`, in lower case
    segments: int
    rows: int
    tokens: int
    drafted: int
    accepted: int
    sent: float
    back: float
    starts: list[float]
    seconds: list[float]


class Second(Struct, frozen=True):
    """The work that came back in one second. Time counts while such windows were in flight."""

    at: int
    decode_tokens: int
    decode_seconds: float
    prompt_tokens: int
    prompt_seconds: float
    drafted: int
    accepted: int
    guesses: int
    held_guesses: int


class Status(Struct, frozen=True, kw_only=True):
    model: str
    failure: str | None
    last_failure: str | None  # the latest that anyone was watching for
    restarts: int
    stages: list[Stage]
    driver: Driver | None  # None: it does not answer
    slots: list[SlotUse]
    run: str  # changes when the driver does, and with it the clock and the serials
    now: float
    windows: list[Crossing]
    history: list[Second]  # only seconds with work
