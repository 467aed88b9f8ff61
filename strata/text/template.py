"""Renders a model's chat template as transformers does. The template is untrusted code."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, Literal, NoReturn, get_args

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from stages.errors import ModelError
from strata.text.errors import RequestError
from strata.text.reasoning import THINK_CLOSE
from strata.text.tools import style_of

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)
_USER = {"role": "user", "content": "Hello"}


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model saw in training."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_ENVIRONMENT.filters["tojson"] = _tojson
_ENVIRONMENT.globals["raise_exception"] = _raise_exception
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


class ChatTemplate:
    def __init__(self, source: str, token_names: Mapping[str, str]) -> None:
        """`token_names` holds the text of `bos_token`, `eos_token` and the like."""
        try:
            self._template = _ENVIRONMENT.from_string(source)
        except TemplateSyntaxError as error:
            raise ModelError(
                f"the chat template is broken at line {error.lineno}: {error.message}"
            ) from None
        self._defaults = {
            **token_names,
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
        }
        self.thinks = THINK_CLOSE in source
        self.call_style = style_of(source)
        self.writes_calls = "tool_calls" in source
        self._reads_effort = "reasoning_effort" in source

    def nearest_effort(self, effort: Effort) -> Effort | None:
        """The closest level that the template takes, or the higher of two. None: it has none."""
        wanted = EFFORTS.index(effort)
        levels = reversed(self._efforts)
        return min(levels, key=lambda level: abs(EFFORTS.index(level) - wanted), default=None)

    @cached_property
    def _efforts(self) -> list[Effort]:
        levels = EFFORTS[1:] if self._reads_effort else ()
        return [e for e in levels if self._probe([_USER], reasoning_effort=e, enable_thinking=True)]

    @cached_property
    def takes_late_system(self) -> bool:
        """Whether a system message after the first turn is written where it stands."""
        text = self._probe([_USER, {"role": "system", "content": "Be brief."}])
        return "Be brief." in text.partition(_USER["content"])[2]

    def _probe(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        try:
            return self.render(messages, variables)
        except RequestError:
            return ""

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**self._defaults, **variables, "messages": messages})
        except Exception as error:  # a template's expressions can raise anything
            raise RequestError(
                f"the model's chat template refused the request: {error}", "messages"
            ) from None
