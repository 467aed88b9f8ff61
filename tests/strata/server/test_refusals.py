"""Bad requests get a 400 that names the cause, and never reach the engine."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.messages import Sampling
from strata.server.openai.chat import ChatExchange
from strata.server.openai.completions import CompletionExchange
from strata.server.request import ServedModel
from strata.text.errors import RequestError
from tests.support.text import VOCAB

USER = {"role": "user", "content": "Hello"}
CHAT = "/v1/chat/completions", {"messages": [USER]}
COMPLETION = "/v1/completions", {"prompt": "Hello"}

IN_BOTH = [
    ("temperature", -1),
    ("temperature", "hot"),
    ("top_p", 1.5),
    ("top_k", 1.5),
    ("min_p", 2),
    ("presence_penalty", 3),
    ("repetition_penalty", 0),
    ("max_tokens", 0),
    ("n", 0),
    ("n", 10**12),
    ("logit_bias", {str(VOCAB): 1}),
    ("logit_bias", {"-1": 1}),
    ("logit_bias", {"a": 1}),
    ("logit_bias", {"1": 1e30}),
    ("stop", ["a"] * 65),
    ("stop", "a" * 1025),
    ("stream", "yes"),
    ("response_format", {"type": "json_schema"}),
    ("grammar", "root ::= 'a'"),
    ("mirostat", 2),
    ("echo", True),
    ("best_of", 2),
]
IN_CHAT = [
    ("tools", [{"type": "function", "function": {"name": "f"}}]),
    ("tool_choice", "required"),
    ("reasoning_effort", "some"),
    ("top_logprobs", 21),
    ("top_logprobs", 2),
    ("chat_template_kwargs", {"tools": []}),
    ("messages", None),
    ("messages", []),
    ("messages", [{"role": "user"}]),
    ("messages", [{"role": "function", "content": "1"}]),
    ("messages", [{"role": "assistant", "tool_calls": [{"id": "1"}]}]),
    ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]),
    ("messages", [{"role": "user", "content": [{"type": "text"}]}]),
    ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": "data:,"}]}]),
]
IN_COMPLETION = [
    ("suffix", "a"),
    ("logprobs", 21),
    *[
        ("prompt", prompt)
        for prompt in (None, "", [], [[]], [VOCAB], [-1], [1, "a"], [True], [1.5])
    ],
]


@pytest.mark.parametrize(("api", "cases"), [(CHAT, IN_CHAT), (COMPLETION, IN_COMPLETION)])
def test_a_bad_field_is_refused_by_name(server, api, cases):
    path, body = api
    for field, value in IN_BOTH + cases:
        status, reply = server.ask(path, {**body, "stream": True, field: value})
        assert (status, reply["error"]["type"]) == (400, "invalid_request_error"), (field, value)
        assert reply["error"]["param"].startswith(field), reply
    assert not server.engine.jobs


def test_fields_that_ask_for_nothing_pass(server):
    path, body = CHAT
    neutral = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}}
    assert (
        server.ask(path, {**body, **neutral, "user": "me", "unheard_of": None, "stop": ""})[0]
        == 200
    )


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "JSON"),
        (b"[]", "JSON object"),
        (b'{"prompt": "\xff"}', "JSON"),
        (rb'{"prompt": "\ud800"}', "JSON"),
        (rb'{"prompt": "a\udc00"}', "surrogate"),
        (b'{"prompt": "a", "temperature": NaN}', "JSON"),
        (b'{"prompt": "a", "temperature": 1e999}', "range"),
        pytest.param(b'{"user": %b}' % (b"[" * 64 + b"]" * 64), "nested", id="deep"),
        pytest.param(b'{"user": %b}' % (b"[" * 100_000), "nested", id="deeper"),
    ],
)
def test_a_malformed_body_is_refused(server, data, cause):
    status, reply = server.ask("/v1/completions", data)
    assert status == 400
    assert cause in reply["error"]["message"]


WORDS = st.sampled_from(["role", "user", "content", "type", "text", "1", "", "self", "range"])
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.just(10**400)
    | st.floats()
    | WORDS
    | st.just(USER),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=4,
)
FIELDS = sorted({field for field, _ in IN_BOTH + IN_CHAT + IN_COMPLETION} | {"seed"})


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(field=st.sampled_from(FIELDS), value=VALUES)
def test_any_value_is_refused_or_safe_for_the_engine(text, field, value):
    model = ServedModel("tiny", text, VOCAB, 256, {})
    for adapter, (_, body) in (ChatExchange, CHAT), (CompletionExchange, COMPLETION):
        try:
            choices = adapter(model, json.dumps({**body, field: value}).encode()).choices
        except RequestError:
            continue
        for choice in choices:
            assert 0 < len(choice.prompt) < len(choice.prompt) + choice.max_tokens <= 256
            assert all(0 <= token < VOCAB for token in choice.prompt)
            sent = msgspec.msgpack.encode(choice.sampling)
            assert msgspec.msgpack.decode(sent, type=Sampling) == choice.sampling
