import json
import shlex

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from strata.settings import SettingsError, resolve
from strata.settings.kinds import as_text
from strata.settings.sources import CPP_VARIABLES, OPTIONS
from strata.settings.table import FLAGS

USERS_LINES = [
    "--serve --pack MODEL --layer-split 27 --prefill 4096 --spec 2 --spec-min-p 0.7 --mtp DIR "
    "--pcie-frac 0 --ple-row-cache 8388608 --pipeline-windows 3 --max-context 32768",
    "--serve --pack MODEL --spec 4 --mtp --resident-experts --vram-reserve-mib 700 --kv int8 "
    "--pipeline-windows 2 --adapt-async 1 --remote-expert-opt",
    "--serve --pack MODEL --batch 4 --batch-groups 2 --batch-mtp --spec 4",
]


def config_of(line, **environ):
    return resolve(shlex.split(line), environ)


@pytest.mark.parametrize("line", USERS_LINES)
def test_users_lines_resolve_and_every_change_has_a_reason(line):
    config = config_of(line)
    assert config.settings.model == "MODEL"
    report = config.to_json()["settings"]
    for name in (word[2:] for word in line.split()[1:] if word.startswith("--")):
        entry = report[name]
        assert entry["source"] == "argv"
        assert (entry["reason"] is None) == (entry["requested"] == entry["effective"])
        assert bool(entry["reason"]) == (name == "remote-expert-opt" or f"--{name} 3 " in line)


def test_no_flags_means_no_adjustment():
    config = config_of("")
    assert not config.adjustments and not config.notices
    assert {entry["source"] for entry in config.to_json()["settings"].values()} == {"default"}


def test_precedence_and_sources(tmp_path):
    file = tmp_path / "c.toml"
    file.write_text("prefill = 1\nport = 1\npool_workers = 1")
    config = config_of("--prefill=3", STRATA_PREFILL="2", STRATA_PORT="2", STRATA_CONFIG=str(file))
    report = config.to_json()["settings"]
    names = ("prefill", "port", "pool-workers", "host")
    assert [(report[name]["effective"], report[name]["source"]) for name in names] == [
        (3, "argv"),
        (2, "environment"),
        (1, "config file"),
        ("127.0.0.1", "default"),
    ]


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("--gpu 0,2", "devices", ("cuda:0", "cuda:2")),
        ("--devices 'CUDA:1, cpu,cuda'", "devices", ("cuda:1", "cpu", "cuda:0")),
        ("--layer-split=16,32", "layer-split", (16, 32)),
        ("--mtp", "mtp", "auto"),
        ("--mtp --spec 2", "mtp", "auto"),
        ("--mtp folder", "mtp", "folder"),
        ("--vision org/repo", "model", "org/repo"),
        ("--vision cpu", "vision", "cpu"),
        ("--batch-mtp org/repo", "model", "org/repo"),
        ("--no-batch-mtp", "batch-mtp", False),
        ("--batch-mtp=0", "batch-mtp", False),
        ("--prompt-cache -1", "prompt-cache", -1),
        ("--model-name=a=b", "model-name", "a=b"),
        ("--sampling top-k=5,seed=9007199254740993", "sampling", {"top_k": 5, "seed": 2**53 + 1}),
    ],
)
def test_spellings(line, name, value):
    assert config_of(line).requests[name].value == value


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--pipline-windows 2", "unknown flag --pipline-windows; .* is --pipeline-windows$"),
        ("--max_context=2", "unknown flag --max_context; .* is --max-context$"),
        ("--prefill lots", "--prefill needs a whole number or auto, not 'lots'"),
        ("--spec 2.5", "--spec needs a whole number"),
        ("--spec auto", "--spec needs a whole number, not"),
        ("--spec-min-p nan", "--spec-min-p needs a number"),
        ("--pcie-frac inf", "--pcie-frac needs a number"),
        ("--sampling temperature=nan", "needs a number for temperature"),
        ("--kv q4", "needs one of auto, fp16, int8"),
        ("--port 70000", "needs a port from 0 to 65535"),
        ("--prefill", "--prefill needs a value"),
        ("--prefill --spec 2", "--prefill needs a value"),
        ("--no-strict=1", "takes no value"),
        ("--devices 0,,1", "--devices needs"),
        ("--layer-split 9,3", "rise from 1"),
        ("--layer-split 0", "rise from 1"),
        ("one two", "only one can be MODEL"),
    ],
)
def test_fatal(line, message):
    with pytest.raises(SettingsError, match=message):
        config_of(line)


def test_a_flag_given_twice_is_not_silent():
    config = config_of("--devices 0 --gpu 1")
    assert config.settings.devices == ("cuda:1",)
    assert config.notices == ("--devices is given twice (cuda:0, then cuda:1); the last counts",)


