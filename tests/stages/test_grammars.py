"""Grammars on a real stage: every sample obeys, and drafts change nothing."""

import json

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer

from stages.messages import Admission, Sampling, Vocabulary
from tests.support.models import END_OF_TEXT, IM_END, VOCAB
from tests.support.pipeline import Pipeline

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "size": {"enum": [1, 20, 300]}},
    "required": ["name", "size"],
    "additionalProperties": False,
}
GRAMMAR = LLMatcher.grammar_from_json_schema(SCHEMA, overrides={"whitespace_flexible": False})
PROMPT = [5, 6, 7]


def staged(folder, **options):
    vocabulary = Vocabulary((folder / "tokenizer.json").read_text(), [IM_END, END_OF_TEXT])
    return Pipeline(folder, slots=2, plan={"vocabulary": vocabulary}, **options)


def reply(pipeline, seed, known=(), grammar=GRAMMAR):
    """Generate in slot 1, beside a free slot 0. Drafts are the start of `known`, then wrong."""
    rng, sampling = np.random.default_rng(seed), Sampling(temperature=1, top_k=20, seed=seed)
    admission = Admission(sampling, len(PROMPT), grammar=grammar)
    free, first = pipeline.run(
        pipeline.segment([9]), pipeline.segment(PROMPT, slot=1, admission=admission)
    )
    tokens, free_rows = [first[0].token], 1
    while tokens[-1] not in (IM_END, END_OF_TEXT):
        rows = [tokens[-1], *known[len(tokens) :][: rng.integers(4)]]
        rows += rng.integers(VOCAB, size=rng.integers(3) if known else 0).tolist()
        start, options = (
            len(PROMPT) + len(tokens) - 1,
            {"outputs": len(rows), "guesses": len(rows) - 1},
        )
        free, samples = pipeline.run(
            pipeline.segment([free[0].token], free_rows),
            pipeline.segment(rows, start, slot=1, **options),
        )
        tokens, free_rows = tokens + [sample.token for sample in samples], free_rows + 1
        if stops := [i for i, token in enumerate(tokens) if token in (IM_END, END_OF_TEXT)]:
            del tokens[stops[0] + 1 :]
    return tokens


def check(pipeline, folder):
    for seed in range(4):
        tokens = reply(pipeline, seed)
        text = Tokenizer.from_file(str(folder / "tokenizer.json")).decode(tokens[:-1])
        jsonschema.validate(json.loads(text), SCHEMA)
        assert reply(pipeline, seed, known=tokens) == tokens


def test_a_random_model_writes_the_schema_whatever_the_drafts(random_checkpoint):
    check(staged(random_checkpoint("qwen3_5")), random_checkpoint("qwen3_5"))


def test_a_matcher_that_fails_ends_the_reply(random_checkpoint):
    assert reply(staged(random_checkpoint("llama")), 0, grammar="start: missing") == [IM_END]


@pytest.mark.gpu
def test_graphs_follow_the_masks(gpu_kernels, random_checkpoint):
    folder = random_checkpoint("qwen3_5_moe")
    check(staged(folder, kernels=gpu_kernels, exact=False), folder)
