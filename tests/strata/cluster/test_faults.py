"""One real server on two CPU stages, harmed in turn. The last test ends it."""

import http.client
import json
import signal
from contextlib import closing, contextmanager

import psutil
import pytest

from stages.link import Sender
from stages.messages import Verdict
from strata.cluster.sweeper import is_running
from tests.support.engine import serve, wait_until
from tests.support.models import write_random_checkpoint

SHORT = {"prompt": list(range(5, 95)), "max_tokens": 6, "temperature": 0, "ignore_eos": True}
LONG = SHORT | {"max_tokens": 1900, "stream": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_random_checkpoint(tmp_path_factory.mktemp("model"), "llama")
    flags = ["--devices", "cpu,cpu", "--dtype", "float32", "--batch", 1, "--prefill", 32]
    with serve(model, *flags) as server:
        server.first_reply = complete(server)
        yield server


def complete(server):
    return server.post("/v1/completions", SHORT | {"return_token_ids": True})["choices"][0]


@contextmanager
def request(server, path, body=None):
    with closing(
        http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    ) as link:
        headers = {"Content-Type": "application/json"}
        link.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        with link.getresponse() as response:
            yield response


def health(server):
    with request(server, "/health") as response:
        return response.status, response.read().decode()


def actors(server):
    """The driver's process, and then the stages'."""
    status = server.get("/v1/stages")
    return [psutil.Process(actor["pid"]) for actor in (status["driver"], *status["stages"])]


def holds_nothing(server):
    driver = server.get("/v1/stages")["driver"]
    free = driver["waiting"], driver["free_slots"], driver["free_pages"]
    return free == (0, driver["slots"], driver["pages"])


@contextmanager
def recovering(server, cause):
    """Give the actors, of which the block harms one."""
    old, restarts = actors(server), server.get("/v1/stages")["restarts"]
    yield old
    assert wait_until(lambda: health(server)[0] == 503, 10)
    assert cause in health(server)[1]
    with request(server, "/v1/completions", SHORT) as refused:
        assert refused.status == 503
    server.wait_for_log(rf"Serving again after \d+ s \(restart {restarts + 1}\)")
    assert server.log.count(f"Restarting the engine: {cause}") == 1
    assert health(server)[0] == 200 and server.get("/v1/stages")["restarts"] == restarts + 1
    assert not any(map(is_running, old))
    running = [p for p in server.descendants() if "Actor" in "".join(p.cmdline()[:1])]
    assert set(running) == set(actors(server))
    assert len(list(server.temp.glob("strata-*/link*"))) <= 4
    assert complete(server) == server.first_reply
    assert holds_nothing(server)


def test_clients_that_leave_while_queued_in_prefill_and_in_decode_free_the_slot(server):
    before = server.get("/v1/stages")["driver"]["windows"]
    for turn in range(10):
        long_prompt = LONG | {"prompt": [5 + turn] * 1900}
        with request(server, "/v1/completions", LONG) as decoding:
            assert decoding.readline().startswith(b"data:")
            with request(server, "/v1/completions", LONG) as queued:
                assert queued.status == 200
        with request(server, "/v1/completions", long_prompt) as reading:
            assert reading.status == 200
    assert complete(server) == server.first_reply
    assert wait_until(lambda: holds_nothing(server))
    assert server.get("/v1/stages")["driver"]["windows"] - before < LONG["max_tokens"]


@pytest.mark.parametrize(("victim", "title"), [(1, "stage 0 (cpu)"), (0, "the driver")])
def test_an_actor_is_killed_while_idle(server, victim, title):
    with recovering(server, f"{title} was lost") as old:
        old[victim].kill()


@pytest.mark.parametrize(
    ("victim", "harm", "cause"),
    [
        (2, signal.SIGKILL, "stage 1 (cpu) was lost"),
        (1, signal.SIGSTOP, "stage 0 (cpu) stalled"),
    ],
)
def test_an_actor_is_harmed_in_the_middle_of_a_stream(server, victim, harm, cause):
    with recovering(server, cause) as old, request(server, "/v1/completions", LONG) as stream:
        stream.readline()
        old[victim].send_signal(harm)
        events = [line for line in stream if line.startswith(b"data: {")]
        assert cause in json.loads(events[-1].removeprefix(b"data: "))["error"]["message"]


def test_an_exception_in_the_driver_ends_open_requests(server):
    with request(server, "/v1/completions", LONG) as stream:
        stream.readline()
        _, commands, *_ = sorted(server.temp.glob("strata-*/link*"))
        with closing(Sender(f"ipc://{commands}")) as link:
            link.send(Verdict(-1, [], []))  # of a window that was never sent
            assert b"the driver: internal error" in stream.read()
    assert health(server)[0] == 503


def test_losing_ray_ends_the_launcher_and_even_a_suspended_stage(server):
    assert wait_until(lambda: health(server)[0] == 200, 60)
    actors(server)[1].suspend()
    (raylet,) = (process for process in server.descendants() if process.name() == "raylet")
    raylet.kill()
    assert server.wait_for_exit() == 1
    assert "error: Ray's raylet was lost" in server.log.splitlines()[-1]
    assert not server.descendants()
