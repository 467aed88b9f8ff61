"""The expert cache: its memory, its policy against a plain model, and whole models on top of it."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.experts.arena import GRANULE_BYTES, Arena, least_bytes
from stages.kernels.operands import CachedLayer, Demand, Matrix, MlpWeights, Transit
from stages.kernels.reference import Kernels
from stages.messages import Sampling
from strata.bench.synthetic import PRESETS, write_gguf
from tests.support.blocks import random_packed
from tests.support.pipeline import Pipeline


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(1, 12), st.integers(0, 300))
def test_slots_never_overlap_and_every_window_can_borrow_enough(sizes, experts, extra):
    nbytes = [size * GRANULE_BYTES for size in sizes]
    arena = Arena(nbytes, experts, least_bytes(nbytes, experts) + extra * GRANULE_BYTES)
    layers = list(zip(arena.places, sizes, strict=True))
    runs = sorted((place, place + size) for places, size in layers for place in places)
    assert all(a[1] <= b[0] for a, b in itertools.pairwise([*runs, (arena.granules,)]))
    for wanted in range(1, experts + 1):
        borrowed = arena.borrow(wanted)
        for places, size in layers:
            kept = sum(place + size <= arena.granules - borrowed for place in places)
            assert min(wanted, experts - kept) * size <= borrowed <= arena.granules


def cached_layer(kernels, experts, slots, formats=("F16",) * 3, shape=(1, 16)):
    stacks = [random_packed(name, (experts, *shape), seed) for seed, name in enumerate(formats)]
    step = -(-max(stack.data[0].nbytes for stack in stacks) * 2 // GRANULE_BYTES) * GRANULE_BYTES
    host = torch.zeros((experts, 3, step), dtype=torch.uint8, pin_memory=kernels.graphs)
    for index, stack in enumerate(stacks):
        host[:, index, : stack.data[0].nbytes] = torch.from_numpy(stack.data).flatten(1)
    size, device = 3 * step // GRANULE_BYTES, kernels.device
    memory = torch.zeros((slots + experts) * 3 * step, dtype=torch.uint8, device=device)
    matrices = (Matrix(s.format, s.shape, memory[i * step :]) for i, s in enumerate(stacks))
    homes = [slot * size for slot in range(slots)] + [-1] * (experts - slots)
    tables = (
        torch.zeros(count, dtype=torch.int32, device=device)
        for count in (experts, experts, experts + 1)
    )
    layer = CachedLayer(
        host.flatten(1),
        (0, step, 2 * step, 3 * step),
        MlpWeights(*matrices),
        torch.tensor(homes, dtype=torch.int32, device=device),
        next(tables),
        torch.zeros(experts, device=device),
        *tables,
        torch.zeros(3, dtype=torch.int64, device=device),
    )
    return layer, size, stacks


class PlainCache:
    """Slots are [owner, filled]. Those from number `usable` on are borrowed."""

    def __init__(self, experts, slots):
        self.slots, self.scores = [[owner, False] for owner in range(slots)], [0.0] * experts

    def window(self, chosen, usable, adapts):
        self.scores = [score / 2 + chosen.count(e) for e, score in enumerate(self.scores)]
        for slot in self.slots[usable:]:
            slot[1] = False
        missing = sorted(set(chosen) - {owner for owner, filled in self.slots if filled})
        for expert in missing:
            own = next((slot for slot in self.slots if slot[0] == expert), None)
            if own not in self.slots[:usable]:
                idle = [slot for slot in self.slots[:usable] if slot[0] not in chosen]
                worths = [(self.scores[owner] if filled else -1, owner) for owner, filled in idle]
                if not (adapts and idle and min(worths)[0] < self.scores[expert]):
                    continue
                victim = idle[worths.index(min(worths))]
                if own:
                    own[0] = victim[0]
                own = victim
            own[:] = expert, True
        return missing


@pytest.fixture(params=["reference", "triton"])
def kernels(request, gpu_kernels):
    return gpu_kernels if request.param == "triton" else Kernels(gpu_kernels.device, exact=True)


@pytest.mark.parametrize("every", [0, 1, 3])
def test_the_policy_follows_a_plain_model(kernels, every):
    rng, (layer, size, _), plain = (
        np.random.default_rng(every),
        cached_layer(kernels, 12, 5),
        PlainCache(12, 5),
    )
    fetched = 0
    for window in range(20):
        chosen, usable = (rng.zipf(1.5, 4) + window // 7 * 4) % 12, rng.choice([5, 5, 5, 3])
        ids = torch.tensor(chosen, dtype=torch.int32, device=kernels.device)
        demand = (ids, None) if window % 2 else (None, ids.bincount(minlength=12).int())
        transit = Transit(int(usable) * size, int(usable) * size)
        kernels.assign(layer, Demand(*demand, 0.5, 1.0), transit, every)
        missing = plain.window(chosen.tolist(), usable, every and window % every == 0)
        fetched += len(missing)
        count, *errands = layer.errands.tolist()
        assert errands[:count] == missing
        assert [layer.homes.tolist().index(slot * size) for slot in range(5)] == [
            s[0] for s in plain.slots
        ]
        assert len({layer.places[expert].item() for expert in chosen}) == len(set(chosen))
    assert layer.counters.tolist()[1:] == [fetched, 20]


def test_a_fetched_expert_is_as_one_that_was_loaded(kernels):
    layer, size, stacks = cached_layer(kernels, 3, 1, ("IQ3_S", "BF16", "Q5_0"), (24, 512))
    ids = torch.tensor([2, 0], dtype=torch.int32, device=kernels.device)
    kernels.assign(layer, Demand(ids, None, 1.0, 1.0), Transit(size, size), 1)
    kernels.fetch(layer, in_background=True)
    for stack, cached in zip(stacks, vars(layer.matrices).values(), strict=True):
        for expert in (0, 2):
            loaded = kernels.place(stack).data[expert].flatten()
            assert torch.equal(
                cached.data[layer.places[expert] * GRANULE_BYTES :][: len(loaded)], loaded
            )


def replies(pipeline, prompt_rows):
    """Return all that two conversations say and draft, together and through guesses."""
    rng, said = np.random.default_rng(0), []
    hot = Sampling(temperature=1, seed=3, logprobs=2)

    def tokens(count):
        return rng.integers(pipeline.spec.vocab, size=count).tolist()

    for _ in range(2):
        starts = [prompt_rows, 5]
        for slot, rows in enumerate(starts):
            said.append(
                pipeline.verdict(pipeline.segment(tokens(rows), slot=slot, sampling=hot, drafts=2))
            )
        for step in range(8):
            options = {"outputs": 3, "guesses": 2, "drafts": 2}
            segments = [
                pipeline.segment(tokens(3), start + step, slot=slot, **options)
                for slot, start in enumerate(starts)
            ]
            said.append(pipeline.verdict(*segments[: 1 + (step < 5)]))
    return said


def check_changes_nothing(path, share, prompt_rows, **options):
    options |= {"slots": 2, "drafts": 2, "context": prompt_rows + 64}
    expected = replies(Pipeline(path, (1,), **options), prompt_rows)
    pipeline = Pipeline(path, (1,), cache_share=share, **options)
    assert replies(pipeline, prompt_rows) == expected
    layers = pipeline.runners[-1].describe()["expert_cache"]["layers"]
    assert sum(layer["fetches"] for layer in layers) and sum(layer["hits"] for layer in layers)


@pytest.mark.parametrize("share", [0, 0.5])
def test_the_portable_path_gives_the_same_answers_with_a_cache(random_checkpoint, share):
    kernels = Kernels(torch.device("cpu"), exact=True)
    check_changes_nothing(random_checkpoint("qwen3_5_moe"), share, 30, kernels=kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("share", [0, 0.6])
def test_the_gpu_gives_the_same_answers_with_a_cache(gpu_kernels, tmp_path, share):
    preset = replace(
        PRESETS["qwen3.8-flash-next"], layers=4, experts=64, vocab=1024, ngram_rows_per_head=101
    )
    write_gguf(tmp_path / "model.gguf", preset)
    check_changes_nothing(tmp_path / "model.gguf", share, 300, kernels=gpu_kernels, exact=False)
