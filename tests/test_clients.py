"""The official clients against a real two-stage engine, streamed and not."""

import base64
import json

import anthropic
import openai
import pytest
from pydantic import BaseModel

from tests.support.engine import serve

pytestmark = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the weather in a city."}
QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
RESULT, ANSWER = "sunny, 21 C", "It is sunny and 21 C in Paris."
COPY = [{"role": "user", "content": "Copy this text: the quick brown fox"}]
THINKING = {"thinking": {"type": "adaptive"}}


class Verdict(BaseModel):
    sunny: bool
    windy: bool


@pytest.fixture(scope="module")
def model(shared):
    return shared / "test-models/tiny-qwen3.6"


@pytest.fixture(scope="module")
def url(model):
    flags = "--devices cpu,cpu --dtype float32 --max-context 1024 --vision cpu --api-key sesame"
    with serve(model / "hf", *flags.split()) as launcher:
        yield launcher.url


def connect(maker, url):
    direct = maker.DefaultHttpxClient(trust_env=False, verify=False)
    return maker.Client(base_url=url, api_key="sesame", max_retries=0, http_client=direct)


@pytest.fixture
def chat(url, stream):
    def ask(messages, **fields):
        fields |= {"model": "any", "messages": messages, "temperature": 0}
        if not stream:
            parses = isinstance(fields.get("response_format"), type)
            return (api.parse if parses else api.create)(**fields).choices[0]
        with api.stream(**fields) as events:
            return events.get_final_completion().choices[0]

    with connect(openai, f"{url}/v1") as client:
        api = client.chat.completions
        yield ask


@pytest.fixture
def respond(url, stream):
    def ask(items, **fields):
        fields |= {"model": "any", "input": items, "temperature": 0}
        if not stream:
            return client.responses.parse(**fields)
        with client.responses.stream(**fields) as events:
            return events.get_final_response()

    with connect(openai, f"{url}/v1") as client:
        yield ask


@pytest.fixture
def message(url, stream):
    def ask(messages, **fields):
        fields |= {"model": "any", "messages": messages, "max_tokens": 200}
        fields["extra_body"] = {"temperature": 0}
        if not stream:
            return client.messages.parse(**fields)
        with client.messages.stream(**fields) as events:
            return events.get_final_message()

    with connect(anthropic, url) as client:
        yield ask


def test_a_chat(chat, respond, message):
    reply = chat(COPY).message
    assert reply.reasoning_content == "The user wants a copy of the text."
    texts = reply.content, respond(COPY).output_text, message(COPY).content[0].text
    assert texts == ("the quick brown fox",) * 3


def test_a_tool_round_trip_in_chat(chat):
    tools = [{"type": "function", "function": WEATHER | {"parameters": CITY}}]
    choice = chat([QUESTION], tools=tools)
    (call,) = choice.message.tool_calls
    assert (call.function.arguments, choice.finish_reason) == ('{"city": "Paris"}', "tool_calls")
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    assert chat([QUESTION, choice.message, result], tools=tools).message.content == ANSWER


def test_a_tool_round_trip_in_responses(respond):
    tools = [{"type": "function", **WEATHER, "parameters": CITY}]
    thought, call = respond([QUESTION], tools=tools).output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    reply = respond([QUESTION, thought, call, result], tools=tools)
    assert reply.output_text == ANSWER
    assert reply.usage.input_tokens_details.cached_tokens > 0


def test_a_tool_round_trip_in_messages(message):
    fields = {"tools": [WEATHER | {"input_schema": CITY}], **THINKING}
    reply = message([QUESTION], **fields)
    _, use = reply.content
    assert (use.name, use.input, reply.stop_reason) == (
        "get_weather",
        {"city": "Paris"},
        "tool_use",
    )
    result = {"type": "tool_result", "tool_use_id": use.id, "content": RESULT}
    history = [
        {"role": "assistant", "content": reply.content},
        {"role": "user", "content": [result]},
    ]
    assert message([QUESTION, *history], **fields).content[-1].text == ANSWER


def test_structured_output(chat, respond, message):
    """The model has never written JSON, so only the grammar can make it."""
    assert isinstance(chat(COPY, response_format=Verdict).message.parsed, Verdict)
    assert isinstance(respond(COPY, text_format=Verdict).output_parsed, Verdict)
    assert isinstance(message(COPY, output_format=Verdict).parsed_output, Verdict)


def test_a_forced_call_after_a_thinking_budget(message):
    choices = {"properties": {"city": {"enum": ["Oslo", "Lima"]}}}
    thought, use = message(
        COPY,
        tools=[WEATHER | {"input_schema": CITY | choices}],
        tool_choice={"type": "tool", "name": "get_weather"},
        thinking={"type": "enabled", "budget_tokens": 2},
    ).content
    assert 0 < len(thought.thinking) < len("The user wants a copy")
    assert use.input in ({"city": "Oslo"}, {"city": "Lima"})


def test_an_image_gives_the_expected_reply(model, chat, respond, message):
    prompts = json.loads((model / "expected.json").read_text())["prompts"]
    expected = next(prompt for prompt in prompts if prompt["name"] == "image")
    words, count = expected["messages"][0]["content"][1], expected["first_stop"] + 1
    answer = expected["output"].partition("</think>\n\n")[2].partition("<|im_end|>")[0]
    data = base64.b64encode((model / "image.png").read_bytes()).decode()
    address = f"data:image/png;base64,{data}"

    def user(*parts):
        return [{"role": "user", "content": list(parts)}]

    choice = chat(user({"type": "image_url", "image_url": {"url": address}}, words), logprobs=True)
    logprobs = [entry.logprob for entry in choice.logprobs.content]
    assert logprobs == pytest.approx(expected["logprobs"][:count], abs=1e-3)
    response = respond(
        user({"type": "input_image", "image_url": address}, words | {"type": "input_text"})
    )
    assert response.usage.input_tokens == len(expected["ids"])
    source = {"type": "base64", "media_type": "image/png", "data": data}
    reply = message(user({"type": "image", "source": source}, words), **THINKING)
    assert (choice.message.content, response.output_text, reply.content[-1].text) == (answer,) * 3


def test_images_by_address_or_in_excess_are_refused(model, url, chat):
    inline = (
        "data:image/png;base64," + base64.b64encode((model / "image.png").read_bytes()).decode()
    )
    for addresses, cause in [
        ([f"{url}/health"], "data URL"),
        ([str(model / "image.png")], "data URL"),
        ([inline] * 65, "at most 64 images"),
    ]:
        parts = [{"type": "image_url", "image_url": {"url": address}} for address in addresses]
        with pytest.raises(openai.BadRequestError, match=cause):
            chat([{"role": "user", "content": parts}])
