import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from stages.weights.spec import AttentionSpec, DeltaSpec, ModelSpec, NgramSpec
from strata.settings import SettingsError, resolve
from strata.settings.table import SAMPLING
from strata.text.sampling import check_sampling

SPEC = ModelSpec(
    family="test",
    vocab=64,
    width=8,
    context=512,
    norm_eps=1e-6,
    mixers=("attention",) * 3,
    attention=AttentionSpec(
        heads=1,
        kv_heads=1,
        head_dim=8,
        scale=1,
        gated=False,
        normed=False,
        frequencies=(),
        frequency_axes=(),
    ),
)
HYBRID = structs.replace(
    SPEC,
    delta=DeltaSpec(
        key_heads=1,
        value_heads=1,
        key_dim=8,
        value_dim=8,
        conv_taps=4,
        gate="silu",
        tiled_heads=True,
    ),
)
SCHEDULING = {
    name: st.integers(0, 3)
    for name in ("pipeline-windows", "batch", "batch-groups", "spec", "mtp-max-t", "suffix-draft")
} | {"batch-mtp": st.booleans(), "mtp": st.just("x"), "devices": st.sampled_from(["0", "0,1"])}


def config_of(line):
    return resolve(line.split(), {})


def lines(config):
    return [str(change) for change in config.adjustments]


@pytest.mark.parametrize(
    "line",
    [
        "--pipeline-windows 3 is above the maximum 2, using 2",
        "--lookup-chain 9 is above the maximum 7, using 7",
        "--suffix-draft -1 is below the minimum 0, using 0",
        "--mtp-max-t 9 is above the maximum 8, using 8",
        "--prompt-cache -2 is below the minimum 0, using 0",
        "--spec 9 is above the maximum 8, using 8",
        "--spec 1 is below the minimum 2, using 0",
        "--spec -1 is below the minimum 0, using 0",
        "--spec-min-p 1.5 is above the maximum 1, using 1",
        "--batch 300 is above the maximum 256, using 256",
        "--prefill 0 is below the minimum 1, using 1",
        "--sampling top_p=2,top_k=4 is above the maximum 1 for top_p, using top_p=1,top_k=4",
    ],
)
def test_a_clamp_comes_first_and_has_its_own_line(line):
    assert lines(config_of(line.partition(" is ")[0]))[0] == line


def test_a_setting_collects_its_reasons():
    assert config_of("--pipeline-windows 3 --gpu 0").to_json()["settings"]["pipeline-windows"] == {
        "requested": 3,
        "effective": 0,
        "source": "argv",
        "reason": "above the maximum 2; without effect on one stage",
    }


@pytest.mark.parametrize(
    ("line", "dtype", "kv", "adjusted"),
    [
        ("", "float16", "fp16", []),
        ("--dtype auto --kv auto", "float16", "fp16", []),
        ("--dtype bfloat16 --kv fp16", "float16", "fp16", ["dtype"]),
        ("--kv int8", "float16", "int8", []),
        ("--dtype float32 --kv int8", "float32", "float32", ["kv"]),
        ("--dtype float32", "float32", "float32", []),
        ("--dtype float32 --kv fp16", "float32", "float32", ["kv"]),
    ],
)
def test_precision(line, dtype, kv, adjusted):
    config = config_of(line).for_model(SPEC)
    assert (config.settings.dtype, config.settings.kv) == (dtype, kv)
    assert [change.name for change in config.adjustments] == adjusted


@pytest.mark.parametrize(
    ("others", "line"),
    [
        ("--gpu 0", "--pipeline-windows 1 is without effect on one stage, using 0"),
        (
            "--spec 0",
            "--pipeline-windows 2 is above 1, and under --spec 0 nothing can guess, using 1",
        ),
        ("--batch 3", "--batch-groups 4 is above --batch 3, using 3"),
        ("--batch 1", "--batch-mtp is without effect on one slot, using off"),
        ("--spec 3", "--mtp-max-t 4 is above --spec 3, using 3"),
        ("--spec 0", "--mtp-max-t 4 is without effect under --spec 0, using 0"),
        ("--spec 0", "--mtp auto is without effect under --spec 0, using none"),
        ("--spec 0", "--spec-policy always is without effect under --spec 0, using auto"),
        ("--spec 0", "--suffix-draft 3 is without effect under --spec 0, using 0"),
        ("--spec 0", "--lookup-chain 1 is without effect under --spec 0, using 0"),
        ("--spec 0", "--batch-mtp is without effect under --spec 0, using off"),
        ("--no-batch-mtp", "--spec-min-p 0.5 is without effect with no MTP block, using 0"),
        (
            "--no-batch-mtp --suffix-draft 0",
            "--spec 4 is without effect with no MTP block and --suffix-draft 0, using 0",
        ),
        (
            "--mtp-max-t 1 --gpu 0",
            "--mtp x is without effect under --mtp-max-t 1, which leaves no row for a draft, "
            "using none",
        ),
    ],
)
def test_a_value_without_effect_gets_one_line_and_a_default_none(others, line):
    assert lines(config_of(f"{others} {line.partition(' is ')[0]}").for_model(HYBRID)) == [line]
    assert not config_of(f"{others} --strict").for_model(HYBRID).adjustments


