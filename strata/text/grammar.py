"""Writes what a chat demands of its reply as a grammar in llguidance's Lark dialect."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from strata.text.chat import Chat, check_schema_size
from strata.text.errors import RequestError
from strata.text.reasoning import THINK_CLOSE, THINK_OPEN, Phase
from strata.text.tokenizer import Tokenizer
from strata.text.tools import (
    CALL_CLOSE,
    CallStyle,
    Schema,
    Tool,
    listed_values,
    to_json,
    types_in,
)

_ANY = "/(?s:.*)/"  # no added token matches it
_BREAK = r"/\n{1,2}/?"
_VALUE_END = "\n</parameter>"
# With free white space a model can pad for ever. These separators are the templates' own.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = LLParserLimits(verbose_errors=False)


class Grammar(NamedTuple):
    reply: str
    answer: str  # for a reply whose thinking is over


def demanding_field(chat: Chat) -> str | None:
    """The part of a request that calls for a grammar, if any does."""
    if chat.tool_choice.mode == "required":
        return "tool_choice"
    if chat.schema is not None:
        return "response_format"
    return (
        "tools" if chat.tool_choice.mode == "auto" and any(t.strict for t in chat.tools) else None
    )


def write_grammar(
    chat: Chat, style: CallStyle | None, phase: Phase, tokenizer: Tokenizer, field: str
) -> Grammar:
    writer = _Writer(tokenizer, field)
    answer = writer.answer(chat, style)
    thought = f"{writer.text_through(THINK_CLOSE)} {_BREAK}"
    thinking = {
        Phase.THINKING: thought,
        Phase.UNDECIDED: f"({writer.marker(THINK_OPEN)} {thought})?",
        Phase.ANSWER: "",
    }[phase]
    rules = "\n".join(writer.rules)
    return Grammar(
        *(LLMatcher.grammar_from_lark(f"start: {s} {answer}\n{rules}") for s in (thinking, ""))
    )


def check_grammar(grammar: str, tokenizer: LLTokenizer, field: str) -> None:
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()
    if matcher.is_error():
        cause = matcher.get_error().partition("\n")[0][:500]
        raise RequestError(f"the schema that `{field}` asks for cannot be enforced: {cause}", field)


def meets_grammar(grammar: str, tokenizer: LLTokenizer, tokens: list[int]) -> bool:
    matcher = LLMatcher(tokenizer, grammar, log_level=0)
    return matcher.consume_tokens(tokens) and matcher.is_accepting()


class _Writer:
    def __init__(self, tokenizer: Tokenizer, field: str) -> None:
        self._tokenizer = tokenizer
        self._field = field
        self._characters = 0
        self.rules: list[str] = []

    def answer(self, chat: Chat, style: CallStyle | None) -> str:
        choice = chat.tool_choice
        tools = [tool for tool in chat.tools if choice.name in (None, tool.name)]
        if choice.mode == "none" or not (tools and style):
            return self._json(chat.schema or {}, strict=True)
        rest = self._calls(tools, style, choice.parallel, forced=choice.mode == "required")
        calls = f"{self.marker(style.opener)} {rest}"
        if choice.mode == "required":
            return calls
        if chat.schema is not None:
            return self._rule(f"{calls} | {self._json(chat.schema, strict=True)}")
        special = self._tokenizer.added_token(style.opener) is not None
        prose = _ANY if special else self._terminal(_without(style.opener))
        return self._rule(f"{prose} | {self.text_through(style.opener)} {rest}")

    def marker(self, text: str) -> str:
        token = self._tokenizer.added_token(text)
        return to_json(text) if token is None else f"<[{token}]>"

    def text_through(self, marker: str) -> str:
        if self._tokenizer.added_token(marker) is None:
            return self._terminal(f"({_without(marker)}) {to_json(marker)}")
        return f"{_ANY} {self.marker(marker)}"

    def _rule(self, body: str, prefix: str = "r") -> str:
        self._characters += len(body)
        check_schema_size(self._characters, self._field)
        self.rules.append(f"{prefix}{len(self.rules)}: {body}")
        return f"{prefix}{len(self.rules) - 1}"

    def _terminal(self, body: str) -> str:
        return self._rule(body, "T")

    def _json(self, schema: Schema, *, strict: bool | None) -> str:
        """Unless `strict`, keywords that llguidance lacks are passed over."""
        options = {**_LAYOUT, "lenient": not strict, "coerce_one_of": not strict}
        return self._rule(f"%json {to_json({**schema, 'x-guidance': options})}")

    def _calls(self, tools: Sequence[Tool], style: CallStyle, parallel: bool, forced: bool) -> str:
        """All that follows the first opener. Unless `forced`, only strict tools have schemas."""
        write = self._tagged if style is CallStyle.TAGGED else self._object
        call = self._rule(
            " | ".join(write(t if forced or t.strict else Tool(t.name)) for t in tools)
        )
        if style is CallStyle.JSON_LIST:
            return f'"[" {call} (", " {call})* "]"' if parallel else f'"[" {call} "]"'
        body = rf'"\n" {call} "\n" {self.marker(CALL_CLOSE)}'
        return rf'{body} ("\n" {self.marker(style.opener)} {body})*' if parallel else body

    def _object(self, tool: Tool) -> str:
        head = to_json(f'{{"name": "{tool.name}", "arguments": ')
        arguments = self._json({"type": "object", **(tool.parameters or {})}, strict=tool.strict)
        return f'{head} {arguments} "}}"'

    def _tagged(self, tool: Tool) -> str:
        """Parameters come in the schema's order."""
        branches = tool.branches(tool.parameters)
        if tool.strict and len(branches) > 1:
            raise self._unenforceable(tool, "a union of parameter lists")
        lists = [branch.get("required") for branch in branches]
        required = [key for keys in lists if isinstance(keys, list) for key in keys]
        steps = [to_json(f"<function={tool.name}>\n")]
        for key, schema in tool.properties().items():
            head = to_json(f"<parameter={key}>\n")
            steps.append(
                rf'({head} {self._value(tool, schema)} "\n"){"" if key in required else "?"}'
            )
        if not (tool.strict or any("properties" in branch for branch in branches)):
            steps.append(rf'(/<parameter=[^>\n]+>\n/ {self._string(tool, {})} "\n")*')
        return " ".join([*steps, '"</function>"'])

    def _value(self, tool: Tool, schema: Any) -> str:
        """A value and its closing tag. Strings are written raw, and all else as JSON."""
        root = tool.parameters or {}
        shared = {word: root[word] for word in root if word in ("$defs", "definitions")}
        branches = tool.branches(schema) or [{}]
        if all(types and "string" not in types for types in map(types_in, branches)):
            return f"{self._json(shared | schema, strict=tool.strict)} {to_json(_VALUE_END)}"
        options = []
        for branch in branches:
            types = types_in(branch)
            if "string" in types or not types:
                options.append(self._string(tool, branch))
            if others := sorted(types - {"string"}):
                rule = self._json({**shared, **branch, "type": others}, strict=tool.strict)
                options.append(f"{rule} {to_json(_VALUE_END)}")
        return self._rule(" | ".join(options))

    def _string(self, tool: Tool, branch: Schema) -> str:
        if tool.strict and "format" in branch:
            raise self._unenforceable(tool, "the `format` of a string")
        demands = [_without("</parameter>")]
        if words := [value for value in listed_values(branch) if isinstance(value, str)]:
            demands = [f"({' | '.join(map(to_json, words))})"]
        least, most = (branch.get(word) for word in ("minLength", "maxLength"))
        if isinstance(least, int) or isinstance(most, int):
            bounds = (f"{bound:d}" if isinstance(bound, int) else "" for bound in (least, most))
            demands.append(f"/(?s:.{{{next(bounds) or 0},{next(bounds)}}})/")
        if tool.strict and isinstance(pattern := branch.get("pattern"), str):
            demands.append(_search(pattern))
        return self._terminal(f"({' & '.join(demands)}) {to_json(_VALUE_END)}")

    def _unenforceable(self, tool: Tool, what: str) -> RequestError:
        return RequestError(
            f"the tool {tool.name} is `strict`, but {what} cannot be enforced for this model",
            "tools",
        )


def _without(text: str) -> str:
    return f"{_ANY} & ~({_ANY} {to_json(text)} {_ANY})"


def _search(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it is anchored."""
    inner = re.sub(r"\\.|/", lambda m: r"\/" if m[0] == "/" else m[0], pattern, flags=re.DOTALL)
    before = "" if inner.startswith("^") else "(?s:.*)"
    after = "" if inner.endswith("$") else "(?s:.*)"
    return f"/{before}(?:{inner.removeprefix('^').removesuffix('$')}){after}/"
