"""Whole models in float32 on CPU stages, against transformers and llama.cpp."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers
from transformers.models.qwen4_exp import modeling_qwen4_exp

from stages.kernels.reference import Kernels
from strata.hub import locate_model
from tests.support.models import FAMILIES, VOCAB
from tests.support.pipeline import Pipeline, logprobs_of
from tests.support.trained import GGUF_FILES, TRAINED, text_prompts

SPLITS = [(), (3,), (1, 6)]


@pytest.fixture(autouse=True)
def earliest_blocks_win_ties(monkeypatch):
    """Indexer scores tie at zero, and transformers by default breaks ties in no set order."""
    stable = partial(modeling_qwen4_exp.select_topk_indices, deterministic=True)
    monkeypatch.setattr(modeling_qwen4_exp, "select_topk_indices", stable)


def transformers_logprobs(folder, tokens, **inputs):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens]), **inputs).logits[0].log_softmax(-1)


def assert_agree(samples, expected):
    for sample, row in zip(samples, expected, strict=True):
        tokens, logprobs = zip(*sample.alternatives, strict=True)
        assert sample.token == row.argmax()
        np.testing.assert_allclose(logprobs, row[list(tokens)], atol=1e-3)


@pytest.fixture(params=["reference", "numba"])
def kernels(request):
    return Kernels(torch.device("cpu"), exact=True) if request.param == "reference" else None


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_follows_transformers(random_checkpoint, kernels, family):
    folder = random_checkpoint(family)
    tokens = np.random.default_rng(0).integers(VOCAB, size=80).tolist()
    expected = transformers_logprobs(folder, tokens)
    pipeline = Pipeline(folder, (1, 3), kernels=kernels)
    # Chunks of a step's size and just over it; each run also finds the last one's state.
    for prompt, chunk in [(70, 70), (1, 1), (35, 17), (33, 16)]:
        samples = pipeline.follow(tokens[:prompt], tokens[prompt : prompt + 6], chunk)
        assert_agree(samples, expected[prompt - 1 : prompt + 5])


def test_pitfall_8_a_short_prompt_or_last_chunk_is_no_decode_step(random_checkpoint):
    folder, chunk = random_checkpoint("qwen4_exp"), 24
    tokens = np.random.default_rng(2).integers(VOCAB, size=40).tolist()
    expected, pipeline = transformers_logprobs(folder, tokens), Pipeline(folder, (2,), drafts=3)
    for prompt in [*range(1, 10), *range(chunk + 1, chunk + 10)]:
        samples = pipeline.follow(tokens[:prompt], tokens[prompt : prompt + 3], chunk)
        assert_agree(samples, expected[prompt - 1 : prompt + 2])
        pipeline.follow(tokens[::-1], [0])


@pytest.mark.parametrize("family", ["qwen4_exp", "qwen3_5_moe"])
def test_wrong_guesses_and_other_slots_leave_no_trace(random_checkpoint, kernels, family):
    folder, rng = random_checkpoint(family), np.random.default_rng(1)
    texts = rng.integers(VOCAB, size=(2, 90)).tolist()
    expected = [transformers_logprobs(folder, text) for text in texts]
    pipeline = Pipeline(folder, (2,), kernels=kernels, slots=2)
    starts = [20, 3]
    pipeline.run(*(pipeline.segment(texts[s][: starts[s]], slot=s) for s in range(2)))
    for _ in range(14):
        rights, wrongs = rng.integers(1, 5, size=2).tolist(), rng.integers(0, 4, size=2).tolist()
        segments = []
        for slot, start in enumerate(starts):
            rows = texts[slot][start:][: rights[slot]]
            rows += rng.integers(VOCAB, size=wrongs[slot]).tolist()
            options = {"slot": slot, "outputs": 1 + wrongs[slot], "guesses": len(rows) - 1}
            segments.append(pipeline.segment(rows, start, **options))
        for slot, samples in enumerate(pipeline.run(*segments)):
            starts[slot] += rights[slot]
            assert_agree(samples[:1], expected[slot][starts[slot] - 1 : starts[slot]])


@pytest.mark.parametrize("split", SPLITS, ids=str)
@pytest.mark.parametrize("model", TRAINED)
def test_trained_safetensors_give_the_expected_tokens(shared, model, split):
    pipeline = Pipeline(shared / "test-models" / model / "hf", split)
    for prompt in text_prompts(shared, model):
        samples = pipeline.follow(prompt["ids"], prompt["tokens"], chunk=150)
        assert [sample.token for sample in samples] == prompt["tokens"], prompt["name"]
        np.testing.assert_allclose([s.logprob for s in samples], prompt["logprobs"], atol=1e-3)


@pytest.mark.parametrize("split", SPLITS, ids=str)
@pytest.mark.parametrize(("model", "file"), GGUF_FILES)
def test_trained_ggufs_give_llama_cpps_exact_answers(shared, model, file, split):
    pipeline, gaps = Pipeline(shared / "test-models" / model / "gguf" / file, split), []
    for prompt in text_prompts(shared, model):
        got = logprobs_of(pipeline.follow(prompt["ids"], prompt["tokens"]), prompt["tokens"])
        gaps += list(np.abs(np.subtract(got, prompt["llama_cpp"][file]["f32"]["logprobs"])))
    print(f"mean gap {np.mean(gaps):.2g}")
    assert np.mean(gaps) < 1e-3


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("ibm-granite/granite-3.1-1b-a400m-instruct", (12,)),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", (10, 20)),
        ("HuggingFaceTB/SmolLM2-360M-Instruct", ()),
    ],
)
def test_real_models_give_transformers_greedy_tokens(name, split):
    folder = locate_model(name)
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    pipeline = Pipeline(folder, split)
    (samples,) = pipeline.run(pipeline.segment(prompt))
    for position in range(len(prompt), len(prompt) + 23):
        samples += pipeline.run(pipeline.segment([samples[-1].token], position))[0]
    expected = transformers_logprobs(folder, prompt + [sample.token for sample in samples[:-1]])
    assert_agree(samples, expected[len(prompt) - 1 :])
