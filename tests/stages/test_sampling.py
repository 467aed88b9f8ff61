import math
import random
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from transformers.generation import logits_process as oracle

from stages.kernels.reference import Kernels
from stages.kernels.reference.sample import gumbel_noise
from stages.messages import Admission, Sampling
from stages.sampling import rules_for
from tests.support.sampling import EVERYTHING, EXTREMES, Rig, broken_logits, random_logits, segment

VOCAB = 200

samplings = st.builds(
    Sampling,
    temperature=st.sampled_from([0.0, 0.3, 1.0, 2.0]),
    top_k=st.sampled_from([0, 1, 2, 20, 199, 1000]),
    top_p=st.sampled_from([1.0, 0.95, 0.5, 0.05]),
    min_p=st.sampled_from([0.0, 0.02, 0.4]),
    presence_penalty=st.sampled_from([0.0, 1.5, -2.0]),
    frequency_penalty=st.sampled_from([0.0, 0.7, -0.5]),
    repetition_penalty=st.sampled_from([1.0, 1.8, 0.5]),
    logit_bias=st.sampled_from([(), ((1, 4.0), (2, -100.0), (199, 2.5))]),
    seed=st.integers(0, 2**63 - 1),
    choice=st.integers(0, 3),
)


def new_rig(vocab=VOCAB):
    return Rig(Kernels(torch.device("cpu"), exact=True), vocab)


def processed(logits, sampling, tokens, prompt_tokens):
    """The logits as transformers leaves them, with OpenAI's two penalties after its own."""
    ids, scores = torch.tensor([tokens]), logits[None].clone()
    if sampling.logit_bias:
        bias = {(token,): value for token, value in sampling.logit_bias}
        scores = oracle.SequenceBiasLogitsProcessor(bias)(ids, scores)
    scores = oracle.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(ids, scores)
    for token, count in Counter(tokens[prompt_tokens:]).items():
        scores[0, token] -= sampling.presence_penalty + count * sampling.frequency_penalty
    warpers = [
        oracle.TemperatureLogitsWarper(sampling.temperature or 1.0),
        oracle.TopKLogitsWarper((sampling.top_k or len(logits)) if sampling.temperature else 1),
        oracle.TopPLogitsWarper(sampling.top_p),
        oracle.MinPLogitsWarper(sampling.min_p),
    ]
    for warper in warpers:
        scores = warper(ids, scores)
    return scores[0]


def expected_token(logits, sampling, tokens, prompt_tokens):
    rules = rules_for(Admission(sampling, prompt_tokens), len(logits))
    noise = gumbel_noise(rules, len(tokens) - 1, torch.arange(len(logits)))
    return (processed(logits, sampling, tokens, prompt_tokens) + noise).argmax().item()


@settings(derandomize=True, max_examples=100, deadline=None)
@given(samplings, st.integers(0, 1000))
def test_each_row_is_drawn_from_what_transformers_leaves(sampling, seed):
    tokens = random.Random(seed).choices(range(12), k=20)
    logits = random_logits(8, VOCAB, seed)
    rows = segment(tokens, sampling, slot=seed % 4, outputs=8, prompt_tokens=13)
    assert new_rig().tokens(logits, rows) == [
        expected_token(logits[i], sampling, tokens[: 13 + i], 13) for i in range(8)
    ]


@pytest.mark.parametrize("seed", range(4))
def test_penalties_see_drafts_and_forget_those_rolled_back(seed):
    rng, rig = random.Random(seed), new_rig()
    sampling = replace(EVERYTHING, temperature=seed % 2 * 0.8, frequency_penalty=1.0, seed=seed)
    rig.run(None, segment([3] * 40, sampling, outputs=0, prompt_tokens=1))  # an earlier request
    tokens = rng.choices(range(6), k=70)
    rig.run(None, segment(tokens[:50], sampling, outputs=0, prompt_tokens=70))
    rig.run(None, segment(tokens[50:], start=50, outputs=0))
    settled = 70
    for step in range(25):
        start, rows = rng.randint(settled, len(tokens)), rng.randint(1, 4)
        tokens[start:] = rng.choices(range(12), k=rows)
        settled = rng.randint(max(settled, len(tokens) - 8), len(tokens))
        logits = random_logits(rows, VOCAB, step)
        drafts = segment(tokens[start:], start=start, guesses=len(tokens) - settled, outputs=rows)
        assert rig.tokens(logits, drafts) == [
            expected_token(logits[i], sampling, tokens[: start + i + 1], 70) for i in range(rows)
        ]


