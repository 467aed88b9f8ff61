"""A helper beside stages on the portable path. Its loops run on threads; the desks are real."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from stages.errors import DeviceError
from stages.experts.arena import Arena, expert_offsets
from stages.experts.helper import Helper
from stages.experts.host import mapped_experts
from stages.kernels.choose import choose_kernels
from stages.kernels.operands import LAYER, ROWS, MlpWeights
from stages.kernels.reference import Kernels
from stages.messages import Capacity, ExpertPlan, StagePlan
from stages.runner import Runner
from stages.weights.checkpoint import open_checkpoint
from tests.stages.experts.test_cache import replies
from tests.support.pipeline import Pipeline
from tests.support.trained import GGUF_FILES

KERNELS = Kernels(torch.device("cpu"), exact=True)
ROOM = {"slots": 2, "drafts": 2, "context": 128, "kernels": KERNELS}


@pytest.fixture
def helped(random_checkpoint, tmp_path, monkeypatch):
    """Returns two stages with drafts, whose helper has `size` times their caches' bytes."""
    path, stop, loops, names = random_checkpoint("qwen3_5_moe"), Event(), [], itertools.count()
    monkeypatch.setattr("stages.experts.helper._AWAKE_POLLS", 1000)  # there may be few cores

    def start(size, **experts):
        def with_helper(plan, *rest):
            desk, nbytes = str(tmp_path / str(next(names))), int(plan.experts.cache_bytes * size)
            plan = replace(
                plan, experts=replace(plan.experts, helper_bytes=nbytes, helper_desk=desk)
            )
            loops.append(threads.submit(Helper(plan, KERNELS).serve, stop))
            return Runner(plan, *rest)

        monkeypatch.setattr("tests.support.pipeline.Runner", with_helper)
        return Pipeline(path, (1,), cache_share=0, experts=experts, **ROOM)

    with ThreadPoolExecutor(2) as threads:
        yield SimpleNamespace(
            start=start, plain=Pipeline(path, (1,), **ROOM), stop=stop, loops=loops
        )
        stop.set()
    for loop in loops:
        loop.result()


def gap(got, expected):
    def best(run):
        return [own[0].alternatives[0][1] for verdict in run for own in verdict.samples]

    return np.abs(np.subtract(best(got), best(expected))).max()


def totals(pipeline):
    cache = pipeline.runners[-1].describe()["expert_cache"]
    return cache | {
        name: sum(each[name] for each in cache["layers"]) for name in cache["layers"][0]
    }


@pytest.mark.parametrize("adapt_async", [True, False])
def test_the_helper_and_the_cpu_share_the_misses_and_keep_the_answers(helped, adapt_async):
    pipeline = helped.start(1, adapt_every=2, adapt_async=adapt_async)
    assert gap(replies(pipeline, 30), replies(helped.plain, 30)) < 1e-2
    cache = totals(pipeline)
    assert cache["helper_hits"] and cache["cpu_misses"] and cache["helper"]["swaps"]
    own = pipeline.runners[-1]._model.expert_cache
    assert cache["helper_hits"] + cache["cpu_misses"] == own._tables.counters[:, 2].sum()
    with torch.inference_mode():
        own._relay.adapt(wait=True)
    assert own._relay._held.any() and not (own._relay._held & own._tables.filled.numpy()).any()


def test_a_frozen_helper_keeps_what_the_stage_has_no_slot_for(helped):
    pipeline = helped.start(8, adapt_every=0)
    assert gap(replies(pipeline, 30), replies(helped.plain, 30)) < 1e-2
    cache = totals(pipeline)
    lacking = len(cache["layers"]) * pipeline.spec.moe.experts - cache["slots"]
    assert (cache["helper"]["held"], cache["helper"]["swaps"]) == (lacking, 0)
    assert cache["helper_hits"] > cache["cpu_misses"]


def test_a_silent_helper_is_an_error(helped, monkeypatch):
    pipeline = helped.start(8)
    helped.stop.set()
    for loop in helped.loops:
        loop.result()
    monkeypatch.setattr("stages.kernels.reference.caching.PATIENCE_SECONDS", 0.2)
    with pytest.raises(DeviceError, match="the helper GPU stopped answering"):
        pipeline.run(pipeline.segment(range(16)))
    monkeypatch.setattr("stages.experts.relay._LAYER_SECONDS", 0.01)
    with pytest.raises(DeviceError, match="the helper GPU stopped loading"):
        pipeline.runners[0]._model.expert_cache._relay.start()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@torch.inference_mode()
def test_a_helper_answers_for_the_experts_that_it_was_sent(shared, tmp_path, device):
    model, file = GGUF_FILES[3]  # each layer has other formats
    path, random = shared / "test-models" / model / "gguf" / file, np.random.default_rng(0)
    checkpoint, kernels = open_checkpoint(path), KERNELS
    if device != "cpu":
        kernels, _ = choose_kernels(torch.device(device), checkpoint.spec, exact=False, threads=1)
    sizes = [expert_offsets(checkpoint, layer)[-1] for layer in range(2)]
    arena = Arena(sizes, checkpoint.spec.moe.experts, 3 * sum(sizes))
    experts = ExpertPlan(cache_bytes=0, helper_bytes=arena.nbytes, helper_desk=str(tmp_path / "d"))
    room = Capacity(slots=1, pages=1, context_tokens=64, window_rows=64, unsettled_rows=8)
    where = {"model_path": str(path), "device": device, "first_layer": 0, "end_layer": 2}
    helper = Helper(
        StagePlan(**where, capacity=room, exact=False, threads=1, experts=experts), kernels
    )
    (words, x, chosen, shares, out), homes, errands = helper._desk
    homes[:], homes[:, [6, 1, 4]], errands[:, [6, 1, 4]] = -1, arena.places, 1
    helper._carry()
    for layer, rows in [(0, 16), (1, 1), (0, 1), (1, 5)]:
        x[:], shares[:] = random.normal(size=x.shape), random.random(shares.shape)
        chosen[:] = [random.permutation([6, 1, 4, -1, -1])[:4] for _ in chosen]
        words[LAYER], words[ROWS] = layer, rows
        with helper._on_stream():
            helper._answer()
        weights = MlpWeights(*map(KERNELS.place, mapped_experts(checkpoint, layer).stacks))
        asked = (torch.from_numpy(part[:rows]) for part in (x, chosen, shares))
        expected = KERNELS.experts(*asked, weights).numpy()
        assert np.abs(out[:rows] - expected).max() < 0.02 * np.abs(expected).max()
