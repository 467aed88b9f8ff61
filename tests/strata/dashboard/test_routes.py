"""/v1/status, /v1/trace, /metrics and the page's files."""

import json
from itertools import pairwise

import pytest
from prometheus_client.parser import text_string_to_metric_families

from strata.dashboard import monitor
from strata.dashboard.routes import PAGE_FILES
from tests.support.engine import wait_until
from tests.support.scripted import DIE, HANG

CACHE = {
    "slots": 3,
    "home": "pinned",
    "pcie_share": 0.5,
    "layers": [{"layer": 7, "slots": 3, "hits": 90, "fetches": 6, "cpu_misses": 4}],
}


def status(server, query=""):
    code, body = server.ask(f"/v1/status{query}")
    assert code == 200
    return body


def scrape(server):
    """Return the samples by name and label values, as Prometheus's own parser reads them."""
    families = text_string_to_metric_families(server.send("/metrics").getresponse().read().decode())
    samples = [sample for family in families for sample in family.samples]
    assert all(sample.name.startswith("strata_") for sample in samples)
    return {(sample.name[7:], *sample.labels.values()): sample.value for sample in samples}


def test_a_follower_gets_each_window_once_and_starts_anew_after_a_restart(server):
    assert status(server)["windows"] == []
    serials, seconds, query = [], {}, ""
    for _ in range(3):
        server.engine.work(max_tokens=300)
        body = status(server, query)
        serials += [window["serial"] for window in body["windows"]]
        seconds |= {second["at"]: second for second in body["history"]}
        query = f"?run={body['run']}&after={serials[-1]}"
    assert serials == list(range(1, body["driver"]["windows"] + 1))
    assert list(seconds.values()) == status(server)["history"]
    assert status(server, query)["windows"] == []
    server.engine.restart()
    server.engine.work()
    assert status(server, query)["windows"][0]["serial"] == 1


def test_what_is_kept_and_what_is_sent_are_bounded(server, monkeypatch):
    monkeypatch.setattr(monitor, "RING_WINDOWS", 30)
    monkeypatch.setattr(monitor, "MOST_WINDOWS", 10)
    for _ in range(2):
        server.engine.work(max_tokens=200)
        body = status(server)
    assert body["windows"][0]["serial"] == body["driver"]["windows"] - 9
    assert sum(event["ph"] == "X" for event in server.ask("/v1/trace")[1]["traceEvents"]) == 60


def test_the_actors_are_asked_only_for_a_viewer_and_once_for_all_pages(server, monkeypatch):
    monkeypatch.setattr(monitor, "SHARED_SECONDS", 600)
    server.ask("/v1/completions", {"prompt": [5]})
    assert server.engine.reports == 0
    viewers = [server.send("/v1/status?run=any&after=0") for _ in range(5)]
    assert {viewer.getresponse().status for viewer in viewers} == {200}
    assert server.engine.reports == 1
    server.engine.work(max_tokens=7)
    assert scrape(server)["generated_tokens_total",] == 7


@pytest.mark.parametrize(("after", "code"), [("x", 400), ("", 400), ("-1", 200), ("9" * 40, 200)])
def test_a_bad_cursor_is_no_fault(server, after, code):
    server.engine.work()
    assert server.ask(f"/v1/status?run={status(server)['run']}&after={after}")[0] == code


def test_only_the_stage_at_fault_is_dead_and_its_output_is_not_shown(start):
    server, key = start("--api-key", "sesame"), {"x-api-key": "sesame"}
    server.engine.accounts[0]["error"] = "stage 0 (cuda:0) does not answer"
    body = server.ask("/v1/status", headers=key)[1]
    assert [stage["health"] for stage in body["stages"]] == ["silent", "serving"]
    server.engine.failure = "stage 1 (cuda:0) was lost, sesame. It last wrote:\nmy diary"
    body = server.ask("/v1/status", headers=key)[1]
    assert [stage["health"] for stage in body["stages"]] == ["restarting", "dead"]
    assert "sesame" not in str(body) and "diary" not in str(body)


def test_the_page_needs_no_key_and_its_data_does(start):
    server = start("--api-key", "sesame")
    for path in "/v1/status", "/v1/trace", "/metrics", "/dashboard/../v1/status":
        assert server.ask(path)[0] == 401
    for path in PAGE_FILES:
        response = server.send(path).getresponse()
        assert response.status == 200
        assert "default-src 'self'" in response.headers["Content-Security-Policy"]
    assert server.ask("/", headers={"Host": "example.test"})[0] == 403


def test_the_trace_has_a_named_track_for_each_stage_whose_slices_do_not_cross(server):
    assert len(server.ask("/v1/trace")[1]["traceEvents"]) == 3
    server.engine.work()
    events = json.load(server.send("/v1/trace").getresponse())["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert list(tracks.values())[1] == "stage 1: cuda:0 on node1, layers 24-47"
    for track in tracks:
        slices = [event for event in events if event["ph"] == "X" and event["tid"] == track]
        assert len(slices) == status(server)["driver"]["windows"]
        assert {each["name"] for each in slices} == {"prompt", "verified", "guessed", "discarded"}
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(slices))


def test_metrics_count_the_engine_s_work(server):
    server.engine.accounts[1]["expert_cache"] = CACHE
    last = server.engine.work(600, 40)
    expected = {
        ("up",): 1,
        ("prompt_tokens_total",): 600,
        ("generated_tokens_total",): 40,
        ("held_guesses_total",): last.held_guesses,
        ("stage_busy_seconds_total", "1"): 2.5,
        ("stage_memory_bytes", "0", "weights"): 4 << 30,
        ("expert_uses_total", "7", "cpu", "1"): 4,
    }
    assert expected.items() <= scrape(server).items()
    server.engine.failure = "stage 0 (cuda:0) was lost"
    series = scrape(server)
    assert series["up",] == series["stage_up", "cuda:0", "node0", "0"] == 0
    assert ("stage_busy_seconds_total", "0") not in series


def test_metrics_count_requests_by_how_they_end(server):
    server.ask("/v1/completions", {"prompt": [5], "n": 2})
    server.engine.script = [DIE]
    server.ask("/v1/completions", {"prompt": [5]})
    server.engine.script = [5, HANG]
    leaver = server.send("/v1/completions", {"prompt": [5]})
    assert wait_until(lambda: scrape(server)["first_token_seconds_count",] == 2)
    assert scrape(server)["requests_open",] == 1
    leaver.close()
    assert wait_until(lambda: scrape(server)["requests_open",] == 0)
    series = scrape(server)
    assert [series["requests_total", end] for end in ("completed", "failed", "abandoned")] == [
        1
    ] * 3
    assert series["request_seconds_bucket", "+Inf"] == series["request_seconds_count",] == 1