@pytest.mark.parametrize("varied", ["seed", "choice", "position"])
def test_draws_follow_the_distribution(varied):
    sampling = Sampling(temperature=1.3, top_k=14, top_p=0.9)
    logits, rig, counts = torch.linspace(2, -2, 24).expand(16, -1), new_rig(24), Counter()
    for run in range(0, 1024, 4):
        if varied == "position":
            rows = [segment([0] * 4, sampling, start=run, outputs=4)]
        else:
            rows = [segment([0], replace(sampling, **{varied: run + i}), slot=i) for i in range(4)]
        counts.update(rig.tokens(logits, *rows))
    expected = 1024 * processed(logits[0], sampling, [0], 1).softmax(0)
    kept = expected.nonzero().flatten().tolist()
    assert sorted(counts) == kept
    chi_square = sum((counts[token] - expected[token]) ** 2 / expected[token] for token in kept)
    assert torch.special.gammaincc(torch.tensor((len(kept) - 1) / 2), chi_square / 2) > 0.001


def test_noise_is_gumbel_far_into_its_tail_and_unrelated_between_positions():
    rules, tokens = rules_for(Admission(Sampling(), 1), VOCAB), torch.arange(1 << 18)
    noise = torch.stack([gumbel_noise(rules, position, tokens) for position in range(8)])
    for level in (-2, 0, 2, 5, 8, 10):
        expected = noise.numel() * -math.expm1(-math.exp(-level))
        assert abs((noise > level).sum() - expected) < 4 * math.sqrt(expected)
    neighbours = torch.cat([noise[:, 1:], noise[:, :-1]])
    assert (torch.corrcoef(neighbours) - torch.eye(16)).abs().max() < 0.01


def reply(**settings):
    rows = segment(range(16), Sampling(**settings), outputs=16)
    return tuple(new_rig().tokens(random_logits(16, VOCAB, 0), rows))


def test_only_the_same_seed_and_choice_repeat_a_reply():
    keys = [(7, 0), (7, 1), (7, 2), (8, 0), (7 + 2**32, 0), (0, 7)]
    replies = [reply(temperature=1, seed=seed, choice=choice) for seed, choice in keys]
    assert len(set(replies)) == len(keys)
    assert reply(temperature=1, seed=7) == replies[0]


@pytest.mark.parametrize(
    "narrow", [{"min_p": 1}, {"top_k": 1}, {"top_p": 0}, {"temperature": 1e-30}]
)
def test_the_narrowest_filters_equal_greedy(narrow):
    assert reply(**{"temperature": 1} | narrow) == reply() != reply(temperature=1)


def test_a_reply_does_not_depend_on_its_slot_or_neighbours():
    logits, rig = random_logits(9, VOCAB, 1), new_rig()
    alone = rig.run(logits[3:], segment(range(6), EVERYTHING, outputs=6, prompt_tokens=1))
    together = rig.run(
        logits,
        segment([1] * 5, replace(EVERYTHING, seed=9, logit_bias=((7, 50.0),)), outputs=3),
        segment([2] * 7, Sampling(), slot=1, outputs=0),
        segment(range(6), EVERYTHING, slot=3, outputs=6, prompt_tokens=1),
    )
    assert [sample.token for sample in together[:3]] == [7] * 3
    assert together[3:] == alone


def test_a_slot_forgets_the_last_request():
    logits, rig = random_logits(1, VOCAB, 2), new_rig()
    assert rig.tokens(logits, segment([0], Sampling(logit_bias=((150, 100.0),)))) == [150]
    for sampling in (Sampling(), Sampling(logit_bias=((151, -1.0),))):
        assert rig.tokens(logits, segment([0], sampling)) == [logits.argmax()]


@pytest.mark.parametrize("count", [0, 1, 20])
def test_logprobs_are_the_models_own(count):
    logits = random_logits(1, VOCAB, 3)
    sampling = replace(EVERYTHING, logit_bias=((150, 100.0),), logprobs=count)
    (sample,) = new_rig().run(logits, segment(range(12), sampling, prompt_tokens=1))
    logprobs = logits[0].double().log_softmax(0)
    assert (sample.token, sample.logprob) == (150, pytest.approx(logprobs[150].item()))
    likeliest = logprobs.topk(count).indices.tolist()
    assert sample.alternatives == [(t, pytest.approx(logprobs[t].item(), 1e-5)) for t in likeliest]


def test_ties_go_to_the_lowest_token():
    logits = torch.tensor([[-1, -0.0, -1, 0.0, 0.0]])
    (sample,) = new_rig(5).run(logits, segment([0], Sampling(logprobs=20)))
    assert sample.token == 1
    assert [token for token, _ in sample.alternatives] == [1, 3, 4, 0, 2]


@pytest.mark.parametrize("sampling", [Sampling(logprobs=2), EVERYTHING, *EXTREMES])
def test_broken_logits_give_real_tokens_and_finite_logprobs(sampling):
    logits = broken_logits(VOCAB)
    rows = segment(range(8), replace(sampling, logprobs=3), outputs=len(logits), prompt_tokens=1)
    for sample in new_rig().run(logits, rows):
        for token, logprob in [(sample.token, sample.logprob), *sample.alternatives]:
            assert 0 <= token < VOCAB
            assert math.isfinite(logprob)
