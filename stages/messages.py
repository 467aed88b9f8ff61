"""What the driver and the stages say to each other. Nothing here imports torch."""

from __future__ import annotations

from msgspec import Struct

PAGE_TOKENS = 64
MAX_TOP_LOGPROBS = 20


class Sampling(Struct, frozen=True, kw_only=True):
    """How a slot's tokens are chosen. The defaults are greedy and change no logit."""

    temperature: float = 0.0
    top_k: int = 0  # 0: off
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0  # on generated tokens
    frequency_penalty: float = 0.0  # on generated tokens
    repetition_penalty: float = 1.0  # on the prompt and generated tokens
    logit_bias: tuple[tuple[int, float], ...] = ()
    seed: int = 0  # 0 <= seed < 2**63
    choice: int = 0  # tells apart the replies to one request
    logprobs: int | None = None  # how many alternatives to report; None reports nothing


class Admission(Struct, frozen=True):
    """Hands a slot to a new request."""

    sampling: Sampling
    prompt_tokens: int


class Segment(Struct, frozen=True, kw_only=True):
    """One slot's rows in a window.

    The slot's first `start` rows are kept and any later ones dropped, so a rollback is a segment
    that starts before the last one ended, and a reset is one that starts at 0.
    """

    slot: int
    start: int
    tokens: list[int]
    # The slot's first `settled` rows are final: no later segment, but a reset, starts before them.
    # It is `end` unless rows are guesses.
    settled: int
    pages: list[int]  # the KV pages that hold rows `start` to `end`, in order
    outputs: int = 0  # a token is sampled after each of this many last rows
    admission: Admission | None = None
    positions: list[tuple[int, int, int]] | None = None  # rotary; None: each row's own index

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Window(Struct, frozen=True, tag=True):
    """One pass over some rows. A slot has at most one segment in it.

    Between stages it travels with the rows' residuals, as raw float32 [rows, residual_width].
    """

    serial: int
    segments: list[Segment]
    stage_seconds: list[float] = []  # each stage appends the time that it took

    @property
    def rows(self) -> int:
        return sum(len(segment.tokens) for segment in self.segments)


class Sample(Struct, frozen=True, array_like=True):
    """A chosen token. Log-probabilities are the model's own, before bias, penalties or filters."""

    token: int
    logprob: float | None = None
    alternatives: list[tuple[int, float]] = []  # likeliest first


class Verdict(Struct, frozen=True, tag=True):
    """The last stage's answer to a window."""

    serial: int
    samples: list[list[Sample]]  # for each segment, one for each of its outputs
    stage_seconds: list[float]


class Capacity(Struct, frozen=True, kw_only=True):
    """What the driver may ask of every stage."""

    slots: int
    pages: int
    context_tokens: int  # in one slot
    window_rows: int
    unsettled_rows: int = 0  # in one slot


class StagePlan(Struct, frozen=True, kw_only=True):
    """All that a stage needs to load."""

    model_path: str  # a checkpoint folder or a GGUF shard
    device: str  # as torch names it inside the stage's process
    first_layer: int
    end_layer: int  # one past the last
    capacity: Capacity
    exact: bool  # float32 throughout
    threads: int
    ngram_cache_rows: int = 0