def test_variables():
    environ = dict.fromkeys(CPP_VARIABLES, "1") | {"STRATA_PREFIL": "8", "STRATA_API_KEY": ""}
    config = config_of("--strict", STRATA_GPU="1", HOME="/", **environ)
    assert config.settings.devices == ("cuda:1",) and config.settings.api_key is None
    notices = {notice.replace("=", " ").split()[0]: notice for notice in config.notices}
    assert notices.keys() == environ.keys()
    assert notices["STRATA_PREFIL"].endswith("the nearest name is STRATA_PREFILL")
    assert notices["STRATA_SPEC_PROB"].startswith("STRATA_SPEC_PROB=1 is without effect: ")
    assert notices["STRATA_SPEC_GUMBEL"].startswith("STRATA_SPEC_GUMBEL=1 is always on: ")
    with pytest.raises(SettingsError, match="STRATA_SPEC needs a whole number"):
        config_of("", STRATA_SPEC="many")


@pytest.mark.parametrize(
    ("line", "environ", "model", "overruled"),
    [
        ("--pack p --native n", {}, "n", ["pack"]),
        ("m --native n", {}, "n", ["model"]),
        ("m --pack p", {}, "m", ["pack"]),
        ("--pack n --native n", {}, "n", []),
        ("m", {"STRATA_NATIVE": "n"}, "m", []),
        ("--pack p", {"STRATA_MODEL": "m"}, "p", []),
    ],
)
def test_ways_to_name_the_model(line, environ, model, overruled):
    config = config_of(line, **environ)
    assert config.settings.model == model
    assert config.to_json()["settings"]["model"]["source"] == "argv"
    assert [change.name for change in config.adjustments] == overruled


def test_converted_folders_are_not_read(tmp_path):
    (tmp_path / "experts.bin").touch()
    both = config_of(f"--pack {tmp_path} --native m.gguf --mtp {tmp_path}")
    assert both.notices[0].endswith("are not read; the model is m.gguf")
    assert both.notices[1].startswith("--mtp") and "download its mtp-*.gguf" in both.notices[1]
    alone = config_of(f"--pack {tmp_path}")
    assert alone.settings.model is None and "download the GGUF" in alone.notices[0]
    (tmp_path / "model.safetensors").touch()
    assert config_of(f"--pack {tmp_path}").settings.model == str(tmp_path)


@pytest.mark.parametrize(
    ("line", "environ"),
    [
        ("--api-key hunter2", {}),
        ("--api-key=hunter2", {}),
        ("--api-key hunter2 --api-key hunter2b", {}),
        ("--api-key --serve hunter2", {}),
        ("--api-key 'hunter2 b'", {}),
        ("--apikey=hunter2", {}),
        ("--api_key hunter2", {}),
        ("m --mtp=--api-key --api-key hunter2", {}),
        ("", {"STRATA_API_KEY": "hunter2"}),
        ("", {"STRATA_APIKEY": "hunter2"}),
    ],
)
def test_the_key_is_never_shown(line, environ):
    try:
        config = config_of(line, **environ)
        shown = json.dumps(config.to_json()) + repr(config)
    except SettingsError as error:
        shown = str(error)
    assert "hunter2" not in shown


def test_fingerprint_covers_effective_values_only():
    def fingerprint(line, **environ):
        return config_of(line, **environ).fingerprint

    base = fingerprint("m --pipeline-windows 2 --prefill 64")
    assert base == fingerprint("--pack m --pipeline-windows 3 --api-key k", STRATA_PREFILL="64")
    assert base != fingerprint("m --pipeline-windows 2 --prefill 65")
    assert base != fingerprint("n --pipeline-windows 2 --prefill 64")


VALUES = st.one_of(
    st.sampled_from(["auto", "cpu", "cpu,cpu", "int8", "float32", "top_k=-3", "\udcff", "9" * 300]),
    st.integers(-3, 300).map(str),
    st.floats().map(str),
    st.text(max_size=6),
)
GOOD_OPTIONS = st.sampled_from([option for option in OPTIONS if option != "--config"])


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.tuples(GOOD_OPTIONS, VALUES), max_size=3))
@example([("--prefill", "0" * 5000 + "1")])
def test_any_input_is_refused_clearly_or_runs_with_nothing_silent(pairs):
    try:
        config = resolve([word for pair in pairs for word in pair], {})
    except SettingsError as error:
        assert str(error)
        return
    report = json.loads(json.dumps(config.to_json(), allow_nan=False))["settings"]
    for entry in report.values():
        assert entry["reason"] or entry["requested"] in (entry["effective"], "auto")
    # What is reported as effective is itself accepted as it stands.
    again = {
        f"STRATA_{FLAGS[name].field.upper()}": as_text(value)
        for name, value in config.effective.items()
        if value is not None and value != FLAGS[name].default and name != "kv"
    }
    if not config.settings.vram_reserve_mib:
        del again["STRATA_VRAM_RESERVE_MIB"]
    assert not resolve([], again).adjustments
