from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from stages.errors import DeviceError
from stages.probe import Hardware, Memory
from stages.weights.spec import AttentionSpec, DeltaSpec, ModelSpec, NgramSpec
from strata.cluster.fitter import RUNTIME_BYTES, Device
from strata.cluster.plan import make_plan
from strata.cluster.sizing import largest
from strata.settings import SettingsError, resolve

MIB, GIB = 1 << 20, 1 << 30
SIZED = ("pipeline-windows", "batch", "batch-groups", "prompt-cache", "max-context", "prefill")
CONTEXT_BYTES = 500 * MIB
# 32 layers of 256 MiB, and 4 KiB of KV for each token and layer: 16 GiB at the full context.
SPEC = ModelSpec(
    family="test",
    vocab=1000,
    width=4096,
    context=131_072,
    norm_eps=1e-5,
    mixers=("attention",) * 32,
    attention=AttentionSpec(
        heads=32,
        kv_heads=8,
        head_dim=128,
        scale=1.0,
        gated=False,
        normed=False,
        frequencies=(),
        frequency_axes=(),
    ),
)
# A quarter of the KV, and some 3 MiB of recurrent state for each slot in the other layers.
HYBRID = replace(
    SPEC,
    mixers=("delta", "delta", "delta", "attention") * 8,
    delta=DeltaSpec(
        key_heads=16,
        value_heads=32,
        key_dim=128,
        value_dim=128,
        conv_taps=4,
        gate="silu",
        tiled_heads=True,
    ),
)
NGRAM = NgramSpec(
    layer=1,
    row_width=64,
    conv_taps=4,
    reset_token=0,
    multipliers=(3, 5),
    head_offsets=(0,),
    head_sizes=(10**9,),
)


