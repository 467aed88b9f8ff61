"""Draws mixes of the scheduler's settings, and requests that come and go at random moments."""

from collections import defaultdict

from strata.driver.policy import Policy
from strata.driver.protocol import Job


def draw_policy(random, stages, *, recurrent, most_rows=8, has_mtp=True):
    spec_rows = random.choice([0, 2, 3, 3, 4, 4, most_rows, most_rows])
    return Policy(
        stages=stages,
        pipeline_windows=random.choice([0, 1, 2, 2, 2, 2]) if stages > 1 else 0,
        groups=random.choice([1, 1, 2, 3]),
        sequels=stages == 1,
        spec_rows=spec_rows,
        mtp_rows=random.choice([0, min(2, spec_rows), *[spec_rows] * 4]) * has_mtp,
        min_draft_probability=random.choice([0, 0, 0.5]),
        suffix_tokens=random.choice([0, 1, 3]),
        lookup_chain=random.choice([0, 0, 2, most_rows - 1]),
        always=random.random() < 0.6,
        batch_drafts=random.random() < 0.8,
        prompt_cache=random.choice([0, 1, 3, 12, 12]),
        recurrent=recurrent,
    )


class Traffic:
    """Requests that often share a beginning with an earlier prompt, or go on from its reply."""

    def __init__(self, random, context, vocab, longest_reply, samplings, *, crowded):
        self._random, self._context, self._vocab = random, context, vocab
        self._samplings, self._crowded = samplings, crowded
        # Prompts that nearly fill a page are let in together, and then run out of pages.
        self._prompt_sizes = [(50, 63)] if crowded else [(1, 9), (1, 40), (1, 140), (1, context)]
        self._reply_sizes = [longest_reply] * 2 + ([7] if crowded else [1, 2, 7])
        self.jobs, self.cancelled = [], set()
        self.outputs = defaultdict(list)

    def tokens(self, job):
        return [sample.token for output in self.outputs[job.id] for sample in output.samples]

    def run(self, simulation, requests):
        """Cancellations find jobs queued, in their prompts, decoding, preempted and finished."""
        random, scheduler = self._random, simulation.scheduler
        rate = 0.5 if self._crowded else random.choice([0.02, 0.1, 0.5])
        while (busy := simulation.send()) or len(self.jobs) < requests:
            if len(self.jobs) < requests and (not busy or random.random() < rate):
                self.jobs.append(self._draw_job())
                scheduler.add(self.jobs[-1])
            if random.random() < min(rate / 10, 0.02):
                self.cancelled.add(id := random.choice(self.jobs[-4:]).id)
                scheduler.cancel(id)
            if busy and random.random() < 0.8:
                for output in simulation.receive():
                    assert output.id not in self.cancelled
                    self.outputs[output.id].append(output)

    def check(self, reply_of):
        """Compare every job's outputs with `reply_of(job)`, its tokens and its finish."""
        for job in self.jobs:
            tokens, (reply, finish) = self.tokens(job), reply_of(job)
            assert tokens == reply[: len(tokens)]
            if job.id not in self.cancelled:
                *others, last = self.outputs[job.id]
                assert (tokens, last.finish) == (reply, finish)
                assert not any(output.finish for output in others)
                assert last.cached_tokens < (len(job.prompt) if job.cache_prompt else 1)

    def _draw_job(self):
        random, context, prompt, boundaries = self._random, self._context, [], []
        if self.jobs and random.random() < (0.2 if self._crowded else 0.8):
            earlier = random.choice(self.jobs)
            text = earlier.prompt + self.tokens(earlier)
            prompt = text[: random.choice([len(text), len(earlier.prompt), len(text) * 2 // 3])]
            boundaries = earlier.boundaries
        if not prompt or random.random() < 0.7:
            count = random.randint(*random.choice(self._prompt_sizes))
            prompt = prompt + random.choices(range(self._vocab), k=count)
        prompt = prompt[: context - 1]
        ends = {*boundaries, len(prompt) - random.choice([0, 3, 20])}
        return Job(
            id=len(self.jobs),
            prompt=prompt,
            max_tokens=random.choice(self._reply_sizes),
            sampling=random.choice(self._samplings),
            stop_tokens=frozenset(random.sample(range(self._vocab), random.choice([0, 0, 2]))),
            cache_prompt=random.random() < 0.9,
            boundaries=sorted(end for end in ends if 0 < end <= len(prompt)),
        )
