"""Grammars, judged by llguidance's own matcher."""

from functools import cache

import pytest

from strata.server.request import Request, ServedModel
from strata.text.chat import Chat, ToolChoice, Turn
from strata.text.errors import RequestError
from strata.text.grammar import meets_grammar
from strata.text.model import text_model_from_folder
from strata.text.tools import Tool
from tests.support.text import VOCAB, write_text_files
from tests.support.tools import EDIT, spell, tool_model

TOOLS = [Tool("edit", parameters=EDIT), Tool("ping")]
GOOD = ("edit", {"text": " a <b>\n", "n": None, "opts": {"deep": True}, "note": "x"})
NUMBER = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    @cache
    def served(style):
        return ServedModel("m", tool_model(tmp_path_factory.mktemp(style), style), VOCAB, 999, {})

    def judge(style="tagged", **demands):
        model = served(style)
        (choice,) = model.prepare(Request(prompts=[Chat([Turn("user", ["Hi"])], **demands)]))
        return lambda text: meets_grammar(
            choice.grammar.reply, model.grammar_tokenizer, model.text.tokenizer.encode(text)
        )

    return judge


@pytest.mark.parametrize("style", ["tagged", "json", "list"])
def test_a_required_call_meets_its_schema(judge, style):
    allows = judge(style, tools=TOOLS, tool_choice=ToolChoice("required"))
    assert allows(spell(GOOD, ("ping", {}), style=style))
    assert not allows("Hello")
    for call in ("edit", {}), ("edit", {"text": "a", "count": "many"}), ("other", {}):
        assert not allows(spell(call, style=style))
    allows = judge(style, tools=TOOLS, tool_choice=ToolChoice("required", "ping", parallel=False))
    assert allows(spell(("ping", {}), style=style))
    assert not allows(spell(("ping", {}), ("ping", {}), style=style))
    assert not allows(spell(GOOD, style=style))


@pytest.mark.parametrize("style", ["tagged", "json", "list"])
def test_a_strict_tool_binds_only_its_own_calls(judge, style):
    allows = judge(style, tools=[Tool("f", None, NUMBER, True), Tool("g", None, NUMBER)])
    assert allows("Hello")
    assert allows("Hello\n\n" + spell(("f", {"a": 1}), ("g", {"b": "c"}), style=style))
    assert not allows(spell(("f", {"a": "b"}), style=style))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"enum": ["up", "upper", 3]}, ["up", "upper", 3], ["down", 4]),
        ({"type": "string", "minLength": 2, "maxLength": 3}, ["éé", "a\nb"], ["a", "abcd"]),
        ({"type": "string", "pattern": r"^\d+/x"}, ["12/x", "1/xy"], ["a1/x"]),
    ],
)
def test_raw_strings_keep_their_constraints(judge, schema, good, bad):
    allows = judge(tools=[Tool("f", None, {"properties": {"a": schema}}, True)])
    assert [value for value in good + bad if allows(spell(("f", {"a": value})))] == good


def test_thinking_comes_first_and_is_free(judge):
    allows = judge(schema=NUMBER, thinking=True, tools=TOOLS)
    assert allows('Any {thing}\n</think>\n\n{"a": 1}')
    assert allows("</think>" + spell(("ping", {})))
    assert not allows('{"a": 1}')
    assert not allows('Hm\n</think>\n\n{"a": "b"}')


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "thing"}, "cannot be enforced"),
        ({"$ref": "#/nowhere"}, "cannot be enforced"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"description": "a" * 300_000}, "too large"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(judge, schema, cause):
    with pytest.raises(RequestError, match=cause):
        judge(schema=schema)


def test_markers_of_several_tokens_and_thinking_that_the_model_opens(tmp_path):
    (write_text_files(tmp_path) / "chat_template.jinja").write_text("{# <tool_call></think> #}a")
    model = ServedModel("m", text_model_from_folder(tmp_path), VOCAB, 99, {})
    (choice,) = model.prepare(Request(prompts=[Chat([], tools=[Tool("f", None, NUMBER, True)])]))
    good, bad = (spell(("f", {"a": value}), style="json") for value in (1, "b"))
    replies = ["a <tool", f"a\n{good}", f"<think>a</think>\n\n{good}", f"a\n{bad}"]
    verdicts = [
        meets_grammar(choice.grammar.reply, model.grammar_tokenizer, tokens)
        for tokens in map(model.text.tokenizer.encode, replies)
    ]
    assert verdicts == [True, True, True, False]
