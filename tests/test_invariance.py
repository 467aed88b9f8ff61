"""In float32, real stages give one text for any mix of drafts, windows, split, batch and cache."""

import os
from collections import Counter
from itertools import pairwise
from random import Random

import pytest
from msgspec.structs import replace

from stages.messages import Capacity, Draft, Sampling, StagePlan
from stages.runner import Runner
from stages.weights.checkpoint import open_checkpoint
from strata.driver.policy import Policy
from strata.driver.simulation import Simulation
from tests.support.fake_stages import GPU
from tests.support.mixes import Traffic, draw_policy

CONTEXT, LONGEST_REPLY = 256, 24
MIXES = int(os.environ.get("INVARIANCE_MIXES", 15))  # for each family; more for a longer search
SAMPLINGS = [
    Sampling(),
    Sampling(repetition_penalty=1.3, frequency_penalty=0.4),
    Sampling(temperature=0.9, seed=7, top_k=30, top_p=0.95, presence_penalty=0.8),
    Sampling(temperature=0.4, seed=7, choice=1, min_p=0.02, repetition_penalty=1.2),
]


class Stages:
    def __init__(self, path, split, capacity):
        self.capacity, layers = capacity, open_checkpoint(path).spec.layers
        plan = {"model_path": str(path), "device": "cpu", "exact": True, "threads": 1}
        self.runners = [
            Runner(
                StagePlan(first_layer=first, end_layer=end, capacity=capacity, **plan),
                lambda *_: None,
            )
            for first, end in pairwise((0, *split, layers))
        ]

    def __call__(self, window):
        result = None
        for runner in self.runners:
            result = runner.run(window, None if result is None else result.tobytes())
        return result


class PlainReplies:
    """Replies from one stage and one slot, a token at a time."""

    def __init__(self, path):
        capacity = Capacity(slots=1, pages=4, context_tokens=CONTEXT, window_rows=CONTEXT)
        self._simulation = Simulation(capacity, Policy(), GPU, Stages(path, (), capacity))
        self._replies = {}

    def __call__(self, job):
        key = tuple(job.prompt), job.sampling, job.max_tokens, job.stop_tokens
        if key not in self._replies:
            self._simulation.scheduler.add(job)
            outputs = list(self._simulation.run())
            self._replies[key] = [each.samples[0].token for each in outputs], outputs[-1].finish
        return self._replies[key]


class ForcedDrafter:
    """Replaces the MTP block's drafts with ones that are right by `chance`, unless that is None."""

    def __init__(self, stages, traffic, plain, chance, random):
        self._stages, self._traffic, self._plain = stages, traffic, plain
        self._chance, self._random = chance, random
        self._texts, self._admissions = {}, {}

    def __call__(self, window):
        verdict = self._stages(window)
        if self._chance is None:
            return verdict
        drafts = map(self._drafts, window.segments, verdict.samples, verdict.drafts)
        return replace(verdict, drafts=list(drafts))

    def _drafts(self, segment, samples, drafts):
        if segment.admission:
            self._admissions[segment.slot] = segment.admission
            self._texts[segment.slot] = list(segment.admission.prefix)
        text, admission = self._texts[segment.slot], self._admissions[segment.slot]
        text[segment.start :] = segment.tokens
        if not samples:
            return []
        prompt = text[: admission.prompt_tokens]
        jobs = [job for job in self._traffic.jobs if job.sampling == admission.sampling]
        reply = max((self._plain(job)[0] for job in jobs if job.prompt == prompt), key=len)
        known = segment.end - segment.outputs + 1 + len(samples) - len(prompt)
        return [
            Draft(token ^ (self._random.random() >= self._chance), -0.1)
            for token in reply[known : known + len(drafts)]
        ]


def run_mix(stages, plain, vocab, random):
    capacity = stages.capacity
    policy = draw_policy(
        random,
        len(stages.runners),
        recurrent=capacity.checkpoints > 0,
        most_rows=4,
        has_mtp=capacity.drafts > 0,
    )
    crowded = random.random() < 0.4
    # The scheduler may be given less than the stages have.
    capacity = replace(
        capacity,
        slots=3 if crowded else random.randint(1, 3),
        window_rows=random.choice([23, 96]),
        step_rows=random.choice([6, 24]),
    )
    traffic = Traffic(random, CONTEXT, vocab, LONGEST_REPLY, SAMPLINGS, crowded=crowded)
    drafter = ForcedDrafter(stages, traffic, plain, random.choice([1, 1, 0, 0.7, None]), random)
    simulation = Simulation(capacity, policy, GPU, drafter)
    traffic.run(simulation, requests=5)
    traffic.check(plain)
    return simulation.scheduler.describe()


@pytest.mark.parametrize(
    ("family", "splits", "features"),
    [
        ("qwen4_exp", [(2,), (1, 3), ()], ["held_guesses", "parked_checkpoints", "preemptions"]),
        ("llama", [(1,)], ["guesses"]),
    ],
)
def test_the_text_does_not_depend_on_the_mix(random_checkpoint, family, splits, features):
    path, qwen = random_checkpoint(family), family.startswith("qwen")
    capacity = Capacity(
        slots=3,
        pages=5,
        context_tokens=CONTEXT,
        window_rows=96,
        step_rows=24,
        unsettled_rows=13,
        drafts=7 * qwen,
        checkpoints=2 * qwen,
        parked_checkpoints=4 * qwen,
        parked_pages=6,
    )
    pipelines = [Stages(path, split, capacity) for split in splits]
    plain, vocab, totals = PlainReplies(path), open_checkpoint(path).spec.vocab, Counter()
    for seed in range(MIXES):
        account = run_mix(pipelines[seed % len(splits)], plain, vocab, Random(seed))
        totals.update({name: value for name, value in account.items() if isinstance(value, int)})
    assert all(totals[name] for name in ["cached_tokens", "parked_pages", *features]), totals
    assert totals["drafted_tokens"] > totals["accepted_tokens"] > 0
