"""`strata status`."""

import json
import re

import pytest

from strata.server.app import make_loading_app
from strata.server.listener import bind, listening_aside
from tests.support.cli import strata


def test_it_shows_every_panel(start):
    server = start("--pipeline-windows", "3", "--devices", "0,1", "--model-name", "[/red]x")
    layers = [
        {"layer": n, "slots": 2, "hits": n, "fetches": 4 - n, "cpu_misses": 0} for n in (1, 3)
    ]
    cache = {"slots": 4, "home": "pinned", "pcie_share": 1, "layers": layers}
    server.engine.accounts[0]["expert_cache"] = cache
    last = server.engine.work(600, 20)
    code, out, _ = strata("status", "--url", f"{server.url}/v1/")
    assert code == 0
    for expected in (
        "stage 1: serving, 75% busy; cuda:0 (a simulated card) on node1, layers 24-47",
        "weights 4.00 GiB, workspace 1.00 GiB",
        "expert cache: 4 slots, 50% hits; by layer: 25 75",
        "slots: 0 of 4 in use, 0 waiting",
        f"prompt {600 / last.prompt_seconds:,.1f} tokens/s",
        f"{last.accepted_tokens / last.drafted_tokens:.0%} of drafts accepted",
        "2 (asked 3: above the maximum 2)",
        "[/red]x",
    ):
        assert expected in out
    assert re.search(r"stage 0 +\.*Pp+Pp+\.+V.*G.*\n +stage 1 +\.+Pp+P", out)


def test_a_dead_stage_is_named_and_ends_it_with_1(server):
    server.engine.failure = "stage 1 (cuda:0) was lost"
    code, out, _ = strata("status", "--url", server.url)
    assert code == 1 and "not serving: stage 1 (cuda:0) was lost" in out and "stage 1: dead" in out


def test_json_with_a_key(start):
    server = start("--api-key", "sesame")
    code, _, err = strata("status", "--url", server.url)
    assert code == 1 and "give --api-key" in err
    code, out, _ = strata("status", "--url", server.url, "--api-key", "sesame", "--json")
    body = json.loads(out)
    assert (code, len(body["stages"]), "sesame" in out) == (0, 2, False)
    assert body["config"] == server.engine.config.to_json()


@pytest.mark.parametrize("url", ["127.0.0.1:8080", "ftp://127.0.0.1", "http://[", "http://", ""])
def test_a_bad_url_gets_an_example(url):
    code, _, err = strata("status", "--url", url)
    assert code == 2 and "such as http://127.0.0.1:8080" in err


def test_a_server_that_is_loading_or_gone_is_one_line():
    with bind("127.0.0.1", 0) as listener, listening_aside(make_loading_app(), listener):
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        loading = strata("status", "--url", url)
    assert loading == (1, "", f"error: {url}/v1/status answered 503: the model is loading\n")
    code, _, err = strata("status", "--url", url)
    assert code == 1 and err.startswith(f"error: no answer from {url}") and err.count("\n") == 1
