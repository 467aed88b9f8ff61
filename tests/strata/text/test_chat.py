"""Conversations, on the published templates."""

import pytest

from strata.text.chat import Call, Chat, Turn, render_chat
from strata.text.template import ChatTemplate
from strata.text.tools import CallStyle, Tool
from tests.support.tools import LIST_TEMPLATE, spell

HELLO = Turn("user", ["Hello"])


@pytest.fixture(scope="module")
def template(shared):
    return ChatTemplate((shared / "models/Qwen3.8-Flash-Next/chat_template.jinja").read_text(), {})


@pytest.mark.parametrize(
    ("effort", "sign"),
    [
        ("none", "</think>"),
        *((effort, "set to low") for effort in ("minimal", "low")),
        *((effort, "set to xhigh") for effort in ("high", "xhigh", "max")),
    ],
)
def test_effort_becomes_a_level_that_the_template_takes(template, effort, sign):
    for chat in Chat([HELLO], effort=effort), Chat([HELLO], {"reasoning_effort": effort}):
        assert sign in render_chat(chat, template)


def test_results_follow_the_order_of_their_calls(template):
    calls = [Call("a", "f", {"x": [1]}), Call("b", "f", {"x": " y\n"})]
    results = [Turn("tool", [f"result {name}"], call_id=name) for name in "ba"]
    chat = Chat([HELLO, Turn("assistant", calls=calls), *results], tools=[Tool("f")])
    text = render_chat(chat, template)
    assert template.call_style is CallStyle.TAGGED
    assert spell(("f", {"x": [1]}), ("f", {"x": " y\n"})) in text
    assert text.index("result a") < text.index("result b")


def test_a_template_that_writes_no_calls_gets_them_as_text():
    chat = Chat([Turn("assistant", calls=[Call("a", "f", {"x": "é"})])])
    text = render_chat(chat, ChatTemplate(LIST_TEMPLATE, {}))
    assert text == spell(("f", {"x": "é"}), style="list") + "<|im_end|>"
