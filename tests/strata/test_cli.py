import json
import subprocess
import sys

import pytest

from strata.bench.synthetic import PRESETS, write_gguf
from strata.settings.table import FLAGS
from tests.support.cli import strata


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("cli") / "m.gguf"
    write_gguf(path, PRESETS["qwen3.6-35b-a3b"].tiny(), threads=2)
    return path


@pytest.fixture
def calls(monkeypatch):
    """What the commands pass to the front end."""
    calls = []
    for name in ("serve", "generate_reply"):
        monkeypatch.setattr(f"strata.server.run.{name}", lambda *a, **k: calls.append((a, k)))
    return calls


@pytest.mark.parametrize("command", ["serve", "generate", "config", "bench", "sweep"])
def test_help_gives_every_flag_with_its_range(command):
    code, out, _ = strata(command, "--help")
    assert code == 0
    text = "".join(out.split())
    for name, flag in FLAGS.items():
        assert f"--{name}" in text and flag.kind.range.replace(" ", "") in text


def test_config_json(model):
    code, out, err = strata("config", model, "--json", "--max-context=999999", "--api-key", "-h2")
    assert (code, err) == (0, "")
    body = json.loads(out)
    assert body["argv"][:2] == ["strata", "config"] and body["argv"][-1] == "<hidden>"
    assert body["settings"].keys() == FLAGS.keys()
    assert body["settings"]["max-context"] == {
        "requested": 999999,
        "effective": 262144,
        "source": "argv",
        "reason": "above the model's maximum 262144",
    }


def test_config_imports_nothing_heavy(model):
    command = [sys.executable, "-X", "importtime", "-m", "strata", "config", model]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "stages.weights.checkpoint" in imported
    assert not imported & {"torch", "ray", "numba", "aiohttp", "tokenizers"}


@pytest.mark.parametrize("name", ["nobody/nothing", "/no/such/model.gguf"])
def test_config_says_when_the_model_is_elsewhere(name):
    code, out, _ = strata("config", name, "--layer-split", "9999")
    assert code == 0 and "notice: nothing is checked against the model" in out


def test_config_schema():
    assert "max-context" in json.loads(strata("config", "--schema").out)["properties"]


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("config --spec 9 --strict", 2, "--spec 9 is above the maximum 8, using 8"),
        ("config MODEL --layer-split 8", 2, "does not fit the model's 8 layers"),
        ("config --jsn", 2, "unknown flag --jsn; the nearest name is --json"),
        ("serve MODEL --prefill [b]ig", 2, "needs a whole number or auto, not '[b]ig'"),
        ("serve MODEL --host 0.0.0.0", 2, "give --api-key"),
        ("serve MODEL --port 0 --layer-split 8", 2, "does not fit the model's 8 layers"),
        ("serve", 2, "no model to run"),
        ("generate /no/such.gguf --prompt hi", 1, "/no/such.gguf"),
        ("generate MODEL --prompt hi --temperature nan", 2, "--temperature"),
    ],
)
def test_errors_are_one_line_on_stderr(model, words, code, message):
    outcome = strata(*(model if word == "MODEL" else word for word in words.split()))
    assert (outcome.code, outcome.out) == (code, "")
    assert message in outcome.err.splitlines()[-1]


@pytest.mark.parametrize("words", ["serve m", "--serve --pack m", "--pack m --serve"])
def test_serve_reports_at_the_start(calls, words):
    code, out, err = strata(*words.split(), "--pipeline-windows", "3")
    [((config, _, _), _)] = calls
    assert (code, out, config.settings.model) == (0, "", "m")
    lines = err.splitlines()
    assert lines[0] == f"argv: strata {words} --pipeline-windows 3"
    assert lines[1].startswith("effective config")
    assert "--pipeline-windows 3 is above the maximum 2, using 2" in lines


def test_generate_passes_on_its_own_options(calls):
    options = ["--seed=1", "--seed", "-7", "--max-tokens", "3", "--temperature", "0", "--raw"]
    code, out, err = strata("generate", "--mtp", "--prompt", "--spec", "--gpu=cpu", "m", *options)
    [((config, _, _, prompt), keywords)] = calls
    assert (code, out, prompt) == (0, "", "--spec")
    assert (config.settings.model, config.settings.devices) == ("m", ("cpu",))
    assert keywords == {"max_tokens": 3, "temperature": 0, "seed": -7, "raw": True}
    assert "--seed is given twice" in err
