"""A request in no protocol's terms, and the checks that make it safe for the engine."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llguidance import LLTokenizer
from msgspec import Struct
from msgspec.structs import replace

from stages.messages import Image, Sampling, Vocabulary
from stages.weights.vision_spec import VisionSpec
from strata.text.calls import Toolbox
from strata.text.chat import Chat, render_chat
from strata.text.errors import RequestError
from strata.text.grammar import Grammar, check_grammar, demanding_field, write_grammar
from strata.text.images import place_images, read_image
from strata.text.model import TextModel
from strata.text.reasoning import Phase, phase_after
from strata.text.reply import END_OF_THINKING
from strata.text.template import ChatTemplate
from strata.text.tokenizer import Tokenizer

MAX_IMAGES = 64
MAX_CHOICES = 128
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
_LOWEST_TEMPERATURE = 1e-5  # dividing logits by less could overflow, and changes no choice
_RANDOM_SEED = -1  # as in llama.cpp

_BANNED = -100.0  # as a logit bias

Prompt = Chat | str | list[int]


class Request(Struct, frozen=True, kw_only=True):
    prompts: Sequence[Prompt]
    choices_per_prompt: int = 1
    max_tokens: int | None = None  # None: until the context is full
    sampling: Mapping[str, Any] = {}  # from SamplingOptions
    logit_bias: Mapping[int, float] = {}
    logprobs: int | None = None
    stop_strings: Sequence[str] = ()
    ignore_eos: bool = False
    cache_prompt: bool = True
    thinking_budget: int | None = None  # tokens


class Choice(Struct, frozen=True, kw_only=True):
    """One reply to generate, checked."""

    index: int = 0
    prompt: list[int]
    images: list[Image]
    boundaries: list[int]
    cache_prompt: bool
    max_tokens: int
    sampling: Sampling
    stop_tokens: frozenset[int]
    stop_strings: Sequence[str]
    phase: Phase = Phase.ANSWER
    toolbox: Toolbox | None = None
    grammar: Grammar | None = None
    overtime: range = range(0)  # reply lengths at which thinking is ended for the model
    end_of_thinking: list[int] = []  # the tokens that follow once the budget is spent


@dataclass(frozen=True)
class ServedModel:
    name: str
    text: TextModel
    vocab: int
    context_tokens: int
    sampling: Mapping[str, Any]  # the defaults
    vision: VisionSpec | None = None

    def vocabulary(self) -> Vocabulary | None:
        """None if the model cannot follow grammars."""
        text = self.text
        if not (text.tokenizer and text.template and text.stop_tokens):
            return None
        return Vocabulary(text.tokenizer.to_json(), sorted(text.stop_tokens))

    @cached_property
    def grammar_tokenizer(self) -> LLTokenizer:
        """The same as the last stage's."""
        if (vocabulary := self.vocabulary()) is None:
            raise RequestError("this model has no stop token, so no schema can be enforced")
        return LLTokenizer(vocabulary.tokenizer_json, self.vocab, vocabulary.stop_tokens)

    def prepare(self, request: Request) -> list[Choice]:
        """Raises RequestError. A long prompt takes long, so call it off the event loop."""
        if len(request.prompts) * request.choices_per_prompt > MAX_CHOICES:
            raise RequestError(f"a request may ask for at most {MAX_CHOICES} replies", "n")
        sampling = Sampling(**self._sampling(request))
        firsts = [self._choice(request, prompt, sampling) for prompt in request.prompts]
        count = request.choices_per_prompt
        return [
            replace(
                first, index=i * count + repeat, sampling=replace(first.sampling, choice=repeat)
            )
            for i, first in enumerate(firsts)
            for repeat in range(count)
        ]

    def count_tokens(self, chat: Chat) -> int:
        """Also of a chat that the context cannot hold."""
        return len(self._tokenize(chat, "messages")[0])

    def _choice(self, request: Request, prompt: Prompt, sampling: Sampling) -> Choice:
        field = "messages" if isinstance(prompt, Chat) else "prompt"
        stop_strings = self._stop_strings(request.stop_strings)
        tokens, images, phase = self._tokenize(prompt, field)
        if (room := self.context_tokens - len(tokens)) < 1:
            raise self._too_long(str(len(tokens)), field)
        choice = Choice(
            prompt=tokens,
            images=images,
            boundaries=self.text.turn_boundaries(tokens),
            cache_prompt=request.cache_prompt,
            max_tokens=min(request.max_tokens or room, room),
            sampling=sampling,
            stop_tokens=frozenset() if request.ignore_eos else self.text.stop_tokens,
            stop_strings=stop_strings,
            phase=phase,
        )
        if not isinstance(prompt, Chat):
            return choice
        choice = replace(choice, grammar=self._grammar(request, prompt, phase))
        return self._with_budget(self._with_tools(choice, prompt), request.thinking_budget)

    def _with_tools(self, choice: Choice, chat: Chat) -> Choice:
        if not chat.tools or (style := self._template().call_style) is None:
            return choice
        if chat.tool_choice.mode != "none":
            tools = {tool.name: tool for tool in chat.tools}
            return replace(choice, toolbox=Toolbox(style, tools, chat.tool_choice.parallel))
        # The tools stay in the prompt, so that its cached prefix holds.
        if (opener := self._tokenizer("tools").added_token(style.opener)) is None:
            return replace(choice, stop_strings=[*choice.stop_strings, style.opener])
        bias = dict(choice.sampling.logit_bias) | {opener: _BANNED}
        return replace(choice, sampling=replace(choice.sampling, logit_bias=tuple(bias.items())))

    def _with_budget(self, choice: Choice, budget: int | None) -> Choice:
        if budget is None or choice.phase is Phase.ANSWER:
            return choice
        closing = self._tokenizer("messages").encode(END_OF_THINKING)
        overtime = range(budget, choice.max_tokens - len(closing))  # while an answer can follow
        return replace(choice, overtime=overtime, end_of_thinking=closing)

    def _grammar(self, request: Request, chat: Chat, phase: Phase) -> Grammar | None:
        if (field := demanding_field(chat)) is None:
            return None
        if request.ignore_eos or chat.reply_start:
            rival = "`ignore_eos`" if request.ignore_eos else "a reply that is already begun"
            raise RequestError(f"`{field}` cannot be enforced together with {rival}", field)
        style = self._template().call_style
        grammar = write_grammar(chat, style, phase, self._tokenizer(field), field)
        check_grammar(grammar.answer, self.grammar_tokenizer, field)
        return grammar

    def _sampling(self, request: Request) -> dict[str, Any]:
        values = {"temperature": 1.0, "seed": _RANDOM_SEED, **self.sampling, **request.sampling}
        seed = values["seed"]
        values["seed"] = secrets.randbits(63) if seed == _RANDOM_SEED else seed % 2**63
        if not 0 <= values.get("top_k", 0) < self.vocab:
            values["top_k"] = 0
        if values["temperature"] < _LOWEST_TEMPERATURE or values.get("top_p") == 0:
            values |= {"temperature": 0.0, "top_p": 1.0}
        self._check_tokens(list(request.logit_bias), "logit_bias")
        values["logit_bias"] = tuple(request.logit_bias.items())
        values["logprobs"] = request.logprobs
        return values

    def _stop_strings(self, strings: Sequence[str]) -> list[str]:
        stops = [string for string in strings if string]
        if len(stops) > MAX_STOP_STRINGS or any(len(stop) > MAX_STOP_CHARACTERS for stop in stops):
            raise RequestError(
                f"stop takes at most {MAX_STOP_STRINGS} strings, "
                f"of at most {MAX_STOP_CHARACTERS} characters each",
                "stop",
            )
        if stops:
            self._tokenizer("stop")
        return stops

    def _tokenize(self, prompt: Prompt, field: str) -> tuple[list[int], list[Image], Phase]:
        phase, urls = Phase.ANSWER, []
        if isinstance(prompt, Chat):
            template, urls = self._template(), prompt.image_urls()
            if urls and self.vision is None:
                raise RequestError("this server takes no images: it runs without --vision", field)
            text = render_chat(prompt, template)
            if template.thinks and not prompt.reply_start:
                phase = phase_after(text)
            tokens = self._encode(text, field, add_bos=False)
        elif isinstance(prompt, str):
            tokens = self._encode(prompt, field, add_bos=True)
        else:
            tokens = prompt
        if not tokens:
            raise RequestError("the prompt is empty", field)
        self._check_tokens(tokens, field)
        return *self._with_images(tokens, urls), phase

    def _with_images(self, tokens: list[int], urls: list[str]) -> tuple[list[int], list[Image]]:
        if not (urls and self.vision):
            return tokens, []
        if len(urls) > MAX_IMAGES:
            raise RequestError(f"a request may hold at most {MAX_IMAGES} images", "messages")
        pictures, image_tokens = [], 0
        for url in urls:
            if image_tokens >= self.context_tokens:  # small files can hold gigabytes of pixels
                raise self._too_long(f"over {image_tokens}", "messages")
            pictures.append(picture := read_image(url, self.vision))
            image_tokens += picture.rows * picture.columns
        return place_images(tokens, pictures, self.vision, self.vocab)

    def _template(self) -> ChatTemplate:
        self._tokenizer("messages")
        if self.text.template is None:
            raise RequestError("this model has no chat template; use /v1/completions", "messages")
        return self.text.template

    def _encode(self, text: str, field: str, *, add_bos: bool) -> list[int]:
        tokenizer = self._tokenizer(field)
        # Megabytes take seconds to tokenize, and their start is enough to refuse them.
        head = text[: 16 * self.context_tokens + 100_000]
        if len(head) < len(text) and (count := len(tokenizer.encode(head))) > self.context_tokens:
            raise self._too_long(f"over {count}", field)
        return tokenizer.encode(text, add_bos=add_bos)

    def _tokenizer(self, field: str) -> Tokenizer:
        if self.text.tokenizer is None:
            raise RequestError(
                f"this model has no tokenizer, so `{field}` cannot hold text; "
                "send token ids as the prompt of /v1/completions",
                field,
            )
        return self.text.tokenizer

    def _too_long(self, count: str, field: str) -> RequestError:
        return RequestError(
            f"prompt is too long: {count} tokens > {self.context_tokens - 1} maximum "
            f"(the context holds {self.context_tokens} tokens, the reply included)",
            field,
            "context_length_exceeded",
        )

    def _check_tokens(self, tokens: list[int], field: str) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocab:
                raise RequestError(
                    f"`{field}` holds token {token}; this model's ids are 0 to {self.vocab - 1}",
                    field,
                )
