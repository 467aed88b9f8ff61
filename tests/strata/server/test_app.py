"""Routes, guards, limits and clients that leave."""

import threading

import pytest

from strata.server import door, exchange
from strata.server.body import MAX_BODY_BYTES
from tests.support.scripted import HANG

PLAIN = {"prompt": [5]}


def test_health_follows_the_engine(server):
    assert server.ask("/health") == (200, {"status": "ok"})
    server.engine.failure = "stage 0 was lost"
    for status, reply in (
        server.ask("/health"),
        server.ask("/v1/completions", PLAIN | {"stream": True}),
    ):
        assert (status, reply["error"]["message"]) == (503, "stage 0 was lost")


def test_config_and_stages_are_the_engine_s(server):
    assert server.ask("/v1/config") == (200, server.engine.config.to_json())
    assert server.ask("/v1/stages") == (200, {"stages": [{"index": 0}]})


@pytest.mark.parametrize(("path", "status"), [("/v1/nothing", 404), ("/v1/completions", 405)])
def test_routing_errors_are_json(server, path, status):
    code, reply = server.ask(path)
    assert (code, reply["error"]["type"]) == (status, "invalid_request_error")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("script", [[HANG], [5, 6, HANG]], ids=["in prefill", "in decode"])
def test_pitfall_13_a_client_that_leaves_cancels_its_jobs(server, script, n, stream):
    server.engine.script = script
    connection = server.send("/v1/completions", {**PLAIN, "n": n, "stream": stream})
    server.engine.wait_until_running(n)
    connection.close()
    server.engine.wait_until_running(0)
    assert len(server.engine.jobs) == n


def test_pitfall_18_headers_and_keep_alives_come_before_the_first_token(server, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.01)
    server.engine.script = [HANG]
    response = server.send("/v1/completions", {**PLAIN, "stream": True}).getresponse()
    assert response.headers["Content-Type"] == "text/event-stream"
    assert [response.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2


def test_a_slow_prompt_stalls_no_other_request(server, monkeypatch):
    entered, release = threading.Event(), threading.Event()

    def encode(text, add_bos):
        entered.set()
        release.wait(60)
        return [5]

    monkeypatch.setattr(server.tokenizer, "encode", encode)
    slow = server.send("/v1/completions", {"prompt": "long"})
    assert entered.wait(30)
    assert server.ask("/v1/completions", PLAIN)[0] == 200
    release.set()
    assert slow.getresponse().status == 200


def test_a_full_queue_refuses_until_a_client_leaves(server, monkeypatch):
    monkeypatch.setattr(door, "MAX_OPEN_REQUESTS", 1)
    server.engine.script = [5, HANG]
    first = server.send("/v1/completions", PLAIN)
    server.engine.wait_until_running(1)
    response = server.send("/v1/completions", PLAIN).getresponse()
    assert (response.status, response.headers["Retry-After"]) == (429, "1")
    first.close()
    server.engine.wait_until_running(0)
    assert server.ask("/v1/completions", {**PLAIN, "max_tokens": 1})[0] == 200


def test_a_large_body_is_refused(server):
    body = b" " * (MAX_BODY_BYTES + 1)
    assert server.ask("/v1/completions", body)[0] == 413
    assert server.ask("/v1/completions", iter([body]))[0] == 413  # chunked: no length is stated


def test_a_body_that_belies_its_encoding_is_refused(server):
    assert server.ask("/v1/completions", PLAIN, {"Content-Encoding": "gzip"})[0] == 400


def test_a_client_that_leaves_halfway_through_its_body_is_no_fault(server, caplog):
    server.send("/v1/completions", b"{", {"Content-Length": "100"}).close()
    assert server.ask("/v1/completions", PLAIN)[0] == 200
    assert not caplog.records


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1234"}, 200),
        ({"Host": "[::1]:1234"}, 200),
        ({"Origin": "http://localhost:3000"}, 200),
        ({"Host": "localhost.example.test"}, 403),
        ({"Host": "[broken"}, 403),
        ({"Origin": "https://example.test"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin_are_checked(server, headers, status):
    assert server.ask("/v1/completions", PLAIN, headers)[0] == status


def test_the_api_key_guards_all_but_health(start):
    server = start("--api-key", "sesame")
    assert server.ask("/health")[0] == 200
    for headers in {}, {"Authorization": "Bearer é"}, {"Authorization": "sesame"}:
        status, reply = server.ask("/v1/config", headers=headers)
        assert (status, reply["error"]["type"]) == (401, "authentication_error")
    for headers in {"Authorization": "Bearer sesame"}, {"x-api-key": "sesame"}:
        status, reply = server.ask("/v1/config", headers=headers)
        assert status == 200
        assert "sesame" not in str(reply)


def test_the_api_key_is_in_no_error(start):
    server, headers = start("--api-key", "sesame"), {"x-api-key": "sesame"}
    replies = [server.ask("/v1/completions", {**PLAIN, "sesame": 1}, headers)]
    server.engine.failure = "stage 0 (--api-key sesame) was lost"
    replies += [server.ask("/health"), server.ask("/v1/messages", {}, headers)]
    assert [status for status, _ in replies] == [400, 503, 503]
    assert "sesame" not in str(replies)


def test_a_malformed_key_header_is_not_logged(start, caplog):
    connection = start("--api-key", "sesame").send("/v1/models", None, {"x-api-key": "sesame\x01"})
    assert connection.getresponse().status == 400
    assert "sesame" not in caplog.text
