"""The Responses API, through the official client."""

import json

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from strata.server import exchange
from tests.support.scripted import DIE, HANG
from tests.support.tools import EDIT, spell

HELLO = {"model": "any", "input": "Hello"}
FUNCTION = {"type": "function", "name": "edit", "parameters": EDIT, "strict": False}
CALL = ("edit", {"text": "  a long line\n", "n": 5})
EVENT = TypeAdapter(ResponseStreamEvent)


def create(gpt, stream, **request):
    if not stream:
        return Response.model_validate(gpt.responses.create(**HELLO | request).to_dict())
    raw = gpt.responses.create(**HELLO | request, stream=True)
    events = [EVENT.validate_python(event.to_dict()) for event in raw]
    reply = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].type == f"response.{reply.status}"
    assert [e.item for e in events if e.type == "response.output_item.done"] == reply.output
    for item in reply.output:
        own = [e for e in events if e.type.endswith(".delta") and e.item_id == item.id]
        whole = getattr(item, "arguments", None) or getattr(item, "input", None)
        assert "".join(event.delta for event in own) == (whole or item.content[0].text)
    return reply


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_round_trip(agent, gpt, stream):
    tokens = agent.say(f"Hm\n</think>\n\nSure.\n\n{spell(CALL)}")
    agent.engine.totals = {"cached_tokens": 5}
    reply = create(gpt, stream, tools=[FUNCTION], reasoning={"effort": "low"})
    thought, _, call = reply.output
    assert (thought.content[0].text, reply.output_text) == ("Hm", "Sure.")
    assert (call.name, json.loads(call.arguments)) == CALL
    assert (reply.usage.input_tokens_details.cached_tokens, reply.usage.output_tokens) == (
        5,
        len(tokens),
    )
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "done"}
    create(gpt, stream, input=[{"role": "user", "content": "Hello"}, *reply.output, result])
    assert f"assistant\nHmSure.{spell(CALL)}<|im_end|>\n<|im_start|>tool\ndone" in agent.prompt()


@pytest.mark.parametrize("stream", [False, True])
def test_pitfall_17_codex_s_roles_and_tools(agent, gpt, stream):
    agent.say(spell(("mcp__edit", {"text": "a"}), ("patch", {"input": "*** Begin\n"})))
    said = ("developer", "Early"), ("user", "Hello"), ("developer", "Late")
    reply = create(
        gpt,
        stream,
        instructions="Rules",
        input=[
            {"type": "message", "role": r, "content": [{"type": "input_text", "text": t}]}
            for r, t in said
        ],
        tools=[
            FUNCTION,
            {"type": "web_search"},
            {"type": "namespace", "name": "mcp", "description": "More", "tools": [FUNCTION]},
            {"type": "custom", "name": "patch"},
        ],
        store=False,
        include=["reasoning.encrypted_content"],
        prompt_cache_key="a",
        reasoning={"summary": "auto"},
        extra_body={"client_metadata": {"a": "b"}},
    )
    assert agent.prompt().startswith(
        "[edit][mcp__edit][patch]<|im_start|>system\nRules\n\nEarly<|im_end|>\n"
        "<|im_start|>user\nHello<|im_end|>\n<|im_start|>user\nLate<|im_end|>"
    )
    function, custom = reply.output
    assert (reply.status, function.namespace, function.name) == ("completed", "mcp", "edit")
    assert (custom.type, custom.input) == ("custom_tool_call", "*** Begin\n")


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_is_cut_off_is_incomplete(agent, gpt, stream):
    agent.say("Hello there")
    reply = create(gpt, stream, max_output_tokens=1)
    assert (reply.output_text, reply.incomplete_details.reason) == ("Hello", "max_output_tokens")


def test_pitfall_18_real_events_fill_a_silence(agent, gpt, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.01)
    agent.engine.script = [HANG]
    with gpt.responses.create(**HELLO, stream=True) as events:
        kinds = [next(events).type for _ in range(4)]
    assert kinds == ["response.created", *["response.in_progress"] * 3]


def test_a_lost_stage_fails_the_response(agent, gpt):
    agent.engine.script = [DIE]
    assert create(gpt, stream=True).error.message == "stage 1 was lost"


def test_what_cannot_be_honoured_is_refused_by_name(agent):
    for field, value in [
        ("previous_response_id", "resp_1"),
        ("background", True),
        ("truncation", "auto"),
        ("include", ["message.output_text.logprobs"]),
        ("tools", [{"type": "local_shell"}]),
        ("input", [{"type": "item_reference", "id": "a"}]),
        ("text", {"format": {"type": "json_schema"}}),
    ]:
        status, reply = agent.ask("/v1/responses", HELLO | {field: value})
        assert (status, reply["error"]["param"].split(".")[0]) == (400, field)
