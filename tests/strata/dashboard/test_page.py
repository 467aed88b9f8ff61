"""The page in headless Chromium: on a live two-stage engine, and on a simulated one."""

import json
import re
import urllib.request

import psutil
import pytest

from strata.server.app import make_loading_app
from strata.server.listener import bind, listening_aside
from tests.support.browser import chromium
from tests.support.engine import launch, serve, wait_until
from tests.support.pipeline import Pipeline
from tests.support.scripted import DIE, HANG

expect = pytest.importorskip("playwright.sync_api").expect

KEY = "sesame"
MARKUP = "<img src=x onerror=alert(1)><b>zanzibar</b>"
# Counts a canvas's pixels that are near a colour, which is given as one of the theme's or as RGB.
PIXELS = """([selector, colour]) => {
  const canvas = document.querySelector(selector);
  const hex = getComputedStyle(canvas).getPropertyValue(colour);
  const rgb = hex ? [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16)) : colour;
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const isNear = (at) => rgb.every((value, band) => Math.abs(data[at + band] - value) < 8);
  return data.filter((_, at) => at % 4 == 0 && isNear(at)).length;
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Fails the test on a script error, a dialog, a breach of the policy or another host."""
    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        page, faults, hosts = context.new_page(), [], set()
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
        yield page
    assert not faults and len(hosts) == 1


@pytest.fixture(scope="module")
def engine(browser, random_checkpoint):
    flags = ["--devices", "cpu,cpu", "--dtype", "float32", "--max-context", 512, "--prefill", 32]
    flags += ["--spec", 3, "--spec-policy", "always", "--pipeline-windows", 3, "--batch", 2]
    flags += ["--api-key", KEY, "--model-name", "<i>tiny</i>", "--sampling", "temperature=0"]
    with serve(random_checkpoint("qwen3_5_moe"), *flags) as engine:
        yield engine


def read(engine, path, body=None):
    data = body and json.dumps(body).encode()
    request = urllib.request.Request(engine.url + path, data, {"x-api-key": KEY})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return response.read().decode()


def enter(page, field, text):
    page.fill(field, text)
    page.press(field, "Enter")


def pixels(page, canvas, colour):
    return page.evaluate(PIXELS, [canvas, colour])


def test_a_live_engine_from_the_key_to_a_dead_stage_and_back(page, engine):
    page.goto(engine.url)
    enter(page, "#key", "wrong")
    expect(page.locator("#key-note")).to_contain_text("refused")
    enter(page, "#key", KEY)
    expect(page.locator(".stage .badge")).to_have_text(["serving", "serving"])
    expect(page.locator("#model")).to_have_text("<i>tiny</i>")
    expect(page.locator("#argv .changed")).to_have_text("--pipeline-windows 3")
    expect(page.locator("#settings .changed")).to_contain_text("3 → 2argvabove the maximum 2")

    # Every draft holds in a reply that the lookup can copy, and few do in a random model's own.
    forced = {"prompt": [7] * 70, "max_tokens": 24, "temperature": 0, "logit_bias": {7: 100}}
    for body in {"prompt": MARKUP, "max_tokens": 8, "ignore_eos": True}, forced:
        read(engine, "/v1/completions", body)
    expect(page.locator("#slots")).to_contain_text("0 of 2")
    page.click("#zoom-out")
    expect(page.locator("#timeline-note")).to_contain_text("guessed")
    for kind in "prompt", "verified", "guessed":
        assert pixels(page, "#timeline canvas", f"--{kind}")
    expect(page.locator("#speed dd")).to_have_text([re.compile(r"[1-9]")] * 2)
    with page.expect_download() as saving:
        page.click("#save")
    events = json.loads(saving.value.path().read_text())["traceEvents"]
    assert {"prompt", "verified", "guessed", "discarded"} <= {event["name"] for event in events}

    enter(page, "#chat textarea", MARKUP)
    expect(page.locator(".turn.user")).to_have_text(MARKUP)
    expect(page.locator(".answer")).not_to_be_empty()
    page.click("#clear")
    shown = [read(engine, path) for path in ("/v1/status", "/v1/trace", "/metrics", "/v1/config")]
    with launch("status", "--url", engine.url, env={"STRATA_API_KEY": KEY}) as command:
        assert command.wait_for_exit() == 0 and "stage 1: serving" in command.log
    shown += [command.log, page.content()]
    assert not any(secret in text for text in shown for secret in ("zanzibar", KEY))

    psutil.Process(json.loads(shown[0])["stages"][1]["pid"]).kill()
    expect(page.locator(".stage .badge")).to_have_text(["restarting", "dead"])
    expect(page.locator("#banner")).to_contain_text("stage 1 (cpu) was lost")
    expect(page.locator("#state")).to_have_text("serving, after 1 restart")
    expect(page.locator("#timeline-note")).to_contain_text("No windows yet")


