"""MTP drafts, against transformers' block and the trained models' expected drafts."""

import numpy as np
import pytest

from stages.messages import Sampling
from tests.support.models import VOCAB, mtp_reference
from tests.support.pipeline import Pipeline
from tests.support.trained import text_prompts


def assert_drafts(reference, text, drafts):
    tokens = [draft.token for draft in drafts]
    expected = reference(text, tokens[:-1])[-len(drafts) :].log_softmax(-1)
    assert tokens == expected.argmax(-1).tolist()
    np.testing.assert_allclose([d.logprob for d in drafts], expected.amax(-1), atol=1e-3)


def greedy_text(pipeline, prompt, count):
    text = [*prompt, pipeline.run(pipeline.segment(prompt))[0][0].token]
    while len(text) < len(prompt) + count:
        text.append(pipeline.run(pipeline.segment(text[-1:], len(text) - 1))[0][0].token)
    return text


@pytest.mark.parametrize("family", ["qwen4_exp", "qwen3_5_moe", "qwen3_5"])
def test_drafts_go_on_from_each_slots_last_accepted_row(random_checkpoint, family):
    folder, rng = random_checkpoint(family), np.random.default_rng(0)
    pipeline, reference = Pipeline(folder, (2,), slots=2, drafts=3), mtp_reference(folder)
    prompts = [rng.integers(VOCAB, size=size).tolist() for size in (58, 5)]
    texts = [greedy_text(pipeline, prompt, 16) for prompt in prompts]

    pipeline.run(pipeline.segment(prompts[0][:30], outputs=0, next_token=prompts[0][30]))
    segments = [
        pipeline.segment(prompts[0][30:], 30, drafts=3),
        pipeline.segment(prompts[1], slot=1, drafts=1),
    ]
    known = [len(prompt) for prompt in prompts]
    for rights, wanted in [((2, 0), (2, 3)), ((0, 3), (3, 3)), ((3, 1), (0, 2)), (None, None)]:
        verdict = pipeline.verdict(*segments)
        for slot, (samples, drafts) in enumerate(zip(verdict.samples, verdict.drafts, strict=True)):
            assert [s.token for s in samples] == texts[slot][known[slot] :][: len(samples)]
            known[slot] += len(samples)
            assert len(drafts) == segments[slot].drafts
            if drafts:
                assert_drafts(reference, texts[slot][: known[slot]], drafts)
            if rights:
                rows = texts[slot][known[slot] - 1 :][:4]
                rows[1 + rights[slot] :] = [(t + 1) % VOCAB for t in rows[1 + rights[slot] :]]
                options = {"slot": slot, "outputs": 4, "guesses": 3, "drafts": wanted[slot]}
                segments[slot] = pipeline.segment(rows, known[slot] - 1, **options)
    assert known == [58 + 1 + 3 + 1 + 4, 5 + 1 + 1 + 4 + 2]


def test_drafts_share_the_verifiers_noise(random_checkpoint):
    """When so hot that noise alone decides, a random block drafts every token right."""
    pipeline = Pipeline(random_checkpoint("qwen3_5_moe"), drafts=3)
    hot = Sampling(temperature=1e4, seed=5)
    first = pipeline.verdict(pipeline.segment([1, 2, 3], sampling=hot, drafts=3))
    rows = [first.samples[0][0].token, *(draft.token for draft in first.drafts[0])]
    (samples,) = pipeline.run(pipeline.segment(rows, 3, outputs=4, guesses=3))
    assert len(set(rows)) == len(samples) == 4


def test_drafts_stop_at_the_contexts_end(random_checkpoint):
    pipeline = Pipeline(random_checkpoint("qwen3_5"), context=64, drafts=3)
    assert len(pipeline.verdict(pipeline.segment(range(62), drafts=3)).drafts[0]) == 2


@pytest.mark.parametrize(
    ("model", "path", "block"),
    [
        ("tiny-flash-next", "hf", None),
        ("tiny-flash-next", "gguf/tiny-flash-next-BF16.gguf", "gguf/mtp-tiny-flash-next-BF16.gguf"),
        ("tiny-qwen3.6", "gguf/tiny-qwen3.6-BF16.gguf", None),
    ],
)
def test_trained_models_give_the_expected_drafts(shared, model, path, block):
    folder = shared / "test-models" / model
    pipeline = Pipeline(folder / path, mtp=block and folder / block, drafts=1)
    for prompt in text_prompts(shared, model):
        ids = prompt["ids"]
        segments = [pipeline.segment(ids, drafts=1)]
        segments += [
            pipeline.segment([t], i, drafts=1)
            for i, t in enumerate(prompt["tokens"][:-1], len(ids))
        ]
        drafts = [pipeline.verdict(segment).drafts[0][0] for segment in segments]
        assert [draft.token for draft in drafts] == prompt["mtp_drafts"], prompt["name"]
        np.testing.assert_allclose([d.logprob for d in drafts], prompt["mtp_logprobs"], atol=1e-3)
