"""Tools, thinking and schemas in chat completions, through the official client."""

import json

import openai
import pytest
from openai.types.chat import ChatCompletion

from tests.support.scripted import HANG
from tests.support.text import TURN_END
from tests.support.tools import EDIT, spell, tool_model

USER = {"role": "user", "content": "Hello"}
HELLO = {"model": "any", "messages": [USER]}
ASK = {**HELLO, "tools": [{"type": "function", "function": {"name": "edit", "parameters": EDIT}}]}
CALL = ("edit", {"text": "    if x:\n        y()\n"})
JSON = {"response_format": {"type": "json_object"}}


def calls_of(choice):
    calls = choice.message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


@pytest.mark.parametrize("style", ["tagged", "json", "list"])
def test_pitfall_3_a_parsed_call_renders_as_it_was_generated(start, tmp_path, style):
    server = start(text=tool_model(tmp_path, style), context=999)
    client = server.client(openai, "/v1")
    server.say(spell(CALL, style=style))
    (choice,) = ChatCompletion.model_validate(
        client.chat.completions.create(**ASK).to_dict()
    ).choices
    assert (calls_of(choice), choice.message.content) == ([CALL], None)
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "done"}
    client.chat.completions.create(**ASK | {"messages": [USER, choice.message, result]})
    assert spell(CALL, style=style) + "<|im_end|>" in server.prompt()


@pytest.mark.parametrize("window", [1, 2, 4, 4096])
def test_pitfall_5_calls_flow_in_fragments(agent, gpt, window):
    long = ("edit", {"text": 'x"🦩\n' * 290, "n": 5})
    agent.say("Sure.\n\n" + spell(long, CALL))
    agent.engine.window = window
    chunks = list(gpt.chat.completions.create(**ASK, stream=True))
    fragments = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    joined = ["".join(f.function.arguments for f in fragments if f.index == i) for i in (0, 1)]
    assert list(map(json.loads, joined)) == [long[1], CALL[1]]
    assert len(fragments) > 800 / window
    assert len({fragment.id for fragment in fragments} - {None}) == 2
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Sure."
    assert chunks[-1].choices[0].finish_reason == "tool_calls"
    (cut,) = gpt.chat.completions.create(**ASK, max_tokens=200).choices
    assert cut.finish_reason == "length"
    assert joined[0].startswith(cut.message.tool_calls[0].function.arguments)


@pytest.mark.parametrize("after", ["", "\n</think>\n\n"])
def test_pitfall_6_a_call_inside_the_thinking_is_delivered(agent, gpt, after):
    agent.say(f"I use <tool_call> now.\n{spell(CALL)}{after}")
    (choice,) = gpt.chat.completions.create(**ASK, reasoning_effort="low").choices
    assert (choice.message.reasoning_content, calls_of(choice)) == (
        "I use <tool_call> now.",
        [CALL],
    )
    assert choice.finish_reason == "tool_calls"


def test_without_parallel_calls_the_first_ends_the_reply(agent, gpt):
    agent.engine.script = [*agent.tokenizer.encode(spell(CALL, CALL)), HANG]
    (choice,) = gpt.chat.completions.create(**ASK, parallel_tool_calls=False).choices
    assert (calls_of(choice), choice.finish_reason) == ([CALL], "tool_calls")


def test_tool_choice_none_bans_calls_and_keeps_the_prompt(agent, gpt):
    for mode in ("auto", "none"):
        gpt.chat.completions.create(**ASK, tool_choice=mode)
    auto, none = agent.engine.jobs
    assert (none.prompt, auto.grammar) == (auto.prompt, None)
    assert none.sampling.logit_bias == ((agent.tokenizer.token_named("<tool_call>"), -100),)


def test_a_broken_call_in_the_history_passes(agent, gpt):
    call = {"id": "a", "type": "function", "function": {"name": "edit", "arguments": '{"text": "a'}}
    gpt.chat.completions.create(**ASK | {"messages": [{"role": "assistant", "tool_calls": [call]}]})
    assert '{"text": "a' in agent.prompt()


@pytest.mark.parametrize(
    ("fields", "level", "thinks"),
    [
        ({"reasoning_effort": "high"}, "xhigh", True),
        ({"reasoning_effort": "none"}, "", False),
        ({"reasoning": {"effort": "minimal"}}, "low", True),
        ({"reasoning": {"effort": "medium", "enabled": False}}, "medium", False),
        ({"thinking": {"type": "enabled"}}, "", True),
        ({"enable_thinking": True}, "", True),
        ({"enable_thinking": True, "chat_template_kwargs": {"enable_thinking": False}}, "", False),
    ],
)
def test_every_spelling_of_effort_reaches_the_template(agent, fields, level, thinks):
    assert agent.ask("/v1/chat/completions", HELLO | fields)[0] == 200
    assert agent.prompt().startswith(level + "<|im_start|>")
    assert agent.prompt().endswith("<think>\n") == thinks


@pytest.mark.parametrize("window", [1, 3, 4])
def test_a_second_job_answers_once_the_budget_is_spent(agent, gpt, window):
    answer = agent.say('{"a": 1}')
    agent.engine.next_scripts, agent.engine.window = [answer], window
    agent.engine.script = [*agent.tokenizer.encode("x" * 12), HANG]
    thinking = {"enable_thinking": True, "thinking_budget": 4}
    reply = gpt.chat.completions.create(**HELLO, **JSON, max_tokens=50, extra_body=thinking)
    message, (first, second) = reply.choices[0].message, agent.engine.jobs
    assert (message.reasoning_content, message.content) == ("xxxx", '{"a": 1}')
    assert agent.prompt(1) == agent.prompt(0) + "xxxx\n</think>\n\n"
    assert len(second.prompt) + second.max_tokens == len(first.prompt) + 50
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        len(first.prompt),
        4 + len(answer),
    )
    assert reply.usage.completion_tokens_details.reasoning_tokens == 4


def test_thinking_within_its_budget_takes_one_job(agent, gpt):
    agent.say("x</think>xxxxxxxx")
    reply = gpt.chat.completions.create(
        **HELLO, extra_body={"reasoning": {"effort": "low", "max_tokens": 4}}
    )
    assert (reply.choices[0].message.content, len(agent.engine.jobs)) == ("xxxxxxxx", 1)


def test_a_reply_that_stops_short_of_its_grammar_is_an_error(agent, gpt):
    assert agent.say('{"a": ')[-1] == TURN_END
    with pytest.raises(openai.InternalServerError, match="before it met its schema"):
        gpt.chat.completions.create(**HELLO, **JSON)
    with pytest.raises(openai.APIError, match="before it met its schema"):
        list(gpt.chat.completions.create(**HELLO, **JSON, stream=True))
    reply = gpt.chat.completions.create(**HELLO, **JSON, max_tokens=2)
    assert reply.choices[0].finish_reason == "length"