def test_markup_stays_text_in_both_directions_and_the_chat_goes_on_after_faults(page, server):
    page.goto(server.url)
    for script, last in ([DIE], "stage 1 was lost"), (server.say(MARKUP), MARKUP):
        server.engine.script = script
        enter(page, "#chat textarea", MARKUP)
        expect(page.locator(".turn").last).to_contain_text(last)
        expect(page.locator("#chat form button")).to_have_text("Send")
    assert page.locator("#turns img, #turns b").count() == 0
    server.engine.script = [HANG]
    enter(page, "#chat textarea", "again")
    assert wait_until(lambda: server.engine.running == 1)
    assert server.prompt().count(MARKUP) == 2  # the turn that failed is left out
    page.click("text=Stop")
    server.engine.wait_until_running(0)


def test_the_timeline_explains_a_window_and_holds_still_while_paused(page, server):
    server.engine.work(500, 1)
    page.goto(server.url)
    note = page.locator("#timeline-note")
    expect(note).to_contain_text("in view: 1 prompt. Stages overlap for 0%")
    page.hover("#timeline canvas", position={"x": 200, "y": 10})
    expect(page.locator("#tip")).to_contain_text("Window 1: prompt\n500 rows of 1 slot")
    page.click("#pause")
    server.engine.work()
    expect(page.locator("#acceptance dd").first).to_contain_text("%")
    expect(note).to_contain_text("in view: 1 prompt.")
    page.click("#pause")
    expect(note).to_contain_text("discarded")


def test_the_heat_map_follows_a_real_cache_in_each_theme_and_width(page, server, random_checkpoint):
    pipeline = Pipeline(random_checkpoint("qwen3_5_moe"), cache_share=0.5)

    def use_cache(start):
        pipeline.verdict(pipeline.segment([5 + start], start))
        cache = pipeline.runners[0].describe()["expert_cache"]
        server.engine.accounts[0]["expert_cache"] = cache
        hits, misses = (sum(each[n] for each in cache["layers"]) for n in ("hits", "fetches"))
        expect(page.locator(".maps b")).to_have_text(f"Stage 0: {hits / (hits + misses):.1%} hits")

    server.engine.work()
    page.goto(server.url)
    expect(page.locator("#experts")).to_contain_text("Not in use")
    for start in range(2):
        use_cache(start)
    heat_map = page.locator(".maps canvas")
    heat_map.hover(position={"x": heat_map.bounding_box()["width"] - 5, "y": 5})
    expect(page.locator("#tip")).to_contain_text(re.compile(r"Layer 0, .*\s.* of 3 uses hit"))
    for scheme, width, blue in ("light", 800, [47, 107, 220]), ("dark", 340, [91, 147, 247]):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 700})
        assert wait_until(lambda blue=blue: pixels(page, "#timeline canvas", blue))
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_the_page_says_when_the_model_loads_and_when_the_server_is_gone(page):
    with bind("127.0.0.1", 0) as listener, listening_aside(make_loading_app(), listener):
        page.goto(f"http://127.0.0.1:{listener.getsockname()[1]}")
        expect(page.locator("#banner")).to_contain_text("the model is loading")
    expect(page.locator("#state")).to_have_text("offline")
