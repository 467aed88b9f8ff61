"""Real Ray, actors and runners. A start takes some ten seconds, so each test checks much."""

import ipaddress
import os
import shutil
import signal
import stat
from io import StringIO
from pathlib import Path

import psutil
import pytest
import torch
from rich.console import Console

from stages.errors import DeviceError, ModelError
from stages.weights.checkpoint import open_checkpoint
from strata.cluster.engine import start_engine
from strata.cluster.errors import EngineError
from strata.cluster.sweeper import is_running
from strata.settings import SettingsError, resolve
from tests.support.engine import launch, serve, wait_until
from tests.support.models import load_reference, write_random_checkpoint

PROMPT = list(range(5, 95))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_random_checkpoint(tmp_path_factory.mktemp("model"), "llama")


def start(model, flags, on_settled=lambda _: None):
    config = resolve([str(model), *flags.split()], {})
    return start_engine(open_checkpoint(model), config, Console(file=StringIO()), on_settled)


def greedy_tokens(model, count):
    reference, tokens = load_reference(model), list(PROMPT)
    for _ in range(count):
        tokens.append(int(reference(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(PROMPT) :]


def complete(server, count):
    body = {"prompt": PROMPT, "max_tokens": count, "temperature": 0}
    reply = server.post("/v1/completions", body | {"ignore_eos": True, "return_token_ids": True})
    return reply["choices"][0]["token_ids"]


def test_three_stages_answer_privately(model):
    flags = ["--devices", "cpu,cpu,cpu", "--dtype", "float32", "--prefill", 32]
    with serve(model, *flags, env={"RAY_ADDRESS": "127.0.0.1:1"}) as server:
        assert complete(server, 6) == greedy_tokens(model, 6)

        stages = server.get("/v1/stages")["stages"]
        layers = [n for s in stages for n in range(s["layers"][0], s["layers"][1] + 1)]
        assert layers == [0, 1, 2, 3]
        for index, stage in enumerate(stages):
            assert (stage["index"], stage["device"]) == (index, "cpu")
            assert (stage["windows"], stage["rows"], stage["decode_windows"]) == (8, 95, 5)
            assert 0 < stage["decode_seconds"] < stage["busy_seconds"]
            assert psutil.Process(stage["pid"]).nice() == psutil.Process().nice()
            assert f"stage {index} on cpu ({stage['device_model']})" in server.log
            own = set(stage["cpus"] or os.sched_getaffinity(0))
            threads = psutil.Process(stage["pid"]).threads()
            assert all(os.sched_getaffinity(thread.id) == own for thread in threads)

        launcher = psutil.Process(server.pid)
        assert not any("libtorch" in region.path for region in launcher.memory_maps())
        for process in (launcher, *server.descendants()):
            for connection in process.net_connections():
                for end in filter(None, (connection.laddr, connection.raddr)):
                    assert ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback
        (folder,) = server.temp.glob("strata-*")
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700

        # Leaving the block checks that even this leaves no process and no folder.
        server.descendants()
        os.kill(stages[1]["pid"], signal.SIGSTOP)
        server.process.kill()


def test_an_error_in_a_stage_is_one_message_and_leaves_nothing(model, tmp_path, capsys):
    copy, before = shutil.copytree(model, tmp_path / "copy"), set(psutil.Process().children())
    started, home = [], Path.home()

    def damage(_):
        started.extend(set(psutil.Process().children(recursive=True)) - before)
        os.truncate(copy / "model.safetensors", 100_000)

    with pytest.raises(ModelError) as caught, start(copy, "--devices cpu", damage):
        pass
    (line,) = str(caught.value).splitlines()
    assert line.startswith("stage 0 (cpu): ") and "model.safetensors" in line
    assert started and not any(map(is_running, started))
    assert Path.home() == home and "RAY_AUTH_TOKEN" not in os.environ
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("flags", "error", "message"),
    [
        ("--devices cuda:99", DeviceError, "names cuda:99"),
        ("--devices cpu,cpu --nodes 2", DeviceError, "needs a Ray cluster"),
        ("--ray-address ray://head:10001", EngineError, "needs the head's HOST:PORT"),
        ("--devices cpu,cpu --layer-split 4", SettingsError, "4 layers"),
        ("--devices cpu --pool-workers 9999 --strict", SettingsError, r"above the \d+ cores"),
    ],
)
def test_what_is_wrong_from_the_start_needs_no_ray(model, monkeypatch, flags, error, message):
    monkeypatch.delattr("strata.cluster.venue.local_ray")
    with pytest.raises(error, match=message), start(model, flags):
        pass


def test_ctrl_c_while_ray_starts_leaves_nothing(model):
    with launch("serve", model, "--devices", "cpu", "--port", 0) as launcher:
        assert wait_until(lambda: list(launcher.temp.glob("strata-*/ray/session_latest")))
        launcher.process.send_signal(signal.SIGINT)
        assert launcher.wait_for_exit() == 130
    assert "Traceback" not in launcher.log


def test_sigterm_while_loading_leaves_nothing(model):
    with launch("serve", model, "--devices", "cpu", "--port", 0) as launcher:
        launcher.wait_for_log(r"settled \(")
        titles = [Path(process.cmdline()[0]).name for process in launcher.descendants()]
        assert any(title.startswith("ray::StageActor") for title in titles)
        launcher.process.terminate()
        assert launcher.wait_for_exit() != 0
    assert "Traceback" not in launcher.log


@pytest.mark.gpu
def test_two_stages_share_a_card_within_their_limits(model):
    flags = ["--devices", "cuda:0,cuda:0", "--dtype", "float32", "--vram-limit-mib", 2048]
    with serve(model, *flags) as server:
        assert complete(server, 6) == greedy_tokens(model, 6)
        named = {(s["device"], s["device_model"]) for s in server.get("/v1/stages")["stages"]}
    assert named == {("cuda:0", torch.cuda.get_device_name(0))}
