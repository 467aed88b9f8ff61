"""The plan for Flash-Next at its full size, against sums over its list of tensors."""

import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.errors import DeviceError
from strata.bench.synthetic import PRESETS
from strata.bench.synthetic.tensors import list_tensors
from strata.cluster.expert_settings import expert_plans
from strata.cluster.threads import settle_threads, starting_threads
from strata.settings import SettingsError, resolve
from tests.support.planning import CONTEXT_BYTES, GIB, MIB, hollow_flash_next, plan_for

LAYERS, EXPERTS = 48, 512
TYPICAL = "--devices 0,1 --max-context 262144 --kv int8 --strict"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return hollow_flash_next(tmp_path_factory.mktemp("hollow"))


@pytest.fixture(scope="module")
def expert_bytes():
    """Of one expert, by layer. The MTP block is the last."""
    sizes = Counter()
    for tensor in list_tensors(PRESETS["qwen3.8-flash-next"]):
        if found := re.match(r"blk\.(\d+)\.ffn_\w+_exps", tensor.name):
            sizes[int(found[1])] += tensor.nbytes // EXPERTS
    return [sizes[layer] for layer in range(LAYERS + 1)]


def sizes_by_stage(plan, expert_bytes):
    stages = [[expert_bytes[layer] for layer in layers] for layers in plan.layers]
    stages[-1] += expert_bytes[LAYERS:] if plan.capacity.drafts else []
    return stages


def lines(plan):
    return [str(change) for change in plan.config.adjustments]


def home(plan):
    return expert_plans(plan)[0].home


def test_an_80_gb_card_holds_all_and_pays_nothing(model):
    plan = plan_for(model, "--strict", card_gib=79)
    assert expert_plans(plan) == [None] and plan.capacity.drafts
    assert (plan.stage_bytes[0].expert_cache, plan.ram_bytes.experts) == (0, 0)
    assert (plan.capacity.context_tokens, plan.capacity.slots) == (262_144, 32)


@pytest.mark.parametrize("card_gib", [12, 24])
def test_a_smaller_card_is_lean_and_gives_the_rest_to_its_cache(model, expert_bytes, card_gib):
    plan = plan_for(model, f"--strict --vram-limit-mib {card_gib * 1024}", ram_gib=60)
    room, (parts,) = plan.capacity, plan.stage_bytes
    assert (room.context_tokens, room.slots, room.pages, room.checkpoints) == (32_768, 2, 512, 0)
    assert room.window_rows >= 3072 and room.drafts and room.parked_checkpoints >= 8
    assert 0 <= card_gib * GIB - CONTEXT_BYTES - sum(parts) < 300 * MIB
    all_bytes = EXPERTS * sum(expert_bytes)
    assert (home(plan), plan.ram_bytes.experts) == ("pinned", all_bytes)
    assert parts.weights + all_bytes == plan_for(model, "").stage_bytes[0].weights


def test_prefill_gives_way_only_near_the_floor(model):
    rows = [plan_for(model, "", card_gib).capacity.window_rows for card_gib in (11, 14)]
    assert 512 <= rows[0] < rows[1] == 4096


def test_the_mtp_block_goes_before_the_model_is_refused(model):
    assert plan_for(model, "--strict", card_gib=8).config.settings.mtp is None
    with pytest.raises(DeviceError, match="with the smallest expert cache, it needs"):
        plan_for(model, "", card_gib=6)


@pytest.mark.parametrize(
    ("flags", "card_gib"), [("", 24), ("--devices 0,0 --vram-limit-mib 24576", 80)]
)
def test_two_24_gib_stages_serve_the_longest_context_with_30_gib_of_ram(model, flags, card_gib):
    plan = plan_for(model, f"{TYPICAL} {flags}", card_gib, ram_gib=30)
    room, (first, last) = plan.capacity, plan.caches
    assert (room.context_tokens, room.window_rows, room.parked_checkpoints > 8) == (2**18, 4096, 1)
    assert room.drafts and (home(plan), plan.config.settings.pcie_frac) == ("resident", 0)
    assert first.slots / first.experts == pytest.approx(last.slots / last.experts, abs=0.05)


def test_only_the_stages_that_lack_room_cache(model):
    plan = plan_for(model, "--devices 0,1,cpu --layer-split 4,44", card_gib=24)
    assert [bool(cache) for cache in plan.caches] == [False, True, False]
    assert settle_threads(plan, [16]).config.settings.pool_workers == (16, 4, 16)


def test_threads_leave_cores_for_those_that_spin(model):
    for flags, card_gib, threads in (("", 80, 8), ("", 24, 12), ("--devices 0,1", 24, 6)):
        plan = plan_for(model, flags, card_gib)
        assert settle_threads(plan, [16]).config.settings.pool_workers == threads
        config = resolve(f"--gpu 0 {flags}".split(), {})
        assert starting_threads(config, [0] * len(plan.devices), [16])[1] >= [threads]


