import json
import random

import pytest

from strata.bench.arms import config_file, plan_arms
from strata.bench.client import BenchError
from strata.bench.ranking import within_noise
from strata.bench.synthetic import PRESETS, write_gguf
from strata.settings import resolve
from tests.support.cli import strata


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("sweep") / "m.gguf"
    write_gguf(path, PRESETS["qwen3.6-35b-a3b"].tiny(), threads=2)
    return path


def sweep(model, options, *words):
    return strata("sweep", model, "--decode-tokens", 8, *options.split(), *words)


def test_three_arms_on_the_real_engine_run_as_two(random_checkpoint):
    options = "--devices cpu,cpu --vary pipeline-windows=1,2,3 --prompt-tokens 20 --json"
    code, out, err = sweep(random_checkpoint("llama"), options)
    assert code == 0, err
    one, two, three = arms = json.loads(out)["arms"]
    assert [(arm["set"]["pipeline-windows"], arm["same_as"]) for arm in arms] == [
        (1, None),
        (2, None),
        (3, 1),
    ]
    assert one["fingerprint"] != two["fingerprint"] == three["fingerprint"]
    assert three["result"] is None and one["ram_mib"] > 0
    for arm, windows in ((one, 1), (two, 2)):
        assert arm["result"]["config"]["settings"]["pipeline-windows"]["effective"] == windows
    assert err.count("running arm") == 2
    assert "arm 2 (pipeline-windows=3) is the same as arm 1, and is not run" in err
    assert "--pipeline-windows 3 is above the maximum 2, using 2" in err


def test_arms_get_the_same_requests_and_the_winner_is_saved(model, launches, tmp_path):
    def prepare(engine):
        engine.pause_seconds = 0.02 * (engine.config.settings.spec == 2)

    launches.prepare, file = prepare, tmp_path / "best.toml"
    options = "--gpu cpu --api-key hunter2 --vary spec=2,9 --vary max-context=64 --repeats 3"
    code, out, err = sweep(model, options, "--write-config", file)
    assert code == 0 and "prompt of 256 is cut to prompt of 63" in err and "twice" not in err
    slow, fast = ([(job.prompt, job.sampling) for job in e.jobs[1:]] for e in launches.engines)
    assert slow == fast and len({tuple(prompt) for prompt, _ in slow}) == 8
    assert "Arm 1 is the fastest in decode 8" in out
    assert "arm 1: --spec 9 is above the maximum 8, using 8" in out
    saved = resolve(["--config", str(file), "--strict"], {})
    assert saved.fingerprint == launches.engines[1].config.fingerprint
    assert "hunter2" not in file.read_text() + out + err
    assert "is not overwritten" in sweep(model, options, "--write-config", file).err


def test_arms_that_the_plan_or_the_server_makes_equal(model, launches):
    def prepare(engine):
        if engine.config.settings.prefill == 32:
            raise BenchError("no room")
        engine.config = engine.config.settle("prefill", 16, "more than fits")

    launches.prepare = prepare
    code, out, err = sweep(model, "--gpu cpu --vary prefill=16,32,512,auto --repeats 1 --json")
    assert code == 1 and "error: arm 1: no room" in err
    arms = json.loads(out)["arms"]
    assert [arm["same_as"] for arm in arms] == [None, None, 0, 0]
    assert [bool(arm["result"]) for arm in arms] == [True, False, False, False]
    assert arms[2]["adjustments"] == ["--prefill 512 is more than fits, using 16"]
    assert len(launches.engines) == 3


def test_a_saved_arm_runs_the_same_and_needs_no_adjustment(model, tmp_path):
    rng, file = random.Random(0), tmp_path / "c.toml"
    flags = [
        "--dtype=float32",
        "--kv=int8",
        "--spec=1",
        "--mtp",
        "--batch=1",
        "--batch-mtp",
        "--pipeline-windows=3",
        "--pcie-frac=0.5",
        "--resident-experts",
        "--sampling=top_p=2",
        "--vram-limit-mib=9",
        "--spec-min-p=0.5",
        '--model-name=é"\\',
        "--expert-profile=off",
        "--remote-expert-opt",
        "--prefill=0",
    ]
    for _ in range(10):
        for arm in plan_arms([str(model), *rng.sample(flags, 7)], ["devices=cpu;cpu,cpu"]):
            file.write_text(config_file(arm), encoding="utf-8")
            (again,) = plan_arms(["--config", str(file), "--strict"], [f"model={model}"])
            assert again.config.fingerprint == arm.config.fingerprint


@pytest.mark.parametrize(
    ("slower", "is_noise"),
    [([80, 85, 99], False), ([80, 85, 100], True), ([98, 98.5, 99], True), ([10, 11], True)],
)
def test_noise(slower, is_noise):
    assert within_noise(slower, [100, 101, 102]) == is_noise


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "needs a setting to vary"),
        ("--vary spec", "needs a name and its values"),
        ("--vary prefil=1,2", "the nearest name is prefill"),
        ("--vary spec=2,many", "needs a whole number, not 'many'"),
        ("--vary spec=2 --vary spec=4", "names spec twice"),
        ("--vary port=1,2", "not in the fingerprint"),
        ("--vary layer-split=4,8", "does not fit the model's 8 layers"),
        ("--vary spec=2,9 --strict", "--strict refuses"),
        (f"--vary spec={'2,' * 256}2", "at most 256"),
        ("--vary spec=2 --rank-by streams", "a kind that is timed: decode, prompt"),
        ("--vary spec=2 --write-config /no/such/c.toml", "not a folder that can be written"),
    ],
    ids=lambda text: text[:30],
)
def test_wrong_options_start_no_server(model, launches, options, message):
    code, _, err = sweep(model, options)
    assert (code, launches.engines) == (2, []) and message in err
