"""Anthropic's API, through the official client."""

import json

import anthropic
import pytest
from anthropic.types import Message

from strata.server import exchange
from tests.support.scripted import DIE, HANG
from tests.support.tools import EDIT, spell

USER = {"role": "user", "content": "Hello"}
HELLO = {"model": "any", "max_tokens": 999, "messages": [USER]}
TOOLS = [{"name": "edit", "input_schema": EDIT, "cache_control": {"type": "ephemeral"}}]
CALL = ("edit", {"text": "  a long line\n", "n": 5})


def create(claude, stream, **request):
    if not stream:
        return Message.model_validate(claude.messages.create(**HELLO | request).to_dict())
    with claude.messages.stream(**HELLO | request) as events:
        return events.get_final_message()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_tool_round_trip(agent, claude, stream, display):
    tokens = agent.say(f"Hm\n</think>\n\nSure.\n\n{spell(CALL, CALL)}")
    agent.engine.totals = {"cached_tokens": 5}
    request = {"tools": TOOLS, "thinking": {"type": "adaptive", "display": display}}
    reply = create(claude, stream, **request)
    thought, text, *uses = reply.content
    assert (thought.thinking, text.text) == ("Hm" if display == "summarized" else "", "Sure.")
    assert ([(use.name, use.input) for use in uses], reply.stop_reason) == ([CALL] * 2, "tool_use")
    usage = reply.usage
    assert (usage.cache_read_input_tokens, usage.output_tokens) == (5, len(tokens))
    counted = claude.messages.count_tokens(model="any", messages=[USER], **request)
    assert usage.input_tokens + 5 == counted.input_tokens == len(agent.engine.jobs[0].prompt)
    results = [
        {"type": "tool_result", "tool_use_id": uses[1].id, "content": "two", "is_error": True},
        {
            "type": "tool_result",
            "tool_use_id": uses[0].id,
            "content": [{"type": "text", "text": "one"}],
        },
        {"type": "text", "text": "Go on"},
    ]
    history = [
        USER,
        {"role": "assistant", "content": reply.content},
        {"role": "user", "content": results},
    ]
    create(claude, stream, **request, messages=history)
    turns = [turn.removesuffix("<|im_end|>\n") for turn in agent.prompt().split("<|im_start|>")]
    assert turns[2] == "assistant\nHmSure." + spell(CALL) * 2
    assert turns[3:6] == ["tool\none", "tool\nError: two", "user\nGo on"]


@pytest.mark.parametrize("stream", [False, True])
def test_the_ways_to_end(agent, claude, stream):
    agent.say("Hello there")
    requests = {}, {"max_tokens": 1}, {"stop_sequences": ["x", "the"]}
    replies = [create(claude, stream, **request) for request in requests]
    assert [(r.content[0].text, r.stop_reason, r.stop_sequence) for r in replies] == [
        ("Hello there", "end_turn", None),
        ("Hello", "max_tokens", None),
        ("Hello ", "stop_sequence", "the"),
    ]


def test_a_last_turn_by_the_assistant_is_continued(agent, claude):
    claude.messages.create(**HELLO | {"messages": [USER, {"role": "assistant", "content": "{"}]})
    assert agent.prompt().endswith(
        "Hello<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n{"
    )


def test_pitfall_12_a_long_prompt_is_refused_in_claude_code_s_words(claude):
    long = {"model": "any", "messages": [{"role": "user", "content": "x" * 5000}]}
    count = claude.messages.count_tokens(**long).input_tokens
    with pytest.raises(anthropic.BadRequestError) as refusal:
        claude.messages.create(**long, max_tokens=32000, stream=True)
    message = refusal.value.body["error"]["message"]
    assert message.startswith(f"prompt is too long: {count} tokens > 4095 maximum")


def test_pitfall_16_claude_code_keeps_its_prefix(agent):
    later = [{"role": "assistant", "content": "Hi"}, USER, {"role": "system", "content": "Late"}]
    for stamp, messages in ("a1", [USER]), ("b2", [USER, *later]):
        texts = f"x-anthropic-billing-header: cc_version=2; cch={stamp};", "x" * 2000, "More"
        body = {
            **HELLO,
            "messages": messages,
            "system": [{"type": "text", "text": text, "cache_control": {}} for text in texts],
            "tools": TOOLS,
            "metadata": {"user_id": stamp},
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "max"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        }
        assert agent.ask("/v1/messages?beta=true", body)[0] == 200
    assert agent.prompt(0).startswith("xhigh[edit]<|im_start|>system\nxx")
    assert agent.prompt(1).startswith(agent.prompt(0).removesuffix("<think>\n"))
    assert agent.prompt(1).endswith("Late<|im_end|>\n<|im_start|>assistant\n<think>\n")


def test_pitfall_18_pings_fill_a_silence(agent, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.01)
    agent.engine.script = [HANG]
    response = agent.send("/v1/messages", {**HELLO, "stream": True}).getresponse()
    lines = [response.readline() for _ in range(9)]
    assert [json.loads(line[5:])["type"] for line in lines[1::3]] == [
        "message_start",
        "ping",
        "ping",
    ]


def test_faults_have_this_api_s_shape(agent, claude):
    agent.engine.script = [5, DIE]
    with pytest.raises(anthropic.APIStatusError, match="stage 1 was lost"):
        create(claude, stream=True)
    agent.engine.failure = "restarting"
    error = {"type": "overloaded_error", "message": "restarting"}
    assert agent.ask("/v1/messages", HELLO) == (503, {"type": "error", "error": error})
    agent.engine.failure = None
    assert agent.ask("/v1/messages", HELLO | {"max_tokens": 1})[0] == 200


def test_what_cannot_be_honoured_is_refused_by_name(agent):
    for field, value in [
        ("container", "a"),
        ("tools", [{"type": "web_search_20250305", "name": "web_search"}]),
        ("tool_choice", {"type": "tool", "name": "absent"}),
        ("thinking", {"type": "between_tools"}),
        ("context_management", {"edits": [{"type": "clear_tool_uses_20250919"}]}),
        ("messages", [{"role": "user", "content": [{"type": "document"}]}]),
    ]:
        status, reply = agent.ask("/v1/messages", HELLO | {field: value})
        assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
        assert field in reply["error"]["message"]
