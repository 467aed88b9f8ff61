"""What the front end and the driver say to each other."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from stages.messages import Image, Sample, Sampling


class Job(Struct, frozen=True, kw_only=True, tag=True):
    """One reply to generate. The front end has checked its tokens and its length."""

    id: int
    prompt: list[int]  # at least one token, and shorter than the context
    max_tokens: int  # at least 1; the context may end the reply sooner
    sampling: Sampling
    stop_tokens: frozenset[int] = frozenset()
    cache_prompt: bool = True  # False: reuse no earlier prefix
    boundaries: list[int] = []  # rising lengths of the prompt's prefixes that end at a turn
    images: list[Image] = []
    grammar: str | None = None  # a valid one of llguidance's; once it is met, a stop token follows


class Cancel(Struct, frozen=True, tag=True):
    id: int


class Output(Struct, frozen=True, kw_only=True, tag=True):
    """New tokens of a job. A stop token is sent too, as the last sample."""

    id: int
    samples: list[Sample]
    finish: Literal["stop", "length"] | None = None
    prompt_seconds: float  # from the job's first window to its first token
    decode_seconds: float  # from its first token to its latest
    # The job's totals so far.
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    guesses: int = 0
    held_guesses: int = 0


class SlotUse(Struct, frozen=True):
    slot: int
    prompt_tokens: int
    tokens: int  # of the prompt and the reply so far
    computed_tokens: int  # those sent to the stages


class Excerpt(Struct, frozen=True):
    """Some windows of the driver's timeline."""

    run: str  # tells this driver from the one before a restart, which counted its own windows
    stages: int
    now: float  # on the driver's clock
    records: bytes  # of `timeline.record_type(stages)`


class Activity(Struct, frozen=True):
    slots: list[SlotUse]  # those in use
    excerpt: Excerpt
