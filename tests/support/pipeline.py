"""Stages in one process, with no Ray and no driver."""

from itertools import pairwise

from stages.messages import (
    PAGE_TOKENS,
    Admission,
    Capacity,
    Sampling,
    Segment,
    StagePlan,
    Window,
)
from stages.runner import Runner
from stages.weights.checkpoint import open_checkpoint

SCORING = Sampling(logprobs=20)


class Pipeline:
    def __init__(
        self, path, split=(), *, kernels=None, device="cpu", exact=True, slots=1, context=512
    ):
        self.spec = open_checkpoint(path).spec
        pages = slots * -(-context // PAGE_TOKENS)
        self.capacity = Capacity(
            slots=slots, pages=pages, context_tokens=context, window_rows=context, unsettled_rows=8
        )
        shared = {"model_path": str(path), "capacity": self.capacity, "exact": exact, "threads": 1}
        shared["device"] = str(kernels.device) if kernels else device
        self.runners = [
            Runner(StagePlan(first_layer=first, end_layer=end, **shared), lambda *_: None, kernels)
            for first, end in pairwise((0, *split, self.spec.layers))
        ]

    def segment(self, tokens, start=0, *, slot=0, outputs=1, guesses=0, settled=None, **more):
        """Slots interleave their pages, from the last one down, so that none is where expected."""
        end, capacity = start + len(tokens), self.capacity
        indices = range(start // PAGE_TOKENS, -(-end // PAGE_TOKENS))
        return Segment(
            slot=slot,
            start=start,
            tokens=list(tokens),
            settled=end - guesses if settled is None else settled,
            pages=[capacity.pages - 1 - index * capacity.slots - slot for index in indices],
            outputs=outputs,
            admission=None if start else Admission(SCORING, len(tokens)),
            **more,
        )

    def run(self, *segments):
        window, result = Window(0, list(segments)), None
        for runner in self.runners:
            result = runner.run(window, None if result is None else result.tobytes())
        return result

    def follow(self, prompt, tokens, chunk=None):
        """Return the sample before each of `tokens`, fed one by one after the prompt."""
        chunk = chunk or len(prompt)
        for start in range(0, len(prompt), chunk):
            last = start + chunk >= len(prompt)
            (samples,) = self.run(self.segment(prompt[start : start + chunk], start, outputs=last))
        for position, token in enumerate(tokens[:-1], len(prompt)):
            samples += self.run(self.segment([token], position))[0]
        return samples


def logprobs_of(samples, tokens):
    return [dict(sample.alternatives)[token] for sample, token in zip(samples, tokens, strict=True)]