@pytest.mark.parametrize(
    ("line", "windows", "groups"),
    [
        ("", "auto", "auto"),
        ("--gpu 0 --batch 8", 0, 1),
        ("--layer-split 1,2 --batch 8", 2, 3),
        ("--gpu 0,1,2 --batch 2 --spec 0", 1, 2),
    ],
)
def test_windows_and_groups_follow_the_stages(line, windows, groups):
    settings = config_of(f"{line} --strict").settings
    assert (settings.pipeline_windows, settings.batch_groups) == (windows, groups)


def test_a_family_without_an_mtp_block_drafts_by_lookup():
    settings = config_of("--strict").for_model(SPEC).settings
    assert (settings.mtp, settings.spec, settings.suffix_draft) == (None, 4, 3)
    assert lines(config_of("--mtp x").for_model(SPEC)) == [
        "--mtp x is without effect on test models, which draft by lookup alone, using none"
    ]


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.fixed_dictionaries({}, optional=SCHEDULING), st.sampled_from([SPEC, HYBRID]))
def test_the_rules_come_to_rest_in_one_run(values, spec):
    config = resolve([f"--{name}={value}" for name, value in values.items()], {})
    assert config.settle("port", 8080) == config
    config = config.for_model(spec)
    assert config.for_model(spec) == config
    assert all(change.name in values for change in config.adjustments)


def test_filling_in_is_not_an_adjustment():
    start = config_of("--strict --port 0 --prefill auto")
    config = (
        start.settle("port", 4321, None)
        .settle("prefill", 2048, "the usual")
        .settle("max-context", 256, "all that fits")
        .settle("devices", ("cuda:0",), None)
        .settle("layer-split", (), None)
    )
    assert (config.settings.port, config.settings.prefill) == (4321, 256)
    assert not any(entry["reason"] for entry in config.to_json()["settings"].values())
    assert start.settings.port == 0


def test_changing_a_given_value_is_an_adjustment():
    config = config_of("--max-context 4096 --prefill 2048").settle("max-context", 1024, "too large")
    assert lines(config) == [
        "--max-context 4096 is too large, using 1024",
        "--prefill 2048 is above the context of 1024 tokens, using 1024",
    ]
    strict = config_of("--max-context 4096 --strict")
    assert strict.settle("max-context", 4096, "all that fits") == strict
    with pytest.raises(SettingsError, match="--max-context 4096 is too large, using 1024"):
        strict.settle("max-context", 1024, "too large")


def test_the_model_bounds_context_and_row_cache():
    asked = config_of("--max-context 999 --ple-row-cache 100")
    assert lines(asked.for_model(SPEC)) == [
        "--max-context 999 is above the model's maximum 512, using 512",
        "--ple-row-cache 100 is without effect on a model with no n-gram table, using 0",
    ]
    ngram = NgramSpec(
        layer=0,
        row_width=1,
        conv_taps=1,
        reset_token=0,
        multipliers=(1, 3),
        head_offsets=(0, 30),
        head_sizes=(30, 31),
    )
    assert asked.for_model(structs.replace(SPEC, ngram=ngram)).settings.ple_row_cache == 61


def test_a_split_must_match_devices_and_layers():
    with pytest.raises(SettingsError, match="makes 2 stages, but --devices cpu has 1"):
        config_of("--layer-split 1 --devices cpu")
    with pytest.raises(SettingsError, match="makes 2 stages, but --devices cuda:0 has 1"):
        config_of("--layer-split 1").settle("devices", ("cuda:0",), None)
    with pytest.raises(SettingsError, match="does not fit the model's 3 layers"):
        config_of("--layer-split 3").for_model(SPEC)
    with pytest.raises(SettingsError, match="4 stages, but the model has only 3 layers"):
        config_of("--devices 0,1,2,3").for_model(SPEC)
    assert config_of("--devices 0,1,2 --layer-split 1,2").for_model(SPEC).settings.layer_split


def test_vram_bounds_are_without_effect_on_the_cpu():
    config = config_of("--vram-limit-mib 9000 --vram-reserve-mib 700")
    assert not config.settle("devices", ("cpu", "cuda:0"), None).adjustments
    assert len(config.settle("devices", ("cpu",), None).adjustments) == 2


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "localhost.example"])
def test_an_open_host_needs_a_key_or_the_opt_out(host):
    with pytest.raises(SettingsError, match="give --api-key, or --allow-unauthenticated"):
        config_of(f"--host {host}")
    for flags in ("--api-key k", "--allow-unauthenticated"):
        assert config_of(f"--host {host} {flags} --strict").settings.host == host


@pytest.mark.parametrize("host", ["localhost", "127.0.0.2", "::1"])
def test_loopback_needs_neither(host):
    assert config_of(f"--host {host} --strict").settings.host == host


@pytest.mark.parametrize("extreme", [-1000, 1000])
def test_clamped_sampling_defaults_are_valid_in_a_request(extreme):
    pairs = ",".join(f"{name}={extreme}" for name in SAMPLING.members)
    sampling = config_of(f"--sampling {pairs}").settings.sampling
    assert check_sampling(sampling) == sampling
