"""Guesses, moves of state, 8-bit KV and padding, on real stages."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from stages.kernels.reference import Kernels
from stages.messages import (
    LATEST_SAMPLE,
    Admission,
    CopyPages,
    CopyState,
    LoadState,
    Sampling,
    SaveState,
)
from stages.state.sizes import state_bytes
from strata.bench.synthetic import PRESETS, write_gguf
from tests.support.models import VOCAB
from tests.support.pipeline import SCORING, Pipeline

TEXT = np.random.default_rng(0).integers(VOCAB, size=100).tolist()


def assert_same(samples, expected, atol=1e-4):
    assert [sample.token for sample in samples] == [sample.token for sample in expected]
    np.testing.assert_allclose(
        [s.logprob for s in samples], [s.logprob for s in expected], atol=atol
    )


def test_a_guess_counts_only_if_the_window_before_it_held(random_checkpoint):
    pipeline = Pipeline(random_checkpoint("qwen4_exp"), (1, 3))
    segment, samples = pipeline.segment, pipeline.follow(TEXT[:20], [0])
    for position in range(20, 27):
        samples += pipeline.run(segment([samples[-1].token], position))[0]
    reply = [sample.token for sample in samples]

    def check(start, tokens, settled, **more):
        return pipeline.run(segment(tokens, start, outputs=len(tokens), settled=settled, **more))[0]

    pipeline.run(segment(TEXT[:20]))
    assert_same(check(20, reply[:2], 21), samples[1:3])
    assert_same(check(22, reply[2:4], 21, guess=True), samples[3:5])
    assert check(24, [reply[4] + 1, 7], 23, guess=True) == []
    assert pipeline.runners[-1].describe()["skipped_windows"] == 1
    assert_same(check(24, reply[4:7], 25), samples[5:8])


def test_a_prefix_goes_on_in_another_slot_after_a_stay_in_ram(random_checkpoint):
    room = {"checkpoints": 1, "parked_checkpoints": 1, "parked_pages": 2, "drafts": 2}
    pipeline = Pipeline(random_checkpoint("qwen4_exp"), (2,), slots=2, context=128, **room)
    segment, parked = pipeline.segment, [4, 5]
    sampling = Sampling(temperature=2, repetition_penalty=3, presence_penalty=2, logprobs=0)
    pipeline.run(segment(TEXT[:70], sampling=sampling, outputs=0, next_token=TEXT[70]))
    pipeline.run(segment([*TEXT[70:73], 1, 2], 70, guesses=4, outputs=0))
    moves = [SaveState(0, 0), CopyState(0, 1), CopyPages(pipeline.pages(0, 0, 73), parked)]
    assert pipeline.verdict(moves=moves).samples == []
    expected = pipeline.verdict(segment(TEXT[73:], 73, drafts=2))

    pipeline.run(segment(TEXT[::-1]))
    pipeline.run(segment(TEXT[5:], slot=1))
    pages = pipeline.pages(1, 0, 73)
    moves = [SaveState(0, 0), LoadState(1, 1), CopyPages(parked, pages)]
    admission = Admission(sampling, 70, TEXT[:73], pages)
    got = pipeline.verdict(
        segment(TEXT[73:], 73, slot=1, drafts=2, admission=admission), moves=moves
    )
    assert_same(got.samples[0], expected.samples[0])
    assert_same(got.drafts[0], expected.drafts[0])


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_int8_kv_is_half_the_size_and_close(random_checkpoint, family):
    folder = random_checkpoint(family)
    wide, narrow = (Pipeline(folder, exact=False, kv_int8=int8) for int8 in (False, True))
    gaps = []
    for got, expected in zip(
        *(p.follow(TEXT[:80], TEXT[80:]) for p in (narrow, wide)), strict=True
    ):
        gaps.append(abs(dict(got.alternatives)[expected.token] - expected.logprob))
    assert 0 < np.mean(gaps) < 0.05
    sizes = [state_bytes(p.spec, 3, p.capacity, exact=False) for p in (narrow, wide)]
    assert sizes[0] / sizes[1] == (32 + 4) / 64


def test_planned_state_is_what_a_stage_holds(random_checkpoint):
    pipeline = Pipeline(random_checkpoint("qwen4_exp"), slots=3, checkpoints=2, drafts=1)
    held = pipeline.runners[0].describe()["bytes"]
    planned = [state_bytes(pipeline.spec, i, pipeline.capacity, exact=True) for i in range(5)]
    assert held["state"] + held["draft_state"] + held["checkpoints"] == sum(planned)
    assert held["draft_state"] > 0 and held["checkpoints"] > 0


def decode_together(pipeline, rows):
    """Return the verdicts on three windows in which slot i checks rows[i] rows."""
    for slot in range(len(rows)):
        pipeline.run(pipeline.segment(TEXT[slot : 30 + 2 * slot], slot=slot, sampling=SCORING))
    return [
        pipeline.verdict(
            *(
                pipeline.segment(
                    TEXT[step:][:count],
                    30 + slot + step,
                    slot=slot,
                    outputs=count,
                    guesses=count - 1,
                    drafts=slot % 3,
                )
                for slot, count in enumerate(rows)
            )
        )
        for step in range(3)
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [[1, 1, 1], [4, 2, 1, 3, 4, 4, 1], [2] * 19], ids=str)
@pytest.mark.parametrize("family", ["qwen4_exp", "qwen3_5_moe"])
def test_padded_graphs_answer_as_the_reference(gpu_kernels, random_checkpoint, family, rows):
    room = {"slots": 20, "context": 128, "step_rows": 64, "drafts": 2, "exact": False}
    reference = Kernels(torch.device("cuda:0"), exact=False)
    pipelines = [
        Pipeline(random_checkpoint(family), (2,), kernels=k, **room)
        for k in (gpu_kernels, reference)
    ]
    gaps, same_drafts = [], []
    for got, expected in zip(*(decode_together(p, rows) for p in pipelines), strict=True):
        for (ours, *_), (theirs, *_) in zip(got.samples, expected.samples, strict=True):
            gaps.append(abs(dict(ours.alternatives)[theirs.token] - theirs.logprob))
        for ours, theirs in zip(got.drafts, expected.drafts, strict=True):
            same_drafts += [a.token == b.token for a, b in zip(ours, theirs, strict=True)]
    assert np.quantile(gaps, 0.8) < 0.03 and np.mean(same_drafts) > 0.8, (gaps, same_drafts)
    assert all(
        runner.describe()["graph_windows"] == 3 + len(rows) for runner in pipelines[0].runners
    )


@pytest.mark.parametrize("family", ["qwen4_exp", "qwen3_5_moe"])
def test_padding_a_short_prompt_changes_no_answer(random_checkpoint, family):
    pipeline = Pipeline(random_checkpoint(family), (2,), slots=2, drafts=2)
    plain = [pipeline.follow(TEXT[:95], TEXT[:3], chunk) for chunk in (17, 24, 70, 95)]
    for runner in pipeline.runners:
        batch = runner._staging.batch
        runner._staging.batch = lambda segments, pad, batch=batch: batch(segments, pad=True)
    for chunk, expected in zip((17, 24, 70, 95), plain, strict=True):
        assert_same(pipeline.follow(TEXT[:95], TEXT[:3], chunk), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3.8-flash-next", "qwen3.6-35b-a3b"])
def test_a_row_is_the_same_to_the_bit_alone_and_among_drafts(gpu_kernels, tmp_path, name):
    preset = replace(PRESETS[name], layers=4, experts=64, vocab=1024, ngram_rows_per_head=101)
    write_gguf(tmp_path / "model.gguf", preset)
    options = {"kernels": gpu_kernels, "exact": False, "context": 2304, "unsettled_rows": 15}
    pipeline = Pipeline(tmp_path / "model.gguf", (2,), drafts=2, **options)
    prompt = pipeline.segment(TEXT * 22, sampling=Sampling(temperature=1, logprobs=5))
    (alone,) = pipeline.run(prompt)
    for position in range(2200, 2260):
        alone += pipeline.run(pipeline.segment([alone[-1].token], position))[0]
    (drafted,) = pipeline.run(prompt)
    for right, wrong in [(1, 3), (4, 0), (2, 2), (15, 0), (7, 1), (1, 15), (3, 0)]:
        rows = [sample.token for sample in alone[len(drafted) - 1 :][: right + wrong]]
        rows[right:] = [token ^ 1 for token in rows[right:]]
        more = {"outputs": len(rows), "guesses": len(rows) - 1, "drafts": 2}
        drafted += pipeline.run(pipeline.segment(rows, 2199 + len(drafted), **more))[0]
    assert drafted == alone[:34]


def test_a_lone_stage_fills_in_its_latest_sample(random_checkpoint):
    pipeline, replies = Pipeline(random_checkpoint("qwen4_exp")), []
    for blind in (False, True):
        (said,) = pipeline.run(pipeline.segment(TEXT[:9]))
        for position in range(9, 14):
            token = LATEST_SAMPLE if blind else said[-1].token
            said += pipeline.run(pipeline.segment([token], position, guesses=blind))[0]
        replies.append(said)
    assert_same(*replies)
