"""Drives a sampler as the runner does, with logits that a test supplies."""

from types import SimpleNamespace

import torch

from stages.messages import PAGE_TOKENS, Admission, Capacity, Sampling, Segment
from stages.sampling import Sampler
from stages.staging import Staging
from stages.state.slots import Slots

CAPACITY = Capacity(
    slots=4, pages=64, context_tokens=1024, window_rows=256, step_rows=64, unsettled_rows=8
)
# Of a model, staging reads only the rotary settings.
_SPEC = SimpleNamespace(
    attention=SimpleNamespace(frequencies=[1.0], frequency_axes=[0], indexer=None), ngram=None
)

EVERYTHING = Sampling(
    temperature=0.9,
    top_k=20,
    top_p=0.9,
    min_p=0.01,
    presence_penalty=1.5,
    frequency_penalty=0.25,
    repetition_penalty=1.2,
    logit_bias=((1, 2.0), (5, -100.0)),
    seed=2**63 - 1,
    choice=1,
    logprobs=3,
)
EXTREMES = [
    Sampling(temperature=1e300, top_p=0.5, min_p=1e-300),
    Sampling(temperature=2e-6, top_k=2**40, top_p=2e-6, repetition_penalty=1e300),
    Sampling(temperature=1, top_k=5, frequency_penalty=-1e300, logit_bias=((0, -torch.inf),)),
]


def random_logits(rows, vocab, seed):
    """Logits in which the first 12 tokens, those that tests penalize, are usually the likeliest."""
    logits = 2 * torch.randn(rows, vocab, generator=torch.Generator().manual_seed(seed))
    logits[:, :12] += 0.7 * logits.max()
    return logits


def broken_logits(vocab):
    logits = random_logits(5, vocab, 0)
    logits[0], logits[1], logits[2, ::2] = torch.nan, -torch.inf, torch.nan
    logits[3, 2::50], logits[4, :-1] = torch.inf, -torch.inf
    return logits


def segment(tokens, sampling=None, *, slot=0, start=0, guesses=0, outputs=1, prompt_tokens=None):
    """Rows of a slot, whose last `guesses` positions are unsettled. `sampling` admits a request."""
    end = start + len(tokens)
    prompt_tokens = end if prompt_tokens is None else prompt_tokens
    return Segment(
        slot=slot,
        start=start,
        tokens=list(tokens),
        settled=end - guesses,
        pages=list(range(start // PAGE_TOKENS, -(-end // PAGE_TOKENS))),
        outputs=outputs,
        admission=sampling and Admission(sampling, prompt_tokens),
    )


class Rig:
    def __init__(self, kernels, vocab):
        self.device = kernels.device
        self.sampler = Sampler(kernels, vocab, CAPACITY)
        self.staging = Staging(_SPEC, CAPACITY, Slots(CAPACITY, vocab, self.device), None)

    def prepare(self, segments):
        for part in segments:
            if part.admission:
                self.sampler.admit(part.slot, part.admission)
        return self.staging.batch(segments)

    def forward(self, batch, logits):
        self.staging.upload(batch.shape)
        self.sampler.observe(batch)
        if batch.shape.outputs:
            self.sampler.sample(logits.to(self.device), batch)
            self.sampler.send_samples(len(logits))

    def collect(self, segments):
        """Return the samples of all segments in one list."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return [sample for samples in self.sampler.collect(segments) for sample in samples]

    def run(self, logits, *segments):
        self.forward(self.prepare(segments), logits)
        return self.collect(segments)

    def tokens(self, logits, *segments):
        return [sample.token for sample in self.run(logits, *segments)]
