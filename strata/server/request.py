"""A request in no protocol's terms, and the checks that make it safe for the engine."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from stages.messages import Sampling
from strata.text.errors import RequestError
from strata.text.model import TextModel
from strata.text.reasoning import Phase, phase_after
from strata.text.tokenizer import Tokenizer

MAX_CHOICES = 128
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
_LOWEST_TEMPERATURE = 1e-5  # dividing logits by less could overflow, and changes no choice
_RANDOM_SEED = -1  # as in llama.cpp


class Chat(Struct, frozen=True):
    messages: Sequence[Mapping[str, Any]]
    variables: Mapping[str, Any] = {}  # for the template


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


class Choice(Struct, frozen=True, kw_only=True):
    """One reply to generate, checked."""

    index: int
    prompt: list[int]
    boundaries: list[int]
    cache_prompt: bool
    max_tokens: int
    sampling: Sampling
    stop_tokens: frozenset[int]
    stop_strings: Sequence[str]
    phase: Phase


@dataclass(frozen=True)
class ServedModel:
    name: str
    text: TextModel
    vocab: int
    context_tokens: int
    sampling: Mapping[str, Any]  # the defaults

    def prepare(self, request: Request) -> list[Choice]:
        """Raises RequestError. A long prompt takes long, so call it off the event loop."""
        if len(request.prompts) * request.choices_per_prompt > MAX_CHOICES:
            raise RequestError(f"a request may ask for at most {MAX_CHOICES} replies", "n")
        stop_strings = self._stop_strings(request.stop_strings)
        sampling = self._sampling(request)
        choices: list[Choice] = []
        for prompt in request.prompts:
            tokens, phase = self._tokenize(prompt)
            room, boundaries = self.context_tokens - len(tokens), self.text.turn_boundaries(tokens)
            for repeat in range(request.choices_per_prompt):
                choice = Choice(
                    index=len(choices),
                    prompt=tokens,
                    boundaries=boundaries,
                    cache_prompt=request.cache_prompt,
                    max_tokens=min(request.max_tokens or room, room),
                    sampling=Sampling(**sampling, choice=repeat),
                    stop_tokens=frozenset() if request.ignore_eos else self.text.stop_tokens,
                    stop_strings=stop_strings,
                    phase=phase,
                )
                choices.append(choice)
        return choices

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

    def _tokenize(self, prompt: Prompt) -> tuple[list[int], Phase]:
        field, phase = "prompt", Phase.ANSWER
        if isinstance(prompt, Chat):
            field = "messages"
            text, phase = self._render(prompt)
            tokens = self._encode(text, field, add_bos=False)
        elif isinstance(prompt, str):
            tokens = self._encode(prompt, field, add_bos=True)
        else:
            tokens = prompt
        if not tokens:
            raise RequestError("the prompt is empty", field)
        if len(tokens) >= self.context_tokens:
            raise self._too_long(str(len(tokens)), field)
        self._check_tokens(tokens, field)
        return tokens, phase

    def _render(self, chat: Chat) -> tuple[str, Phase]:
        self._tokenizer("messages")
        if (template := self.text.template) is None:
            raise RequestError("this model has no chat template; use /v1/completions", "messages")
        text = template.render(chat.messages, chat.variables)
        return text, phase_after(text) if template.thinks else Phase.ANSWER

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
