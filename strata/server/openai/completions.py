"""POST /v1/completions"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from strata.server.body import Unread, decode_object, read_fields
from strata.server.events import Delta
from strata.server.openai.common import UNREAD, Alternatives, Body, OpenAIExchange, finite
from strata.server.request import Prompt, ServedModel
from strata.text.errors import RequestError

_UNREAD: Unread = {**UNREAD, "suffix": ("",), "chat_template_kwargs": ({},)}


class _CompletionBody(Body, frozen=True, kw_only=True):
    prompt: str | list[int | str | list[int]]
    logprobs: Alternatives | None = None


def _read_prompts(prompt: str | list[Any]) -> Sequence[Prompt]:
    if isinstance(prompt, str) or (kinds := set(map(type, prompt))) <= {int}:
        return [prompt]
    if int in kinds:
        raise RequestError("`prompt` mixes token ids with whole prompts", "prompt")
    return prompt


class CompletionExchange(OpenAIExchange):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, model: ServedModel, data: bytes) -> None:
        body = read_fields(decode_object(data), _CompletionBody, _UNREAD)
        super().__init__(model, body, _read_prompts(body.prompt), body.logprobs)

    def _text(self, delta: Delta) -> dict[str, Any]:
        return {"text": delta.text("content")}

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        return {
            "tokens": [self._label(sample.token) for sample in delta.samples],
            "token_logprobs": [finite(sample.logprob) for sample in delta.samples],
            # In this API the chosen token is always among the alternatives.
            "top_logprobs": [
                {
                    self._label(token): finite(logprob)
                    for token, logprob in (*sample.alternatives, (sample.token, sample.logprob))
                }
                for sample in delta.samples
            ],
            "text_offset": delta.offsets,
        }
