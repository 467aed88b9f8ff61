"""Stages in one process, with no Ray and no driver."""

from itertools import pairwise

from stages.experts.arena import expert_offsets, least_bytes
from stages.messages import (
    PAGE_TOKENS,
    Admission,
    Capacity,
    ExpertPlan,
    Sampling,
    Segment,
    StagePlan,
    Window,
)
from stages.runner import Runner
from stages.weights.checkpoint import open_checkpoint
from stages.weights.mtp import open_mtp

SCORING = Sampling(logprobs=20)


class Pipeline:
    def __init__(
        self,
        path,
        split=(),
        *,
        kernels=None,
        exact=True,
        slots=1,
        context=512,
        mtp=None,
        cache_share=None,
        experts=None,
        plan=None,
        **room,
    ):
        """`plan` and `room` add to the plan and its capacity. A share of 0 is the least cache."""
        checkpoint = open_checkpoint(path)
        self.spec = checkpoint.spec
        pages = slots * -(-context // PAGE_TOKENS)
        room = {"window_rows": context, "unsettled_rows": 8} | room
        self.capacity = Capacity(slots=slots, pages=pages, context_tokens=context, **room)
        shared = {"model_path": str(path), "capacity": self.capacity, "exact": exact, "threads": 1}
        shared |= {
            "device": str(kernels.device) if kernels else "cpu",
            "mtp_path": mtp and str(mtp),
        }
        shared |= plan or {}
        if cache_share is not None:
            sizes = [expert_offsets(checkpoint, layer)[-1] for layer in range(self.spec.layers)]
            if self.capacity.drafts:
                sizes.append(expert_offsets(open_mtp(checkpoint, mtp), self.spec.layers)[-1])
            share = int(cache_share * sum(sizes) * self.spec.moe.experts)
            nbytes = max(share, least_bytes(sizes, self.spec.moe.experts))
            shared["experts"] = ExpertPlan(cache_bytes=nbytes, **experts or {})
        self.runners = [
            Runner(StagePlan(first_layer=first, end_layer=end, **shared), lambda *_: None, kernels)
            for first, end in pairwise((0, *split, self.spec.layers))
        ]

    def pages(self, slot, start, end):
        """Slots interleave their pages, from the last one down, so that none is where expected."""
        capacity = self.capacity
        indices = range(start // PAGE_TOKENS, -(-min(end, capacity.context_tokens) // PAGE_TOKENS))
        return [capacity.pages - 1 - index * capacity.slots - slot for index in indices]

    def segment(self, tokens, start=0, *, slot=0, guesses=0, sampling=SCORING, **more):
        end = start + len(tokens)
        fields = {"settled": end - guesses, "outputs": 1}
        fields["admission"] = None if start else Admission(sampling, len(tokens))
        pages = self.pages(slot, start, end + more.get("drafts", 0))
        return Segment(slot=slot, start=start, tokens=list(tokens), pages=pages, **fields | more)

    def verdict(self, *segments, moves=()):
        window, result = Window(0, list(segments), moves=list(moves)), None
        for runner in self.runners:
            result = runner.run(window, None if result is None else result.tobytes())
        return result

    def run(self, *segments):
        return self.verdict(*segments).samples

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
