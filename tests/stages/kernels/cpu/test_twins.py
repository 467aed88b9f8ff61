"""Each operation against its reference twin, inside whole models."""

import numpy as np
import pytest
import torch
from numba.core import event
from numba.core.dispatcher import Dispatcher

from stages.kernels.cpu import (
    CpuKernels,
    attention,
    delta,
    indexer,
    ngrams,
    products,
    routines,
    rows,
)
from tests.support.models import FAMILIES, write_random_checkpoint
from tests.support.pipeline import Pipeline
from tests.support.twins import Twins


def kernels(exact, threads=2):
    return CpuKernels(torch.device("cpu"), exact=exact, threads=threads)


def exercise(pipeline, prompt_rows, windows=12):
    """Two slots take prompts, then steps and chunks; guesses are kept, dropped or left open."""
    rng = np.random.default_rng(0)

    def segment(slot, start, count, settled):
        tokens = rng.integers(pipeline.spec.vocab, size=count).tolist()
        return pipeline.segment(tokens, start, slot=slot, settled=settled)

    ends, settled = [prompt_rows, 1], [prompt_rows, 1]
    pipeline.run(*(segment(slot, 0, end, end) for slot, end in enumerate(ends)))
    for window in range(windows):
        segments, chunked = [], window % 5 == 4
        for slot in rng.permutation(2).tolist():
            start = int(rng.integers(settled[slot], ends[slot] + 1))
            ends[slot] = start + int(rng.integers(17, 40) if chunked else rng.integers(1, 17))
            lowest = ends[slot] if chunked else max(settled[slot], ends[slot] - 8, 1)
            settled[slot] = int(rng.integers(lowest, ends[slot] + 1))
            segments.append(segment(slot, start, ends[slot] - start, settled[slot]))
        pipeline.run(*segments)


def check(folder, prompt_rows, *, exact, windows=12, **room):
    twins = Twins(kernels(exact))
    options = {"exact": exact, "slots": 2, "context": prompt_rows + 320}
    exercise(Pipeline(folder, kernels=twins, **options, **room), prompt_rows, windows)
    assert {"project", "add_norm", "attend"} <= set(twins.errors)
    for name, errors in twins.errors.items():
        # A key or value that lies between two numbers of its store may be rounded either way.
        assert max(errors) < (5e-3 if name == "attend" and not exact else 2e-5), name
        assert np.median(errors) < 1e-5, name


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_in_float32(random_checkpoint, family):
    check(random_checkpoint(family), 130, exact=True)


@pytest.mark.parametrize("kv_int8", [False, True])
@pytest.mark.parametrize("family", ["qwen4_exp", "llama"])
def test_rounded_keys_and_values(random_checkpoint, family, kv_int8):
    check(random_checkpoint(family), 130, exact=False, kv_int8=kv_int8)


def test_experts_in_a_cache(random_checkpoint):
    folder, tokens = random_checkpoint("granitemoe"), list(range(40))
    cached, plain = (Pipeline(folder, cache_share=share) for share in (0, None))
    assert cached.follow(tokens[:30], tokens[30:]) == plain.follow(tokens[:30], tokens[30:])


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("llama", {"head_dim": 42, "num_attention_heads": 4, "num_key_value_heads": 4}),
        ("qwen4_exp", {"indexer_budget": 256, "linear_value_head_dim": 44, "ple_layer_ids": [1]}),
    ],
)
def test_long_contexts_and_odd_widths(tmp_path, family, shape):
    shape = shape | {"num_hidden_layers": 2, "max_position_embeddings": 8192}
    if family == "qwen4_exp":
        shape["layer_types"] = ["linear_attention", "full_attention"]
    folder = write_random_checkpoint(tmp_path, family, mtp=False, **shape)
    check(folder, 4200 if family == "llama" else 1100, exact=True, windows=3)


@pytest.mark.parametrize("family", ["qwen4_exp", "qwen3_5_moe"])
def test_a_step_does_not_depend_on_its_window(random_checkpoint, family):
    tokens = np.random.default_rng(0).integers(256, size=136).tolist()
    together, apart = (
        Pipeline(random_checkpoint(family), kernels=kernels(False, threads), exact=False)
        for threads in (2, 1)
    )
    together.follow(tokens[:122], [0])
    last = together.run(together.segment(tokens[122:], 122))[0]
    assert last == apart.follow(tokens[:122], [*tokens[122:], 0])[-1:]


def test_nothing_compiles_after_the_warm_up(random_checkpoint):
    pipeline = Pipeline(random_checkpoint("qwen4_exp"), exact=False, slots=2, context=1024)
    built = routines._compiled.cache_info().misses
    with event.install_recorder("numba:compile") as compiled:
        exercise(pipeline, 200)
    assert not compiled.buffer
    assert routines._compiled.cache_info().misses == built
    # Stages that start together could otherwise swap two variants in Numba's cache.
    for module in (attention, delta, indexer, ngrams, products, rows):
        for name, function in vars(module).items():
            if isinstance(function, Dispatcher) and function.stats.cache_path:
                assert len(function.signatures) <= 1, name
