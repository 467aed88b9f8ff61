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
from stages.experts.helper import Helper
from stages.kernels.reference import Kernels
from stages.runner import Runner
from tests.stages.experts.test_cache import replies
from tests.support.pipeline import Pipeline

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