@pytest.fixture(autouse=True, scope="module")
def round_workspace():
    """256 MiB and a quarter MiB a row, so that the sizes below outlast changes to the kernels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "strata.cluster.fitter.workspace_bytes",
            lambda _, capacity: 256 * MIB + capacity.window_rows * MIB // 4,
        )
        patch.setattr("strata.cluster.fitter.sampler_bytes", lambda *_: 0)
        yield


def plan(flags, free_mib, spec=SPEC, ram_mib=65_536):
    checkpoint = SimpleNamespace(
        spec=spec,
        path="model",
        layer_bytes=lambda _: 256 * MIB,
        layer_bytes_per_token=lambda _: 256 * MIB,
        embedding_bytes=GIB,
        head_bytes=GIB,
        ngram_shards=[SimpleNamespace(data=np.zeros((1, 120), np.uint8))],
    )
    config = resolve(["model", *flags.split()], {}).for_model(spec)
    memory = Memory(free_mib * MIB, free_mib * MIB, CONTEXT_BYTES)
    devices = [
        Device(name, Hardware("same", 1000 + 300 * index), memory)
        for index, name in enumerate(config.settings.devices)
    ]
    block = SimpleNamespace(**vars(checkpoint) | {"path": "mtp.gguf"})
    return make_plan(checkpoint, block, config, devices, [Memory(ram_mib * MIB, ram_mib * MIB)])


def lengths(plan):
    return plan.config.settings.max_context, plan.config.settings.prefill


def test_with_room_all_is_settled_and_nothing_is_adjusted():
    result = plan("--devices 0,1 --strict", 90_000)
    assert "auto" not in (result.config.settings.layer_split, result.config.settings.ple_row_cache)
    assert lengths(result) == (131_072, 4096)
    assert (result.capacity.slots, result.capacity.pages) == (32, (1 << 20) // 64)
    assert (result.policy.recurrent, result.capacity.checkpoints) == (False, 0)
    # Equal cards, whatever was measured; the head is read for each token and the embedding is not.
    assert result.layers == [range(18), range(18, 32)]


def test_with_no_flags_all_is_on():
    result = plan("--devices 0,1 --strict", 80_000, HYBRID)
    assert "auto" not in {v for k, v in result.config.effective.items() if k in SIZED}
    capacity, policy = result.capacity, result.policy
    assert (policy.pipeline_windows, policy.groups, policy.batch_drafts) == (2, 2, True)
    assert (policy.mtp_rows, policy.prompt_cache, policy.recurrent) == (4, 32, True)
    assert (capacity.step_rows, capacity.unsettled_rows, capacity.drafts) == (16 * 7, 13, 7)
    assert (capacity.checkpoints, capacity.parked_checkpoints) == (32, 0)
    first, last = result.stage_bytes
    assert (first.draft_state, last.draft_state) == (0, (capacity.pages + 1) * 64 * 4096)
    # The last stage holds the block and a second embedding, and reads the head twice.
    assert first.weights + last.weights == 11 * GIB + 256 * MIB
    assert (result.layers[1].start, result.mtp_path) == (20, "mtp.gguf")


def test_sizes_grow_in_their_order():
    def reached(free_mib):
        room = plan("--devices 0 --strict", free_mib, HYBRID).capacity
        goals = (32_768, 4, 4096, 131_072, 32, 16_384, 32)
        sizes = (room.context_tokens, room.slots, room.window_rows, room.context_tokens)
        sizes += (room.slots, room.pages, room.checkpoints)
        return [size >= goal for size, goal in zip(sizes, goals, strict=True)]

    for count, free_mib in enumerate(
        (12_400, 13_000, 13_500, 15_000, 18_500, 30_000, 55_000, 60_000)
    ):
        assert reached(free_mib) == [True] * count + [False] * (7 - count)


def test_slots_share_their_pages():
    capacity = plan("--devices 0 --batch 256 --max-context 131072 --strict", 29_000).capacity
    assert (capacity.slots, capacity.step_rows) == (256, 256)
    assert 2048 <= capacity.pages < 2 * 2048
    assert plan("--devices 0 --batch 3 --max-context 640", 29_000).capacity.pages == 30


def test_a_batch_that_cannot_fit_is_lowered_and_leaves_a_useful_context():
    result = plan("--devices 0 --batch 256 --batch-groups 256", 16_000, HYBRID)
    batch, groups = map(str, result.config.adjustments)
    assert batch.startswith("--batch 256 is too large for the memory (it needs ")
    assert groups.startswith(f"--batch-groups 256 is above --batch {result.capacity.slots}")
    assert result.capacity.context_tokens >= 32_768 and result.capacity.slots > 16


def test_checkpoints_are_parked_where_the_device_is_short():
    capacity = plan("--devices 0 --strict", 16_000, HYBRID, ram_mib=16_384).capacity
    assert (capacity.checkpoints, capacity.parked_checkpoints) == (0, 32)
    assert 0 < capacity.parked_pages * 64 * 9 * 4096 < 2 * GIB
    given = plan("--devices 0 --prompt-cache 40 --strict", 16_000, HYBRID, ram_mib=4096).capacity
    assert given.checkpoints > 0 and given.checkpoints + given.parked_checkpoints == 40
    (line,) = plan(f"--gpu 0 --prompt-cache {10**30}", 16_000, HYBRID).config.adjustments
    assert str(line).startswith(f"--prompt-cache {10**30} is too large for the memory (at ")


def test_what_is_off_takes_nothing():
    result = plan("--devices 0 --spec 0 --prompt-cache 0 --batch 1 --strict", 80_000, HYBRID)
    capacity, (stage,) = result.capacity, result.stage_bytes
    assert (stage.weights, stage.draft_state, stage.checkpoints) == (10 * GIB, 0, 0)
    assert not (capacity.parked_pages or capacity.parked_checkpoints or capacity.drafts)
    assert result.policy.sequels and capacity.unsettled_rows == 1


def test_the_mtp_block_gives_way_to_the_model_and_to_given_sizes():
    for flags, free_mib in (("", 11_500), ("--max-context 131072", 15_700)):
        result = plan(f"--devices 0 --strict {flags}", free_mib, HYBRID)
        assert (result.config.settings.mtp, result.capacity.drafts) == (None, 0)
    assert plan("--devices 0 --max-context 131072 --mtp", 15_700, HYBRID).capacity.drafts == 3


def test_a_cpu_keeps_its_state_to_a_modest_share_of_ram():
    result = plan("--devices cpu", 65_536)
    assert (*lengths(result), result.capacity.slots) == (32_768, 512, 8)
    assert result.stage_bytes[0].state == 8 * GIB
    assert lengths(plan("--devices cpu --max-context 100000 --strict", 65_536)) == (100_000, 512)


def test_a_tied_head_is_held_twice_only_across_stages():
    tied = replace(SPEC, tied_head=True)
    for flags, spec, gib in (("0", SPEC, 10), ("0", tied, 9), ("0,1", tied, 10)):
        stages = plan(f"--devices {flags}", 80_000, spec).stage_bytes
        assert sum(stage.weights for stage in stages) == gib * GIB


def test_a_given_context_is_lowered_with_its_reason():
    result = plan("--devices 0 --max-context 131072", 16_000)
    (line,) = map(str, result.config.adjustments)
    assert line.startswith("--max-context 131072 is too large for the memory (it needs ")
    assert line.endswith(f"cuda:0 has 15.12 GiB), using {result.capacity.context_tokens}")
    with pytest.raises(SettingsError, match="--max-context 131072 is too large"):
        plan("--devices 0 --max-context 131072 --strict", 16_000)


def test_a_given_value_outranks_one_on_auto():
    context, prefill = lengths(plan("--devices 0 --max-context 32768 --strict", 16_000))
    assert (context, prefill) == (32_768, 2496)
    context, prefill = lengths(plan("--devices 0 --prefill 4096 --strict", 13_200))
    assert (context, prefill) == (7296, 4096)


def test_a_shared_card_is_not_cut_in_halves():
    result = plan("--devices 0,0 --layer-split 31 --max-context 4096 --strict", 16_000)
    assert result.allowed_bytes[0] > 8 * GIB > result.allowed_bytes[1]


@pytest.mark.parametrize(
    ("flags", "free_mib", "message"),
    [
        ("--devices cpu", 8192, r"it needs 1\d\.\d\d GiB, and cpu has 8\.00 GiB free$"),
        ("--devices 0,1", 4608, r"cuda:0 has 4.00 GiB, cuda:1 has 4.00 GiB .*-reserve-mib 512"),
        ("--devices 0 --vram-limit-mib 1524", 80_000, r"has 1.00 GiB .* --vram-limit-mib 1524"),
        ("--devices 0,1 --layer-split 1", 8704, r"stage 1 needs \S+ GiB, and cuda:1 has 8.00"),
        (
            "--devices 0,0 --layer-split 9",
            8704,
            r"stages 0, 1 need 1\d\.\d\d GiB, and cuda:0 has 8",
        ),
    ],
)
def test_a_model_that_cannot_fit_is_refused_with_the_numbers(flags, free_mib, message):
    with pytest.raises(DeviceError, match=f"does not fit in memory.*{message}"):
        plan(flags, free_mib)


def test_the_row_cache_fits_in_ram():
    def rows(flags):
        spec = replace(SPEC, ngram=NGRAM)
        return plan(f"--devices 0 {flags}", 80_000, spec, 4096).config.settings.ple_row_cache

    assert rows("") == 4 * GIB // 32 // 128
    assert rows("--ple-row-cache 8388608 --strict") == 8_388_608
    assert rows("--ple-row-cache 999999999") == 4 * GIB // 128


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    devices=st.sampled_from(["0", "0,0", "0,1", "0,1,0", "0,0,1"]),
    free_mib=st.integers(10_000, 30_000),
    reserve_mib=st.integers(0, 2000),
    limit_mib=st.integers(5000, 30_000),
    sizes=st.fixed_dictionaries(
        {},
        optional={
            "max-context": st.integers(2, 200_000),
            "prefill": st.integers(1, 50_000),
            "batch": st.integers(1, 256),
            "batch-groups": st.integers(1, 300),
            "prompt-cache": st.integers(0, 1000),
        },
    ),
    spec=st.sampled_from([SPEC, HYBRID]),
)
def test_a_plan_keeps_to_every_bound(devices, free_mib, reserve_mib, limit_mib, sizes, spec):
    flags = f"--devices {devices} --vram-reserve-mib {reserve_mib} --vram-limit-mib {limit_mib}"
    try:
        result = plan(
            flags + "".join(f" --{n} {size}" for n, size in sizes.items()), free_mib, spec
        )
    except DeviceError:
        with pytest.raises(DeviceError):
            plan(f"{flags} --max-context 256 --prefill 1024", free_mib, spec)
        return
    room, policy = result.capacity, result.policy
    context_pages = -(-room.context_tokens // 64)
    assert context_pages <= room.pages <= room.slots * context_pages
    assert policy.groups == result.config.settings.batch_groups <= room.slots
    assert room.checkpoints + room.parked_checkpoints == policy.prompt_cache * policy.recurrent
    peaks = [allowed + RUNTIME_BYTES for allowed in result.allowed_bytes]
    assert all(sum(need) <= peak for need, peak in zip(result.stage_bytes, peaks, strict=True))
    assert max(peaks) + CONTEXT_BYTES <= limit_mib * MIB
    for card in "01":
        taken = sum(p for p, name in zip(peaks, devices.split(","), strict=True) if name == card)
        assert taken <= (free_mib - reserve_mib) * MIB
    assert lengths(result) == (result.capacity.context_tokens, result.capacity.window_rows)
    assert all(change.reason != "not possible here" for change in result.config.adjustments)


@settings(derandomize=True, max_examples=200)
@given(st.integers(1, 50), st.integers(0, 50), st.integers(0, 60), st.integers(1, 9))
def test_largest_against_counting(least, span, room, step):
    most = least + span
    sizes = [n for n in range(least, most + 1) if n in (least, most) or n % step == 0]
    expected = max(size for size in sizes if size <= least + room)
    assert largest(lambda size: size <= least + room, least, most, step) == expected
