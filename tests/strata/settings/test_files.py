import json
import tomllib
from pathlib import Path

import jsonschema
import pytest

from strata.settings import SettingsError, resolve
from strata.settings.reference import schema
from tests.support.planning import hollow_flash_next, plan_for

CONFIGS = sorted((Path(__file__).parents[3] / "configs").glob("*.toml"))
TOML = 'gpu = [0, 1]\nlayer_split = 27\nmtp = true\nmodel-name = "é"\n[sampling]\ntop_k = 20\n'


@pytest.fixture
def load(tmp_path):
    def load(name, data):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return resolve(["--config", str(tmp_path / name)], {})

    return load


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_shipped_configs_run_as_written(path):
    config = resolve(["--config", str(path), "--strict"], {})
    assert config.settings.devices != "auto" and not config.notices
    jsonschema.validate(tomllib.loads(path.read_text()), schema())


@pytest.mark.parametrize(
    ("name", "card_gib", "is_whole"),
    [
        ("one-12gb-card", 11, False),
        ("one-24gb-card", 23, False),
        ("two-24gb-cards", 23, False),
        ("one-80gb-card", 79, True),
    ],
)
def test_shipped_configs_fit_their_cards(tmp_path, name, card_gib, is_whole):
    path = CONFIGS[0].with_name(f"{name}.toml")
    devices = ",".join(resolve(["--config", str(path)], {}).settings.devices)
    flags = f"--config {path} --strict --devices {devices}"
    settings = plan_for(hollow_flash_next(tmp_path), flags, card_gib, ram_gib=64).config.settings
    assert settings.mtp and (settings.expert_cache is None) == is_whole


@pytest.mark.parametrize("data", [TOML, "\ufeff" + TOML.replace("\n", "\r\n")])
def test_toml(load, data):
    settings = load("c.toml", data).settings
    assert settings.devices == ("cuda:0", "cuda:1")
    assert (settings.layer_split, settings.model_name) == ((27,), "é")
    assert settings.sampling == {"top_k": 20}


def test_the_cpp_engines_json(load):
    body = {
        "exe": "engine.exe",
        "cwd": "D:\\engine",
        "args": [
            *("--serve", "--native", "m.gguf", "--expert-profile", "p.bin", "--vision"),
            *("--elastic", "--prefill", "512", "--batch", "2", "--apikey", "hunter2"),
        ],
        "env": {"STRATA_ADAPT_LAG": 2, "STRATA_POOL_WORKERS": "3", "CUDA_VISIBLE_DEVICES": "1"},
        "gpu": [0, 2],
        "layer_split": "27",
        "parallel": 4,
        "host": "0.0.0.0",
        "port": 8084,
        "api_key": "hunter2",
        "model_name": None,
        "vision": {"gpu": True},
        "sampling": {"temperature": 0.6, "top_p": None, "penalty_last_n": 64},
    }
    config = load("c.json", json.dumps(body))
    settings = config.settings
    assert (settings.model, settings.prefill, settings.pool_workers) == ("m.gguf", 512, 3)
    assert (settings.devices, settings.layer_split) == (("cuda:0", "cuda:2"), (27,))
    assert (settings.host, settings.port, settings.api_key) == ("0.0.0.0", 8084, "hunter2")
    assert settings.sampling == {"temperature": 0.6}
    assert config.requests["batch"].value == 4
    subjects = {notice.split(": ")[1].split()[0] for notice in config.notices}
    assert subjects == {
        *("exe", "cwd", "vision", "penalty_last_n", "--expert-profile", "--elastic", "--apikey"),
        *("--batch", "STRATA_ADAPT_LAG=2", "CUDA_VISIBLE_DEVICES"),
    }
    assert "hunter2" not in json.dumps(config.to_json())


def test_a_json_key_given_twice_is_not_silent(load):
    config = load("c.json", '{"port": 1, "port": 2}')
    assert config.settings.port == 2 and "port is given twice" in config.notices[0]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("c.toml", "prefil = 1", "unknown key prefil; the nearest name is prefill"),
        ("c.toml", "prefill = 'big'", "prefill needs a whole number"),
        ("c.toml", "prefill = true", "prefill needs a whole number"),
        ("c.toml", "spec-min-p = nan", "spec-min-p needs a number"),
        ("c.toml", "api-key = ['hunter2']", "api-key needs text in quotes"),
        ("c.toml", "api-key = hunter2", "not valid TOML.*line 1"),
        ("c.toml", "[sampling]\napi-key = 'hunter2'", "other settings go above the table"),
        ("c.toml", "[devices]\napi-key = 'hunter2'", "devices needs a value, not a table"),
        ("c.toml", "config = 'c.toml'", "cannot name another"),
        ("c.toml", TOML.encode("utf-16"), "save the config file as UTF-8"),
        ("c.toml", "#" * 2**21, "at most 1 MiB"),
        ("c.json", '{"api_key": "hunter2",}', "not valid JSON.*line 1"),
        ("c.json", "[" * 100_000, "not valid JSON"),
        ("c.json", "[]", "needs a JSON object"),
        ("c.json", '{"args": "--spec 2"}', "args needs a list of strings"),
        ("c.json", '{"env": ["A=1"]}', "env needs an object"),
        ("c.json", '{"port": NaN}', "port needs a whole number"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_files(load, name, data, message):
    with pytest.raises(SettingsError, match=f"{name}: .*{message}") as error:
        load(name, data)
    assert "hunter2" not in str(error.value)


def test_an_empty_file_is_not_silent(load):
    assert load("c.toml", "").notices[0].endswith("holds no settings")


def test_a_missing_file(tmp_path):
    with pytest.raises(SettingsError, match=r"none\.toml: cannot read .*No such file"):
        resolve(["--config", str(tmp_path / "none.toml")], {})
