import json
import random
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata.text.calls import CallParser, Toolbox
from strata.text.parts import join_parts
from strata.text.tools import CallStyle, Tool
from tests.support.tools import EDIT, spell

STYLES = {"tagged": CallStyle.TAGGED, "json": CallStyle.JSON, "list": CallStyle.JSON_LIST}
TOOLS = {"edit": Tool("edit", parameters=EDIT), "ed": Tool("ed")}
PIECES = [
    *'a \n"\\{}<>é🦩',
    "null",
    "12",
    "</parameter>a",
    "<tool_call>",
    "</function>",
    "long enough",
]


def parse(text, style="tagged", cuts=()):
    parser = CallParser(Toolbox(STYLES[style], TOOLS), "content")
    spans = pairwise([0, *sorted(cuts), len(text)])
    parts = [part for start, end in spans for part in parser.feed(text[start:end])]
    return join_parts(parts + parser.feed("", last=True))


def calls_in(parts):
    return [(a.text, json.loads(b.text)) for a, b in pairwise(parts) if a.kind == "call"]


@pytest.mark.parametrize("style", STYLES)
@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(text=st.lists(st.sampled_from(PIECES), max_size=6).map("".join), n=st.none() | st.integers())
def test_calls_come_back_whole_wherever_the_text_is_cut(style, text, n):
    calls = [("edit", {"text": text, "n": n, "opts": {"a": [text]}}), ("ed", {})]
    reply = f"Sure.\n\n{spell(*calls, style=style)}\n"
    whole = parse(reply, style)
    assert (whole[0], calls_in(whole), len(whole)) == (("content", "Sure."), calls, 5)
    assert parse(reply, style, range(len(reply))) == whole
    assert all(parse(reply, style, [cut]) == whole for cut in range(0, len(reply), 7))


@pytest.mark.parametrize("style", STYLES)
def test_mutated_calls_parse_alike_under_any_cutting(style):
    chance = random.Random(5)
    calls = ("edit", {"text": "a\n b, long enough", "count": 1, "note": None}), ("ed", {"x": [1]})
    for _ in range(400):
        text = f"Hm {spell(*calls, style=style)} ok"
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(text) + 1)
            text = (
                text[:at]
                + chance.choice(["", *PIECES])
                + text[at + chance.choice([0, 1, 9, 999]) :]
            )
        whole = parse(text, style)
        assert parse(text, style, range(len(text))) == whole, text
        assert parse(text, style, chance.choices(range(len(text) + 1), k=4)) == whole, text
        if all(part.kind == "content" for part in whole):
            assert "".join(part.text for part in whole) == text


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("id", "123", "123"),
        ("id", '"quoted"', '"quoted"'),
        ("n", "5", 5),
        ("n", "None", None),
        ("opts", '{"deep": true}', {"deep": True}),
        ("opts", "[" * 5000, "[" * 5000),
        ("count", "many", "many"),
        ("count", "NaN", "NaN"),
        ("note", "null", None),
        ("note", "12", "12"),
        ("undeclared", "[1]", [1]),
    ],
    ids=lambda value: str(value)[:12],
)
def test_pitfall_4_values_are_typed_by_the_schema(key, written, value):
    assert calls_in(parse(spell(("edit", {key: written})))) == [("edit", {key: value})]


@pytest.mark.parametrize(
    ("style", "text"),
    [
        ("tagged", "<tool_call><function=edit><parameter=text>a</parameter></tool_call>"),
        ("json", '<tool_call>{"arguments":{"text":"a"},"name":"edit"}</tool_call>'),
        ("list", '<tool_call>[ {\n "name" : "edit",\n "arguments" : { "text": "a" }\n} ]'),
    ],
)
def test_looser_spellings_are_calls_too(style, text):
    parts = parse(text, style)
    assert (calls_in(parts), len(parts)) == ([("edit", {"text": "a"})], 2)


@pytest.mark.parametrize(
    "text",
    ["Use <tool_call> tags. ", "<tool_call>\n<function=edit> opens one", spell(("unknown", {}))],
)
def test_pitfall_6_a_mention_stays_text(text):
    assert parse(text) == [("content", text)]


def test_a_schema_that_refers_to_itself_has_an_end():
    looped = {"properties": {"a": {"anyOf": [{"$ref": "#/properties/a"}, {"enum": [1, "b"]}]}}}
    assert Tool("f", parameters=looped).types_of("a") == {"integer", "string"}
