import random

import pytest
import torch
from msgspec.structs import replace

from stages.kernels.reference import Kernels
from stages.messages import Sampling
from tests.support.sampling import EVERYTHING, EXTREMES, Rig, broken_logits, random_logits, segment

FULL_VOCAB = 248_320
MIXES = [
    Sampling(),
    Sampling(repetition_penalty=2.0, logprobs=0),
    Sampling(temperature=1.0, logprobs=20),
    EVERYTHING,
    Sampling(temperature=3.0, top_k=40),
    Sampling(temperature=3.0, top_k=3000, top_p=0.3),
    Sampling(temperature=3.0, top_k=4200),
    Sampling(temperature=2.0, top_p=0.9),
    Sampling(temperature=50.0, top_p=0.01),
    Sampling(temperature=2.0, min_p=0.1),
    Sampling(temperature=2.0, top_p=0.6, min_p=0.01),
]


class Twins:
    """Runs each window on the kernels and on the reference, and compares the samples."""

    def __init__(self, kernels, vocab):
        self.fast = Rig(kernels, vocab)
        self.reference = Rig(Kernels(torch.device("cpu"), exact=True), vocab)

    def check(self, logits, *segments):
        self.compare(self.fast.run(logits, *segments), logits, segments)

    def compare(self, samples, logits, segments):
        for got, wanted in zip(samples, self.reference.run(logits, *segments), strict=True):
            assert (got.token, got.logprob) == (wanted.token, close(wanted.logprob))
            assert got.alternatives == [(token, close(p)) for token, p in wanted.alternatives]


def close(logprob):
    return pytest.approx(logprob, abs=1e-4)


@pytest.mark.parametrize("sampling", MIXES)
def test_each_mix_of_settings_matches_the_reference(gpu_kernels, sampling):
    vocab = 4403  # a ragged last block and group, and more than one tile of candidates
    rows = segment(range(12), sampling, slot=1, outputs=2, prompt_tokens=4)
    Twins(gpu_kernels, vocab).check(random_logits(2, vocab, 0), rows)


def test_slots_with_different_settings_share_a_window(gpu_kernels):
    segments = [segment(range(8), MIXES[i + 1], slot=3 - i, outputs=i) for i in range(3)]
    segments.append(segment(range(40), MIXES[0], outputs=31))  # more outputs than run at once
    Twins(gpu_kernels, 100).check(random_logits(34, 100, 1), *segments)


def test_penalties_follow_chunks_drafts_and_rollbacks(gpu_kernels):
    rng, twins = random.Random(0), Twins(gpu_kernels, 16)
    sampling = Sampling(frequency_penalty=3.0, presence_penalty=2.0, repetition_penalty=3.0)
    twins.check(None, segment(rng.choices(range(6), k=150), sampling, slot=2, outputs=0))
    settled = end = 150
    for step in range(10):
        start, tokens = rng.randint(settled, end), rng.choices(range(12), k=rng.randint(1, 3))
        end = start + len(tokens)
        settled = rng.randint(max(settled, end - 8), end)
        rows = segment(tokens, slot=2, start=start, guesses=end - settled, outputs=len(tokens))
        twins.check(random_logits(len(tokens), 16, step), rows)


@pytest.mark.parametrize("sampling", [Sampling(logprobs=5), EVERYTHING])
def test_ties_match_the_reference(gpu_kernels, sampling):
    logits = random_logits(3, 2100, 2).clamp(max=0.4).round()  # zeros of both signs
    logits[1], logits[2, 7] = -3.0, 1e-30
    Twins(gpu_kernels, 2100).check(logits, segment([9] * 3, sampling, outputs=3))


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
@pytest.mark.parametrize("sampling", [EVERYTHING, *EXTREMES])
def test_broken_logits_give_real_tokens(gpu_kernels, sampling):
    logits = broken_logits(100)
    rows = segment(range(8), sampling, outputs=len(logits), prompt_tokens=1)
    assert all(0 <= token < 100 for token in Rig(gpu_kernels, 100).tokens(logits, rows))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 4])
def test_one_graph_serves_every_mix_at_full_size(gpu_kernels, rows):
    twins, graph = Twins(gpu_kernels, FULL_VOCAB), torch.cuda.CUDAGraph()
    on_device = torch.zeros((rows, FULL_VOCAB), device=gpu_kernels.device)
    blank = segment([0] * rows, Sampling(), outputs=rows)
    twins.check(on_device.cpu(), blank)
    batch = twins.fast.prepare([blank])
    with torch.cuda.graph(graph):
        twins.fast.forward(batch, on_device)
    for seed, sampling in enumerate(MIXES * 2):
        for step in range(3):
            logits = random_logits(rows, FULL_VOCAB, 3 * seed + step)
            drafts = segment(
                logits[:, :12].argmax(1).tolist(),
                None if step else replace(sampling, seed=seed),
                slot=seed % 4,
                start=step * rows,
                guesses=rows - 1,
                outputs=rows,
            )
            on_device.copy_(logits)
            twins.fast.prepare([drafts])
            graph.replay()
            twins.compare(twins.fast.collect([drafts]), logits, [drafts])
