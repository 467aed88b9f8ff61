"""deploy/node.sh and deploy/submit.sh on two machines of the test's own."""

import json
import shutil
import stat
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest
import zmq

from tests.support.engine import ROOT, wait_until
from tests.support.hosts import Host, connect
from tests.support.strangers import knock

JOBS, URL, KEY = "http://127.0.0.1:8265", "http://127.0.0.1:8080", "k3y-of-the-test"
RAY = [sys.executable, "-m", "ray.scripts.scripts"]
CHAT = {
    "messages": [{"role": "user", "content": "Hello there. " * 8}],
    "max_tokens": 24,
    "temperature": 0,
    "ignore_eos": True,
    "return_token_ids": True,
}
RESERVE = """
import os, sys
from strata.cluster.actors import Actor
from strata.cluster.joined_ray import joined_ray
from strata.settings import resolve

class Card:
    def seen(self):
        return os.environ.get("CUDA_VISIBLE_DEVICES")

with joined_ray(sys.argv[1], print) as cluster:
    import ray
    config = cluster.lay_out(resolve(["--devices", "5,7"], {}))
    lease = cluster.lease(lambda: None)
    actors = [Actor("", None, Card, num_gpus=1, **options) for options in lease.options[1:]]
    print("cards", sorted(actor.call("seen").result() for actor in actors))
    print("on", [node.address for node in lease.nodes], config.settings.devices)
    (group,) = (g for g in ray.util.placement_group_table().values() if g["state"] == "CREATED")
    print("reserved", [bundle["GPU"] for bundle in group["bundles"].values()])
"""


class Cluster:
    """Ray is told that the worker has two GPUs. No stage opens them."""

    def __init__(self, head, worker, model):
        self.head, self.worker, self.model = head, worker, model
        connect(head, worker)
        self._start(head, "head", "--num-cpus", 1, "--num-gpus", 0, "--temp-dir", head.folder / "r")
        shutil.copytree(head.folder / ".ray", worker.folder / ".ray")
        self._start(worker, "worker", head.address, "--num-cpus", 2, "--num-gpus", 2)

    def _start(self, host, role, *flags):
        host.env["TMPDIR"] = str(host.folder)
        node = host.start("ray", ROOT / "deploy/node.sh", role, host.address, *flags)
        host.wait_for_log("ray", node, "--block")

    def submit(self, name, *flags):
        """The model is named from the submitter's folder, which is not the job's."""
        words = [self.model.name, *flags, "--submission-id", name]
        return self.head.start(name, ROOT / "deploy/submit.sh", *words, cwd=self.model.parent)

    @contextmanager
    def serving(self, name, *flags):
        job = self.submit(name, *flags, "--dtype", "float32", "--prefill", 32, "--api-key", KEY)
        self.head.wait_for_log(name, job, f"Ready: serving {self.model.name} at {URL}")
        yield job
        assert self.head.start("stop", *RAY, "job", "stop", "--address", JOBS, name).wait(120) == 0
        assert job.wait(60) == 0
        log = self.head.log(name)
        assert "was stopped" in log and "Traceback" not in log and KEY not in log
        assert wait_until(lambda: not self._left()), self._left()

    def _left(self):
        """Return the processes and the folders of a job."""
        marks, left = ("StageActor", "DriverActor", "Keeper", "sweeper.py", "strata serve"), []
        for host in (self.head, self.worker):
            left += [line for line in host.command_lines() if any(m in line for m in marks)]
            left += host.folder.glob("strata-*")
        return left

    def open(self, path, body=None):
        return self.head.open(URL + path, body, {"Authorization": f"Bearer {KEY}"})

    def ask(self, path, body=None):
        with self.open(path, body) as response:
            return json.load(response)

    def chat(self):
        return self.ask("/v1/chat/completions", CHAT)["choices"][0]["token_ids"]


