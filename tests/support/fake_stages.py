"""Stages that hold tokens where real ones hold KV and state, and insist on the messages' contract.

The next token is a hash of what a slot's pages hold, and its recurrent state must hold the same.
"""

import math
import random
import zlib
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from stages.messages import (
    LATEST_SAMPLE,
    MAX_STEP_ROWS,
    PAGE_TOKENS,
    STEP_ROWS,
    Capacity,
    CopyPages,
    CopyState,
    Draft,
    LoadState,
    Sample,
    Sampling,
    SaveState,
    Verdict,
)
from strata.driver.pages import pages_for
from strata.driver.protocol import Job
from strata.driver.simulation import Simulation, StageTimes

GPU = StageTimes(2e-3, extra_row=4e-4, draft_step=2e-4, chunk=0.01, prompt_row=5e-5, link=5e-5)
CPU = StageTimes(0.01, extra_row=9e-3, draft_step=4e-3, chunk=0.01, prompt_row=2e-3, link=1e-4)
SPOILED = -1


@dataclass(frozen=True)
class Model:
    """With the chance `copying` a token is the one before it plus one, so that passages recur."""

    vocab: int = 50
    copying: float = 0.0

    def follow(self, text, sampling):
        """Yield the tokens that follow a text."""
        token, digest = int(text[-1]), zlib.crc32(np.asarray(text, np.int32), sampling.seed)
        while True:
            noise = hash((digest, 0))
            copies = noise % 1000 < 1000 * self.copying
            token = (token + 1 if copies else noise >> 12) % self.vocab
            digest = zlib.crc32(token.to_bytes(4, "little"), digest)
            yield token

    def reply(self, job, context):
        """The reply and its finish, with no scheduler."""
        reply = []
        for token in self.follow(job.prompt, job.sampling):
            reply.append(token)
            if token in job.stop_tokens:
                return reply, "stop"
            if len(reply) == min(job.max_tokens, context - len(job.prompt)):
                return reply, "length"


@dataclass(frozen=True)
class State:
    """Recurrent state: the rows that it has seen, of which the first `folded` cannot be undone."""

    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    folded: int = 0


class Stage:
    def __init__(self, capacity, recurrent):
        self.capacity, self.recurrent = capacity, recurrent
        pages = capacity.pages + capacity.parked_pages
        self.cells = np.full((pages, PAGE_TOKENS), SPOILED, np.int32)
        self.tables = [[] for _ in range(capacity.slots)]
        self.states = [State()] * capacity.slots
        self.checkpoints = [None] * (capacity.checkpoints + capacity.parked_checkpoints)

    def move(self, move):
        match move:
            case SaveState(slot, checkpoint):
                self.checkpoints[checkpoint] = self.states[slot]
            case LoadState(checkpoint, slot):
                self.states[slot] = self.checkpoints[checkpoint]
            case CopyState(source, target):
                self.checkpoints[target] = self.checkpoints[source]
            case CopyPages(sources, targets):
                for pages in (sources, targets):
                    assert len({page < self.capacity.pages for page in pages}) == 1
                assert len(sources) == len(set(targets) - set(sources))
                self.cells[targets] = self.cells[sources]
        assert self.recurrent or isinstance(move, CopyPages)

    def write(self, segment):
        capacity, slot, start, end = self.capacity, segment.slot, segment.start, segment.end
        table, state = self.tables[slot], self.states[slot] if start else State()
        if admission := segment.admission:
            assert (len(admission.prefix), len(admission.prefix_pages)) == (start, pages_for(start))
            table[:] = admission.prefix_pages
            if not self.recurrent:
                state = State(np.array(admission.prefix, np.int32))
            assert state.rows[:start].tolist() == admission.prefix
        assert state.folded <= start <= len(state.rows)
        assert state.folded <= segment.settled <= end <= segment.settled + capacity.unsettled_rows
        rows = np.concatenate((state.rows[:start], np.array(segment.tokens, np.int32)))
        self.states[slot] = State(rows, segment.settled)

        reach, first = end + segment.drafts, start // PAGE_TOKENS
        assert start < end <= reach <= capacity.context_tokens
        assert first <= len(table) and len(segment.pages) == pages_for(reach) - first
        assert max(segment.pages) < capacity.pages
        table[first : pages_for(reach)] = segment.pages
        cells = self.cells[segment.pages]
        written = slice(start - first * PAGE_TOKENS, reach - first * PAGE_TOKENS)
        cells.ravel()[written] = segment.tokens + [SPOILED] * segment.drafts
        self.cells[segment.pages] = cells

    def read(self, segment):
        pages = self.tables[segment.slot][: pages_for(segment.end)]
        text = self.cells[pages].ravel()[: segment.end]
        assert np.array_equal(text, self.states[segment.slot].rows)
        return text


