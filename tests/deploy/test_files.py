"""What can be checked of the deployment files without Docker, Kubernetes or systemd."""

import os
import re
import shlex
import subprocess
import sys

import pytest
import yaml

from strata.settings import SettingsError, resolve
from tests.support.engine import ROOT

DEPLOY = ROOT / "deploy"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "usage:"),
        ("worker 127.0.0.1 --num-cpus 1", "usage:"),
        ("head", "is not an address of this machine"),
        ("head 192.0.2.1", "is not an address of this machine"),
        ("worker 127.0.0.1 127.0.0.1", "Copy the head's there"),
    ],
)
def test_a_node_that_cannot_start_says_why(words, message, tmp_path):
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "PYTHON": sys.executable}
    command = [DEPLOY / "node.sh", *words.split()]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 1 and message in result.stderr


def test_the_ray_job_has_a_gpu_for_each_stage_and_a_key():
    job, service = yaml.safe_load_all((DEPLOY / "rayjob.yaml").read_text())
    cluster = job["spec"]["rayClusterSpec"]
    head, (workers,) = cluster["headGroupSpec"]["template"], cluster["workerGroupSpecs"]
    variables = {entry["name"]: "secret" for entry in head["spec"]["containers"][0]["env"]}
    config = resolve([*shlex.split(job["spec"]["entrypoint"])[2:], "--strict"], variables)
    gpus = workers["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert len(config.settings.devices) == workers["replicas"] * int(gpus)
    assert config.settings.api_key and cluster["authOptions"] == {"mode": "token"}
    assert service["spec"]["selector"] == head["metadata"]["labels"]
    assert service["spec"]["ports"][0]["port"] == config.settings.port


def test_the_image_copies_what_exists_and_needs_a_key():
    text = (DEPLOY / "Dockerfile").read_text()
    sources = " ".join(re.findall(r"^COPY (.+) \S+$", text, re.MULTILINE)).split()
    assert len(sources) == 4 and all((ROOT / name).exists() for name in sources)
    variables = dict(re.findall(r"\b(STRATA_\w+)=(\S+)", text))
    assert not resolve([], variables | {"STRATA_API_KEY": "secret"}).notices
    with pytest.raises(SettingsError, match="--api-key"):
        resolve([], variables)