@pytest.fixture(scope="module")
def cluster(random_checkpoint):
    with (
        tempfile.TemporaryDirectory(prefix="c", dir="/tmp") as folder,  # short, for its sockets
        closing(Host("10.77.0.1", Path(folder, "h"))) as head,
        closing(Host("10.77.0.2", Path(folder, "w"))) as worker,
    ):
        yield Cluster(head, worker, random_checkpoint("qwen3_5_moe"))


def test_the_job_server_needs_the_token(cluster):
    token = cluster.head.folder / ".ray/auth_token"
    assert stat.S_IMODE(token.stat().st_mode) == 0o600
    for secret, status in ((None, 401), ("wrong", 403), (token.read_text().strip(), 200)):
        headers = {"Authorization": f"Bearer {secret}"} if secret else {}
        with cluster.head.open(f"{JOBS}/api/jobs/", headers=headers) as response:
            assert response.status == status


def test_too_few_gpus_end_the_job_with_a_message(cluster):
    assert cluster.submit("three", "--devices", "0,1,2").wait(120) == 1
    assert (
        "error: the stages need 3 GPU(s) and 3 CPU(s). Free in the Ray cluster: "
        "2 of 2 GPU(s) and 2 of 2 CPU(s) on 10.77.0.2; 0 of 0 GPU(s) and 1 of 1 CPU(s) on 10.77.0.1"
    ) in cluster.head.log("three")


def test_each_stage_gets_a_reserved_card_of_its_own(cluster):
    head = cluster.head
    head.start("reserve", sys.executable, "-c", RESERVE, f"{head.address}:6379").wait(120)
    assert head.log("reserve").splitlines()[-3:] == [
        "cards ['0', '1']",
        "on ['10.77.0.2'] ('cuda:0', 'cuda:1')",
        "reserved [1.0, 1.0]",
    ]


def test_two_nodes_answer_as_one_does_and_recover_from_a_cut(cluster, tmp_path):
    head, worker = cluster.head, cluster.worker
    with cluster.serving("one", "--devices", "cpu"):
        tokens = cluster.chat()
        assert [stage["address"] for stage in cluster.ask("/v1/stages")["stages"]] == [head.address]
    log = head.log("one")
    assert f"argv: strata serve {cluster.model} --devices cpu" in log and "effective config" in log
    uploads = head.folder / "r/session_latest/runtime_resources/py_modules_files"
    assert list(uploads.glob("*/stages/__pycache__/runner.*")), "the stage ran other code"
    assert len(tokens) == CHAT["max_tokens"] and len(set(tokens)) > 3

    (tmp_path / "my config.toml").write_text('devices = ["cpu", "cpu"]\nnodes = 2')
    with cluster.serving("two", "--config", tmp_path / "my config.toml") as job:
        assert cluster.chat() == tokens
        stages = {stage["address"]: stage for stage in cluster.ask("/v1/stages")["stages"]}
        assert stages.keys() == {head.address, worker.address}
        far = psutil.Process(stages[worker.address]["pid"])
        assert far in worker.processes() and far.nice() == psutil.Process().nice()

        endpoint = stages[worker.address]["link"]
        assert not head.call(knock, endpoint)
        assert not head.call(knock, endpoint, zmq.curve_keypair()[0])
        assert cluster.chat() == tokens

        with cluster.open("/v1/chat/completions", CHAT | {"max_tokens": 1500, "stream": True}) as s:
            s.readline()
            worker.ip("link set wire down")
            events = [line for line in s if line.startswith(b"data: {")]
        message = json.loads(events[-1].removeprefix(b"data: "))["error"]["message"]
        assert worker.address in message and "down" in message
        with cluster.open("/health") as health:
            assert health.status == 503
        worker.ip("link set wire up")
        head.wait_for_log("two", job, "Serving again")
        assert cluster.chat() == tokens
        assert cluster.ask("/v1/stages")["restarts"] == 1 and far not in worker.processes()