class FakeStages:
    """A first stage, which runs every window, and a last one, which skips failed guesses.

    An MTP draft is right with a chance drawn from `chances`. It says so if `honest`, and else
    claims near certainty.
    """

    def __init__(self, capacity, policy, model=None, chances=(1.0,), honest=True):
        self.capacity, self.model = capacity, model or Model()
        self.chances, self.honest = chances, honest
        self.first, self.last = (Stage(capacity, policy.recurrent) for _ in range(2))
        self.windows = []
        self._random = random.Random(0)
        self._admissions = [None] * capacity.slots
        self._previous = [None] * capacity.slots
        self._bonus = [None] * capacity.slots  # (position, token), after a segment accepted whole

    def __call__(self, window):
        self.windows.append(window)
        window = replace(window, segments=list(map(self._complete, window.segments)))
        self._check(window)
        failed = [self._has_failed(segment) for segment in window.segments]
        for stage in (self.first, self.last):
            for move in window.moves:
                stage.move(move)
            segments = [] if stage is self.last and all(failed) else window.segments
            for segment in segments:
                stage.write(segment)
            texts = [stage.read(segment) for segment in segments]
        samples, drafts = [[] for _ in failed], [[] for _ in failed]
        for index, segment in enumerate(window.segments):
            self._bonus[segment.slot] = None
            if segment.outputs and not failed[index]:
                samples[index], drafts[index] = self._sample(segment, texts[index])
        return Verdict(window.serial, samples, [], drafts)

    def _complete(self, segment):
        if segment.tokens != [LATEST_SAMPLE]:
            return segment
        position, token = self._bonus[segment.slot]
        assert position == segment.start
        return replace(segment, tokens=[token])

    def _check(self, window):
        capacity, segments = self.capacity, window.segments
        assert len({segment.slot for segment in segments}) == len(segments) > 0
        assert len({segment.guess for segment in segments}) == 1
        assert sum(segment.outputs for segment in segments) <= MAX_STEP_ROWS
        if any(len(segment.tokens) > STEP_ROWS for segment in segments):
            assert window.rows <= capacity.window_rows
            assert all(segment.settled == segment.end for segment in segments)
        else:
            assert window.rows <= capacity.step_rows
        for segment in segments:
            previous, self._previous[segment.slot] = self._previous[segment.slot], segment
            assert segment.drafts <= (capacity.drafts if segment.outputs else 0)
            assert (segment.next_token is None) == (segment.outputs > 0)
            if segment.admission:
                self._admissions[segment.slot] = segment.admission
                continue
            assert segment.start > 0
            assert previous.next_token in (None, segment.tokens[0])
            assert not segment.guess or segment.start == previous.end

    def _has_failed(self, segment):
        return segment.guess and self._bonus[segment.slot] != (segment.start, segment.tokens[0])

    def _sample(self, segment, text):
        admission, known = self._admissions[segment.slot], segment.end - segment.outputs + 1
        assert admission.prompt_tokens <= known
        truth, samples = self.model.follow(text[:known], admission.sampling), []
        for draft in [*text[known:].tolist(), None]:
            samples.append(Sample(next(truth)))
            if samples[-1].token != draft:
                break
        if len(samples) == segment.outputs:
            self._bonus[segment.slot] = segment.end, samples[-1].token
        return samples, [self._draft(next(truth)) for _ in range(segment.drafts)]

    def _draft(self, token):
        chance = self._random.choice(self.chances)
        if self._random.random() >= chance:
            token = (token + 7) % self.model.vocab
        return Draft(token, math.log(max(chance, 0.01) if self.honest else 0.99))


def capacity_for(policy, slots=1, context=4096, **fields):
    usual = {"pages": slots * pages_for(context), "window_rows": 512, "step_rows": 256}
    usual["checkpoints"] = policy.prompt_cache if policy.recurrent else 0
    return Capacity(
        slots=slots,
        context_tokens=context,
        unsettled_rows=policy.unsettled_rows,
        drafts=policy.mtp_drafts,
        **usual | fields,
    )


def simulate(policy, times=GPU, *, copying=0.0, chances=(1.0,), honest=True, vocab=1000, **room):
    """Return a simulation and its fake stages. `room` has entries of the capacity."""
    capacity = capacity_for(policy, **room)
    stages = FakeStages(capacity, policy, Model(vocab, copying), chances, honest)
    return Simulation(capacity, policy, times, stages), stages


def words(seed, count, vocab=1000):
    return random.Random(seed).choices(range(vocab), k=count)


def job(id, prompt, max_tokens=4, **fields):
    """`prompt` is tokens, or how many to draw."""
    prompt = words(id, prompt) if isinstance(prompt, int) else prompt
    return Job(id=id, prompt=prompt, max_tokens=max_tokens, sampling=Sampling(seed=id), **fields)
