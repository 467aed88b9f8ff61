"""What a benchmark asks of the server."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, structs

from strata.settings import SettingsError

# Depth 0 still needs a prompt, and one of a single token would count as a decode window.
SHORTEST_PROMPT = 2


class Case(Struct, frozen=True):
    kind: Literal["decode", "prompt"]
    prompt_tokens: int
    decode_tokens: int = 0  # after the first token, which the prompt's last window gives

    def __str__(self) -> str:
        if self.kind == "prompt":
            return f"prompt of {self.prompt_tokens:,}"
        deep = self.prompt_tokens > SHORTEST_PROMPT
        return f"decode {self.decode_tokens:,}" + f" at depth {self.prompt_tokens:,}" * deep

    def fitted(self, context_tokens: int) -> Case:
        """The case, cut so that the prompt and the whole reply fit the context."""
        decode = min(self.decode_tokens, max(context_tokens - 1 - SHORTEST_PROMPT, 1))
        prompt = min(self.prompt_tokens, context_tokens - 1 - decode)
        if prompt < 1:
            raise SettingsError(f"a context of {context_tokens} tokens is too short to time {self}")
        return structs.replace(self, prompt_tokens=prompt, decode_tokens=decode)


class Workload(Struct, frozen=True):
    cases: Sequence[Case]
    repeats: int
    greedy: bool

    @property
    def sampling(self) -> dict[str, float]:
        # A greedy reply soon loops on a few tokens and their experts, which flatters every cache.
        if self.greedy:
            return {"temperature": 0}
        return {"temperature": 1, "top_k": 20, "top_p": 0.95}


def plan_cases(prompt_tokens: str, depths: str, decode_tokens: int) -> list[Case]:
    decodes = [
        Case("decode", max(depth, SHORTEST_PROMPT), decode_tokens)
        for depth in _counts("--depth", depths)
        if decode_tokens
    ]
    prompts = [Case("prompt", n) for n in _counts("--prompt-tokens", prompt_tokens) if n]
    if not decodes and not prompts:
        raise SettingsError("--decode-tokens 0 and --prompt-tokens 0 leave nothing to time")
    return decodes + prompts


def _counts(flag: str, text: str) -> list[int]:
    # 4,096 is one number to some people and two to this list, so a leading zero is refused.
    words = [word.strip() for word in text.split(",")]
    if not all(re.fullmatch(r"0|[1-9]\d{0,8}", word) for word in words):
        raise SettingsError(f"{flag} needs whole numbers such as 512,4096, not {text!r}")
    return [int(word) for word in words]
