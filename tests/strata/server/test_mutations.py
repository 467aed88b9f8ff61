"""Whatever is done to a full request, it is served or refused with a message."""

import copy
import json
import random

import pytest

from strata.server.anthropic.messages import MessageExchange
from strata.server.openai.chat import ChatExchange
from strata.server.openai.responses import ResponseExchange
from strata.server.request import ServedModel
from strata.text.errors import RequestError
from tests.support.text import VOCAB
from tests.support.tools import EDIT

WORD = {"type": "string", "enum": ["a"], "pattern": "a", "minLength": 1}
SCHEMA = EDIT | {"properties": EDIT["properties"] | {"word": WORD}}
TOOL = {"name": "f", "parameters": SCHEMA, "strict": True}
CALL = {"name": "f", "arguments": '{"text": "a"}'}
BODIES = {
    ChatExchange: {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}]},
            {"role": "assistant", "tool_calls": [{"id": "1", "function": CALL}]},
            {"role": "tool", "tool_call_id": "1", "content": "a"},
        ],
        "tools": [{"type": "function", "function": TOOL}],
        "response_format": {"type": "json_schema", "json_schema": {"schema": WORD}},
        "chat_template_kwargs": {"reasoning_effort": "low"},
        "thinking_budget": 1,
    },
    MessageExchange: {
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1"}]},
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
    },
    ResponseExchange: {
        "input": [
            {"role": "user", "content": "a"},
            {"type": "reasoning", "summary": [{"text": "a"}]},
            {"type": "function_call", "call_id": "1", **CALL},
            {"type": "function_call_output", "call_id": "1", "output": "a"},
        ],
        "tools": [
            {"type": "namespace", "name": "n", "tools": [{"type": "function", **TOOL}]},
            {"type": "custom", "name": "c", "format": {"definition": "a"}},
        ],
        "tool_choice": "required",
    },
}
VALUES = [
    None,
    True,
    False,
    -1,
    10**30,
    0.5,
    "",
    "a\n/\\",
    "string",
    [],
    [[]],
    [None],
    {},
    {"a": {}},
]


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from places(child)


@pytest.mark.parametrize("adapter", BODIES)
def test_a_mutated_request_is_served_or_refused(tool_text, adapter):
    model, chance, served = ServedModel("m", tool_text, VOCAB, 999, {}), random.Random(7), 0
    for _ in range(400):
        body = copy.deepcopy(BODIES[adapter])
        (node, key), (other, other_key) = chance.sample(list(places(body)), 2)
        node[key] = copy.deepcopy(chance.choice([*VALUES, other[other_key]]))
        try:
            served += len(adapter(model, json.dumps(body).encode()).choices)
        except RequestError as error:
            assert str(error)
    assert 40 < served < 360
