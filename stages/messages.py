"""What the driver and the stages say to each other. Nothing here imports torch."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

PAGE_TOKENS = 64
# A segment of up to this many rows is a step, and may hold guesses. A longer one is a chunk.
STEP_ROWS = 16
MAX_STEP_ROWS = 256  # in one window, which also has at most this many outputs
MAX_TOP_LOGPROBS = 20
# As a segment's only token: the slot's latest sample, which a stage with all the layers knows.
LATEST_SAMPLE = -1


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


class Image(Struct, frozen=True, kw_only=True):
    """An image in a prompt, where it takes `rows * columns` tokens from `start` on.

    Those tokens' ids lie between the vocabulary's size and 2**31, and follow from the pixels, so
    prompts with different images differ. Stages read every such id as `token`.
    """

    start: int
    rows: int
    columns: int
    token: int
    pixels: bytes  # uint8 RGB [height, width, 3], in whole tokens; only the first stage gets them

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns


class Admission(Struct, frozen=True):
    """Hands a slot to a request. It comes with the request's first segment in that slot."""

    sampling: Sampling
    prompt_tokens: int
    # If that segment starts after 0: the tokens before it, and the pages that hold them.
    prefix: list[int] = []
    prefix_pages: list[int] = []
    images: list[Image] = []  # in order
    grammar: str | None = None  # llguidance's, which the reply must follow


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
    pages: list[int]  # the KV pages for positions `start` to `end + drafts`, in order
    # A token is sampled after each of this many last rows. All but the first of those rows are
    # drafts: one is accepted if it is the sample before it, and those before it were accepted.
    outputs: int = 0
    next_token: int | None = None  # what follows a segment without outputs; the MTP block reads it
    drafts: int = 0  # MTP drafts wanted, to follow the last accepted row's sample
    # A guess holds only if the slot's previous segment is accepted whole and its last sample is
    # this one's first token. The last stage knows, and skips a window of nothing but failed ones.
    guess: bool = False
    admission: Admission | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class SaveState(Struct, frozen=True, tag=True):
    """Copy all of a slot's state but its pages to a checkpoint.

    A slot that loads it may start a segment wherever the saved slot could have.
    """

    slot: int
    checkpoint: int


class LoadState(Struct, frozen=True, tag=True):
    checkpoint: int
    slot: int


class CopyState(Struct, frozen=True, tag=True):
    """From one checkpoint to another, as when one is parked in RAM."""

    source: int
    target: int


class CopyPages(Struct, frozen=True, tag=True):
    """The sources lie all on the device or all in RAM, and so do the targets."""

    sources: list[int]
    targets: list[int]


Move = SaveState | LoadState | CopyState | CopyPages


class Window(Struct, frozen=True, tag=True):
    """Moves of state, in order, and then one pass over some rows. Either may be empty.

    A slot has at most one segment in it. With a segment of over `STEP_ROWS` rows it has at most
    `Capacity.window_rows` rows, all settled; else at most `Capacity.step_rows`.

    Between stages it travels with the rows' residuals, as raw float32 [rows, residual_width].
    """

    serial: int
    segments: list[Segment]
    stage_seconds: list[float] = []  # each stage appends the time that it took
    moves: list[Move] = []
    stage_starts: list[float] = []  # and when it began, on its own clock

    @property
    def rows(self) -> int:
        return sum(len(segment.tokens) for segment in self.segments)


class Sample(Struct, frozen=True, array_like=True):
    """A chosen token. Log-probabilities are the model's own, before bias, penalties or filters."""

    token: int
    logprob: float | None = None
    alternatives: list[tuple[int, float]] = []  # likeliest first


class Draft(Struct, frozen=True, array_like=True):
    token: int
    logprob: float  # the drafter's own, before bias, penalties or filters


class Verdict(Struct, frozen=True, tag=True):
    """The last stage's answer to a window."""

    serial: int
    # For each segment: the samples that accepted its drafts, and one more. A failed guess: none.
    samples: list[list[Sample]]
    stage_seconds: list[float]
    drafts: list[list[Draft]] = []  # for each segment; fewer than asked at the context's end
    stage_starts: list[float] = []


class Capacity(Struct, frozen=True, kw_only=True):
    """What the driver may ask of every stage."""

    slots: int
    pages: int
    context_tokens: int  # in one slot
    window_rows: int
    step_rows: int = STEP_ROWS  # in a window of steps; at most MAX_STEP_ROWS
    unsettled_rows: int = 0  # in one slot
    drafts: int = 0  # the most MTP drafts that a segment may ask for; 0: there is no MTP block
    checkpoints: int = 0
    # Checkpoints and pages in RAM are numbered after those on the device. A checkpoint is saved
    # and loaded wherever it lies; a page in RAM can only be copied.
    parked_checkpoints: int = 0
    parked_pages: int = 0
    kv_int8: bool = False


class ExpertPlan(Struct, frozen=True, kw_only=True):
    """How a stage serves routed experts that its device cannot all hold."""

    cache_bytes: int
    # pinned: a copy of all in RAM, which the GPU reads itself. mapped: the file, through the page
    # cache. resident: the file too, with the experts that have no slot locked in RAM.
    home: Literal["pinned", "mapped", "resident"] = "pinned"
    pcie_share: float | None = None  # of a step's misses; None: by measured rates. 0 unless pinned
    link_bytes_per_second: float | None = None  # None: measured
    adapt_every: int | None = None  # windows; 0 freezes the cache; None: as suits the share
    adapt_async: bool = True  # where the share is 0: windows go on while slots are swapped
    profile_folder: str | None = None  # where what it learns is kept
    helper_bytes: int = 0  # of slots on a helper GPU, which takes misses before the CPU does
    helper_desk: str | None = None  # the file that the two share


class Vocabulary(Struct, frozen=True):
    """What the last stage needs to follow grammars."""

    tokenizer_json: str
    stop_tokens: list[int]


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
    mtp_path: str | None = None  # where `capacity.drafts` needs an MTP block that the model lacks
    experts: ExpertPlan | None = None  # None: all routed experts are on the device
    vision_path: str | None = None  # of the tower that the first stage loads; None: no images
    vision_on_cpu: bool = False
    vocabulary: Vocabulary | None = None  # None: no grammars