@pytest.mark.parametrize(
    ("asked", "card_gib", "reason"),
    [
        (5000, 80, None),
        (5000, 24, None),
        (25_087, 80, None),
        (0, 80, "below the smallest cache"),
        (20_000, 24, "too large for the memory"),
        (10**30, 24, "too large for the memory"),
        (EXPERTS * (LAYERS + 1), 80, "without effect when every expert is on its device"),
    ],
)
def test_a_given_count_is_kept_or_clamped_with_its_reason(model, asked, card_gib, reason):
    plan = plan_for(model, f"--expert-cache {asked}", card_gib)
    (cache,) = plan.caches
    assert plan.config.settings.expert_cache == (cache and cache.slots)
    if reason:
        (line,) = lines(plan)
        assert line.startswith(f"--expert-cache {asked} is {reason}")
    else:
        assert cache.slots == asked and not lines(plan)


def test_a_given_size_may_evict_experts_unless_it_cannot_fit_anyway(model):
    assert plan_for(model, "--batch 256 --strict").caches != [None]
    assert plan_for(model, "--prefill 262144").caches == [None]


@pytest.mark.parametrize(
    ("flags", "ram_gib", "expected"),
    [
        ("", 53, "pinned"),
        ("", 52, "resident"),
        ("--ram-limit-mib 40000", 128, "resident"),
        ("", 36, "mapped"),
        ("--resident-experts", 36, "resident"),
        ("--resident-experts", 128, "resident"),
        ("--mmap-experts", 128, "mapped"),
        ("--no-resident-experts", 52, "mapped"),
    ],
)
def test_ram_or_a_flag_decides_where_experts_wait(model, flags, ram_gib, expected):
    plan = plan_for(model, f"--strict --vram-limit-mib 24576 {flags}", ram_gib=ram_gib)
    assert home(plan) == expected and plan.capacity.parked_checkpoints
    is_chosen = expected != "pinned" and not re.match("--(resident|mmap)", flags)
    assert any("decided by the RAM (" in str(c) for c in plan.config.changes) == is_chosen


def test_no_more_is_locked_than_ram_has(model):
    plan = plan_for(model, "--resident-experts", card_gib=24, ram_gib=16)
    assert home(plan) == "mapped" and "too large for the RAM" in lines(plan)[0]
    with pytest.raises(SettingsError, match=r"--pcie-frac 1 is not possible with experts that"):
        plan_for(model, "--pcie-frac 1 --strict", card_gib=24, ram_gib=16)


@settings(derandomize=True, max_examples=20, deadline=None, database=None)
@given(
    devices=st.sampled_from(["0", "0,0", "0,1", "0,1,0"]),
    card_gib=st.integers(22, 90),
    limit_mib=st.integers(9000, 70_000),
    ram_gib=st.integers(2, 70),
    flags=st.fixed_dictionaries(
        {},
        optional={
            "expert-cache": st.integers(0, 30_000),
            "max-context": st.integers(2, 262_144),
            "batch": st.integers(1, 64),
            "prompt-cache": st.integers(0, 200),
        },
    ),
)
def test_a_plan_keeps_to_every_bound(
    model, expert_bytes, devices, card_gib, limit_mib, ram_gib, flags
):
    words = "".join(f" --{name} {value}" for name, value in flags.items())
    words += f" --devices {devices} --vram-limit-mib {limit_mib}"
    plan, taken, pinned, absent = plan_for(model, words, card_gib, ram_gib), Counter(), 0, 0
    stages = zip(devices.split(","), sizes_by_stage(plan, expert_bytes), strict=True)
    for index, (card, sizes) in enumerate(stages):
        parts, experts = plan.stage_bytes[index], expert_plans(plan)[index]
        peak = plan.allowed_bytes[index] + parts.runtime + CONTEXT_BYTES
        assert sum(parts) + CONTEXT_BYTES <= peak <= limit_mib * MIB
        taken[card] += peak
        if experts:
            assert EXPERTS * max(sizes) <= experts.cache_bytes < EXPERTS * sum(sizes)
            slots = experts.cache_bytes / sum(sizes) * len(sizes)
            assert plan.caches[index].slots == pytest.approx(slots, abs=len(sizes) / 4 + 1)
            pinned += EXPERTS * sum(sizes)
            absent += EXPERTS * sum(sizes) - experts.cache_bytes
    assert max(taken.values()) <= card_gib * GIB - 512 * MIB
    assert sum(plan.ram_bytes) <= ram_gib * GIB
    if caching := [each for each in expert_plans(plan) if each]:
        room = (ram_gib - 2 - len(caching)) * GIB
        mode = "pinned" if pinned <= room else "resident" if absent <= room else "mapped"
        assert {each.home for each in caching} == {mode}
    assert all(change.reason != "not possible here" for change in plan.config.adjustments)
