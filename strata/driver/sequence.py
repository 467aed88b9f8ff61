"""What the scheduler knows of one job, and of the windows in flight."""

from __future__ import annotations

from array import array
from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stages.messages import Admission, Segment
from strata.driver.acceptance import NO_FORECAST, Forecast
from strata.driver.lookup import Lookup
from strata.driver.pages import Page
from strata.driver.protocol import Job

Text = NDArray[np.intc]


class Cut(NamedTuple):
    """A length at which a prompt's prefix is filed in the cache."""

    position: int
    shared: bool = False  # other conversations start with it too


@dataclass(slots=True)
class Counts:
    """The counters of `Output`, for one job or for all."""

    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    guesses: int = 0
    held_guesses: int = 0


@dataclass(slots=True, eq=False)
class Sequence:
    """A job, waiting or in a slot.

    There are no phases: `tokens` are known, `computed` of them have been sent to the stages, and a
    window closes some of the gap. A preempted sequence reads its reply as it read its prompt.
    """

    job: Job
    arrival: int
    tokens: list[int]  # the prompt, then the reply
    limit: int  # the reply ends when there are this many tokens
    counts: Counts = field(default_factory=Counts)
    started_at: float | None = None
    first_token_at: float | None = None

    # While it waits: the sequence that is about to file a prefix for it, and that prefix's length.
    leader: tuple[Sequence, int] | None = None

    # While it has a slot.
    slot: int = -1
    pages: list[Page] = field(default_factory=list)
    computed: int = 0
    admission: Admission | None = None  # until its first segment is sent
    cuts: list[Cut] = field(default_factory=list)  # those still ahead, rising
    filed: int = 0  # the length of its longest prefix in the cache
    checks: list[Check] = field(default_factory=list)  # in flight and of use: one, and the next
    guessing: bool = False  # a guess is in flight that is not known to hold
    serial: int = 0  # of its latest window

    # The drafters' notes.
    lookup: Lookup | None = None
    proposal: Forecast = NO_FORECAST  # the MTP drafts that follow `tokens`
    credits: list[float] = field(default_factory=list)  # tokens that each step asked for has gained
    forecasts: deque[Forecast] = field(default_factory=deque)  # not yet compared with the text
    probe_rows: int = 0  # added to its next drafts, to learn what rows cost

    _text: Text = field(default_factory=lambda: np.empty(0, np.intc))

    @property
    def unread_tokens(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def turn(self) -> int:
        """How much of the prompt the conversation's next prompt is expected to repeat."""
        return min([*self.job.boundaries[-1:], len(self.job.prompt) - 1])

    def text(self) -> Text:
        """Return `tokens` as an array that never changes. Each token is converted once."""
        if new := self.tokens[len(self._text) :]:
            self._text = np.concatenate((self._text, np.frombuffer(array("i", new), np.intc)))
        return self._text


@dataclass(slots=True, eq=False)
class Check:
    """A segment in flight, with the sequence that waits for its samples."""

    sequence: Sequence
    segment: Segment
    chance: float = 1.0  # that all its drafts are accepted
    live: bool = True  # False: it has no outputs, its guess has failed, or its sequence has left


class Kind(Enum):
    PROMPT = auto()
    STEP = auto()
    GUESS = auto()
    SEQUEL = auto()


@dataclass(slots=True, eq=False)
class Flight:
    """A window in flight."""

    kind: Kind
    checks: list[Check]
    group: int = 0
    rows: int = 0
    draft_steps: int = 0
    moved: bool = False  # its time includes moves of state
    sent_at: float = 0.0
    alone: bool = False  # no other window was in flight then
    credits: list[list[float]] = field(default_factory=list)  # of the drafts that it used up
    weighed: bool = False  # a guess behind it has been considered
    followed: bool = False  # and sent
