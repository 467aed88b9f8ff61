import socket

import pytest

from strata.cluster.submit import job_settings
from strata.settings import resolve
from tests.support.engine import launch


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model.safetensors").touch()
    (tmp_path / "model/my.toml").write_text('model = "model"\nspec = 2')


def job(line, **environ):
    words = line.split()
    arguments, variables = job_settings(resolve(words, environ), words, environ)
    return " ".join(arguments), variables


def test_paths_keep_their_meaning_and_other_words_stay(tmp_path):
    path = tmp_path / "model"
    assert job("--strict model --model-name model --mtp=model --devices 0,1") == (
        f"--strict {path} --model-name model --mtp={path} --devices 0,1",
        {},
    )
    assert job("--native model --mtp --spec 2")[0] == f"--native {path} --mtp --spec 2"
    assert job("owner/name:Q4_K_M")[0] == "owner/name:Q4_K_M"


def test_the_config_file_and_the_variables_travel_too(tmp_path):
    model = {"STRATA_MODEL": str(tmp_path / "model")}
    assert job("--config model/my.toml", STRATA_BATCH="2", HF_TOKEN="mine") == (
        "--config my.toml",
        model | {"STRATA_BATCH": "2"},
    )
    assert job("", STRATA_CONFIG="model/my.toml") == ("", model | {"STRATA_CONFIG": "my.toml"})


@pytest.mark.parametrize("words", ["--api-key s3cret", "--api-key=s3cret"])
def test_the_key_stays_out_of_the_words_that_ray_logs(words):
    assert job(f"a/b {words} --port 1") == ("a/b --port 1", {"STRATA_API_KEY": "s3cret"})


@pytest.mark.parametrize(
    ("command", "flag", "scheme", "message"),
    [
        ("submit", "--address", "http://", "error: the job server at "),
        ("serve", "--ray-address", "", "error: no Ray head answers at "),
    ],
)
def test_a_cluster_that_is_not_there_is_one_message(
    random_checkpoint, command, flag, scheme, message
):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"{scheme}127.0.0.1:{closed.getsockname()[1]}"
        with launch(command, random_checkpoint("llama"), "--port", 0, flag, address) as launcher:
            assert launcher.wait_for_exit() == 1
    assert message + address in launcher.log and "Traceback" not in launcher.log
