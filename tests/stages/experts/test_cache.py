"""The expert cache: its memory, its policy against a plain model, and whole models on top of it."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from stages.errors import DeviceError
from stages.experts.arena import GRANULE_BYTES, Arena, least_bytes
from stages.experts.host import HostExperts
from stages.experts.pool import CpuPool
from stages.experts.profile import Profile
from stages.experts.routes import balanced_share
from stages.experts.swaps import Swap, Swapper, choose_swaps
from stages.experts.tables import Tables
from stages.kernels.operands import Demand, MlpWeights, MoeWeights, Transit
from stages.kernels.reference import Kernels
from stages.messages import Sampling
from stages.weights.spec import MoeSpec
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
        borrowed = arena.borrow((wanted,) * len(sizes))
        for places, size in layers:
            kept = sum(place + size <= arena.granules - borrowed for place in places)
            assert min(wanted, experts - kept) * size <= borrowed <= arena.granules


def cached_layer(kernels, experts, slots, formats=("F16",) * 3, shapes=((1, 16),) * 3):
    """Return a layer with so many slots, and as much room after them as any window can borrow."""
    stacks = [
        random_packed(name, (experts, *shape), seed)
        for seed, (name, shape) in enumerate(zip(formats, shapes, strict=True))
    ]
    step = -(-max(stack.data[0].nbytes for stack in stacks) // GRANULE_BYTES) * GRANULE_BYTES
    pinned = torch.zeros((experts, 3, step), dtype=torch.uint8, pin_memory=kernels.graphs)
    for index, stack in enumerate(stacks):
        pinned[:, index, : stack.data[0].nbytes] = torch.from_numpy(stack.data).flatten(1)
    arena = Arena([3 * step], experts, (slots + experts) * 3 * step)
    del arena.places[0][slots:]
    host = HostExperts(stacks, pinned.flatten(1))
    tables = Tables(arena, [host], [range(0, 4 * step, step)], kernels.device)
    tables.deal(np.zeros((1, experts), np.float32))
    return tables.layers[0], 3 * step // GRANULE_BYTES, host


class PlainCache:
    """Slots are [owner, filled]. Those from number `usable` on are borrowed."""

    def __init__(self, experts, slots):
        self.slots, self.scores = [[owner, False] for owner in range(slots)], [0.0] * experts
        self.misses = self.fetches = 0

    def window(self, chosen, usable, share, adapts):
        """Return the experts that are fetched, and those left to the CPU."""
        self.scores = [score / 2 + chosen.count(e) for e, score in enumerate(self.scores)]
        for slot in self.slots[usable:]:
            slot[1] = False
        missing = set(chosen) - {owner for owner, filled in self.slots if filled}
        self.misses += len(missing)
        quota = int(self.misses * share) - self.fetches
        self.fetches += quota
        fetched = sorted(missing, key=lambda expert: (-self.scores[expert], expert))[:quota]
        for expert in fetched:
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
        return sorted(fetched), missing - set(fetched)


@pytest.fixture(params=["reference", "triton"])
def kernels(request, gpu_kernels):
    return gpu_kernels if request.param == "triton" else Kernels(gpu_kernels.device, exact=True)


@pytest.mark.parametrize(("share", "every"), [(1, 0), (1, 1), (0.75, 3), (0.25, 1), (0, 1)])
def test_the_policy_follows_a_plain_model(kernels, share, every):
    layer, size, _ = cached_layer(kernels, 12, 5)
    rng, plain = np.random.default_rng(every), PlainCache(12, 5)
    for window in range(20):
        chosen = ((rng.zipf(1.5, 4) + window // 7 * 4) % 12).tolist()
        usable = int(rng.choice([5, 5, 5, 3]))
        ids = torch.tensor(chosen, dtype=torch.int32, device=kernels.device)
        demand = (ids, None) if window % 2 else (None, ids.bincount(minlength=12).int())
        kernels.assign(
            layer, Demand(*demand, 0.5, 1.0), Transit(usable * size, usable * size, share, every)
        )
        fetched, left = plain.window(chosen, usable, share, every and window % every == 0)
        (count, *errands), homes, places = (
            t.tolist() for t in (layer.errands, layer.homes, layer.places)
        )
        assert errands[:count] == fetched
        assert [homes.index(slot * size) for slot in range(5)] == [slot[0] for slot in plain.slots]
        assert {expert for expert in chosen if places[expert] < 0} == left
        assert len({places[expert] for expert in set(chosen) - left}) == len(set(chosen) - left)
    assert layer.counters.tolist()[1:4] == [plain.fetches, plain.misses - plain.fetches, 20]


def test_a_fetched_expert_is_as_one_that_was_loaded(kernels, monkeypatch):
    monkeypatch.setattr("stages.kernels.gpu.fetching._PROGRAMS", 3)
    layer, size, host = cached_layer(kernels, 3, 1, ("IQ3_S", "BF16", "Q5_0"), [(24, 512)] * 3)
    ids = torch.tensor([2, 0], dtype=torch.int32, device=kernels.device)
    kernels.assign(layer, Demand(ids, None, 1.0, 1.0), Transit(size, size))
    kernels.fetch(layer)
    for stack, cached in zip(host.stacks, vars(layer.matrices).values(), strict=True):
        for expert in (0, 2):
            loaded = kernels.place(stack).data[expert].flatten()
            start = layer.places[expert] * GRANULE_BYTES
            assert torch.equal(cached.data[start:][: len(loaded)], loaded)


def test_the_cpu_computes_what_the_gpu_leaves_and_silence_is_an_error(gpu_kernels, monkeypatch):
    monkeypatch.setattr("stages.kernels.gpu.fetching._PROGRAMS", 3)
    kernels, moe = gpu_kernels, MoeSpec(experts=4, experts_used=2, expert_width=32)
    layer, size, host = cached_layer(kernels, 4, 1, ["F16"] * 3, [(32, 64), (32, 64), (64, 32)])
    pool = CpuPool([host], SimpleNamespace(moe=moe, width=64), kernels.device, 1)

    def locate(rows, chosen, counts, work):
        kernels.assign(layer, Demand(chosen, None, 1.0, 1.0), Transit(size, size, 0.5))
        kernels.post(pool.mailbox, 0, work, layer.places)
        kernels.fetch(layer)
        return layer.places

    router = kernels.place(random_packed("F16", (4, 64)))
    x = kernels.operand(
        torch.randn((3, 64), generator=torch.Generator().manual_seed(0)).to(kernels.device)
    )
    whole = MoeWeights(moe, router, MlpWeights(*map(kernels.place, host.stacks)), None, None)
    shared = replace(whole, experts=layer.matrices, locate=locate, mailbox=pool.mailbox)
    with pool:
        got = kernels.moe(x, shared).cpu()
    assert layer.counters[1] > 0 and layer.counters[2] > 0
    torch.testing.assert_close(got, kernels.moe(x, whole).cpu(), atol=1e-3, rtol=1e-2)

    monkeypatch.setattr("stages.kernels.gpu.mailbox.PATIENCE_POLLS", 50)
    pool._thread.shutdown()
    monkeypatch.setattr(CpuPool, "__enter__", lambda _: None)
    with pytest.raises(DeviceError, match="stopped answering"), pool:
        kernels.moe(x, shared).cpu()


def test_swaps_fill_empty_slots_first_and_need_a_clear_gain():
    scores = np.array([[9.0, 0.5, 4.0, 3.0, 2.1], [2.0, 2.0, 2.5, 3.4, 0.0]])
    homes = np.array([[-1, 10, 20, -1, 30], [10, 20, -1, -1, -1]])
    filled = np.array([[0, 1, 0, 0, 1], [1, 1, 0, 0, 0]])
    assert choose_swaps(scores, homes, filled) == [Swap(0, 0, 20, 2), Swap(0, 3, 10, 1)]
    assert homes[0].tolist() == [20, -1, -1, 10, 30] and filled[0].tolist() == [0, 0, 0, 0, 1]


def test_a_frozen_cache_only_gets_back_what_was_borrowed():
    scores, homes = torch.tensor([[9.0, 0.0, 0.5]]), torch.tensor([[-1, 10, 20]])
    filled, carried = torch.tensor([[0, 0, 1]]), []
    swapper = Swapper(scores, homes, filled, carried.extend, frozen=True)
    swapper.start()
    swapper.finish(wait=True)
    assert carried == [Swap(0, 1, 10, 1)] and filled.tolist() == [[0, 1, 1]]


@pytest.mark.parametrize(("link", "share"), [(70e9, 0.5), (6.5e9, 0), (400e9, 1)])
def test_a_slow_link_leaves_the_misses_to_the_cpu(link, share):
    assert balanced_share(link, 40e9) == share


def test_a_profile_warms_the_next_start_and_a_bad_one_only_says_so(tmp_path):
    learned = np.array([[1, 5, 2], [7, 0, 3]], np.float32)
    Profile(tmp_path / "new", [4, 5], 3).save(learned)
    again = Profile(tmp_path / "new", [5, 6], 3)
    assert again.scores.tolist() == [[7, 0, 3], [0, 0, 0]] and again.notice is None

    save_file({"scores": learned[0]}, tmp_path / "layer-0.safetensors", {"version": "9"})
    (tmp_path / "layer-1.safetensors").write_text("cut short")
    for layer, cause in enumerate(["version 9", "layer-1"]):
        bad = Profile(tmp_path, [layer], 3)
        assert cause in bad.notice and not bad.scores.any()
        bad.save(learned[1:])
    assert "version 9" in Profile(tmp_path, [0], 3).notice
    assert Profile(tmp_path, [1], 3).scores.tolist() == [[7, 0, 3]]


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


def with_and_without_cache(path, share, prompt_rows, experts=None, **options):
    options |= {"slots": 2, "drafts": 2, "context": prompt_rows + 64}
    expected = replies(Pipeline(path, (1,), **options), prompt_rows)
    pipeline = Pipeline(path, (1,), cache_share=share, experts=experts, **options)
    got = replies(pipeline, prompt_rows)
    cache = pipeline.runners[-1].describe()["expert_cache"]
    totals = {name: sum(each[name] for each in cache["layers"]) for name in cache["layers"][0]}
    assert totals["fetches"] and totals["hits"]
    return got, expected, cache | totals


@pytest.mark.parametrize("share", [0, 0.5])
def test_the_portable_path_gives_the_same_answers_with_a_cache(random_checkpoint, share):
    kernels, path = Kernels(torch.device("cpu"), exact=True), random_checkpoint("qwen3_5_moe")
    got, expected, _ = with_and_without_cache(path, share, 30, kernels=kernels)
    assert got == expected


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("share", "experts"),
    [
        (0, {"pcie_share": 1}),
        (0.6, {"pcie_share": 1}),
        (0.6, {"pcie_share": 0.5}),
        (0.6, {"pcie_share": 0, "adapt_every": 1}),
        (0.6, {"home": "mapped", "adapt_every": 1, "adapt_async": False}),
        (0.6, {"home": "resident", "adapt_every": 2}),
    ],
    ids=str,
)
def test_the_gpu_gives_the_same_answers_with_a_cache(gpu_kernels, tmp_path, share, experts):
    small = {"layers": 4, "experts": 64, "vocab": 1024, "ngram_rows_per_head": 101}
    path, options = tmp_path / "model.gguf", {"kernels": gpu_kernels, "exact": False}
    write_gguf(path, replace(PRESETS["qwen3.8-flash-next"], **small))
    got, expected, cache = with_and_without_cache(path, share, 300, experts, **options)
    if experts.get("pcie_share") == 1:
        assert got == expected
        return
    firsts = (
        [samples[0] for verdict in run for samples in verdict.samples] for run in (got, expected)
    )
    gaps = [abs(a.alternatives[0][1] - b.alternatives[0][1]) for a, b in zip(*firsts, strict=True)]
    assert np.median(gaps) < 0.01 and max(gaps) < 0.15, gaps
    assert cache["cpu_misses"] and (cache["swaps"] or cache["pcie_share"])
