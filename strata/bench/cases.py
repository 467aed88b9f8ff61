"""What a benchmark asks of the server."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct, structs

from strata.settings import SettingsError

# Depth 0 still needs a prompt, and one of a single token would count as a decode window.
SHORTEST_PROMPT = 2
DECODE_TOKENS = 128
REPEAT_PROMPT_TOKENS = 32
STREAM_PROMPT_TOKENS = 512
AGENT_PROMPT_TOKENS = 4000  # the most that a conversation grows to
AGENT_REPLY_TOKENS = 32
MAX_CONVERSATIONS = 256

_RECORD = {
    "kind": {"enum": ["bug", "feature", "question"]},
    "urgent": {"type": "boolean"},
    "rank": {"type": "integer", "minimum": 0, "maximum": 9999},
    "summary": {"type": "string"},
}
# A schema excludes `ignore_eos`, so it asks for more records than any reply can hold.
SCHEMA = {
    "type": "array",
    "minItems": 10_000,
    "items": {
        "type": "object",
        "properties": _RECORD,
        "required": list(_RECORD),
        "additionalProperties": False,
    },
}
# What each mode adds to a request.
MODES: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "penalties": {"presence_penalty": 1.5, "frequency_penalty": 0.1, "repetition_penalty": 1.05},
    "logprobs": {"logprobs": 5},
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
}


class Case(Struct, frozen=True):
    kind: Literal["decode", "text", "repeat", "streams", "prompt", "stall", "agents"]
    prompt_tokens: int
    decode_tokens: int = 0  # after the first token, which the prompt's last window gives
    conversations: int = 1
    mode: str | None = None  # of MODES

    def __str__(self) -> str:
        prompt, decode = f"{self.prompt_tokens:,}", f"{self.decode_tokens:,}"
        deep = self.prompt_tokens > SHORTEST_PROMPT
        return {
            "decode": f"decode {decode}"
            + f" at depth {prompt}" * deep
            + f", {self.mode}" * bool(self.mode),
            "text": f"decode {decode} after --prompt",
            "repeat": f"repeat {decode}",
            "streams": f"{self.conversations} streams {prompt}+{decode}",
            "prompt": f"prompt of {prompt}",
            "stall": f"stream beside a prompt of {prompt}",
            "agents": f"{self.conversations} agents up to {prompt} tokens",
        }[self.kind]

    @property
    def slots(self) -> int:
        """The requests that run at once. Agents take turns."""
        return 1 if self.kind == "agents" else self.conversations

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
    greedy: bool = False
    text: str = ""  # the prompt of a "text" case
    cache_depth: bool = False  # a depth's prompt is read once, in the warm-up
    seed: int | None = None  # with one, every server gets the same requests

    @property
    def sampling(self) -> dict[str, float]:
        # A greedy reply soon loops on a few tokens and their experts, which flatters every cache.
        if self.greedy:
            return {"temperature": 0}
        return {"temperature": 1, "top_k": 20, "top_p": 0.95}


def plan_cases(
    *,
    prompt_tokens: str,
    depths: str,
    decode_tokens: int,
    streams: str,
    text: str | None = None,
    modes: str | None = None,
    repeat_token: bool = False,
    stream_prompt: int = STREAM_PROMPT_TOKENS,
    stream_decode: int = DECODE_TOKENS,
    stall_prompt: int = 0,
    agents: int = 0,
) -> list[Case]:
    cases = [
        Case("decode", max(depth, SHORTEST_PROMPT), decode_tokens)
        for depth in _counts("--depth", depths)
        if decode_tokens
    ]
    reply_tokens = decode_tokens or DECODE_TOKENS
    if text is not None:
        cases.insert(0, Case("text", SHORTEST_PROMPT, reply_tokens))
    cases += [Case("decode", SHORTEST_PROMPT, reply_tokens, mode=mode) for mode in _modes(modes)]
    if repeat_token:
        cases.append(Case("repeat", REPEAT_PROMPT_TOKENS, reply_tokens))
    counts = _counts("--streams", streams)
    if max(counts) > MAX_CONVERSATIONS:
        raise SettingsError(f"--streams takes at most {MAX_CONVERSATIONS}, not {max(counts)}")
    cases += [Case("streams", stream_prompt, stream_decode, n) for n in counts if n]
    cases += [Case("prompt", n) for n in _counts("--prompt-tokens", prompt_tokens) if n]
    if stall_prompt:
        cases.append(Case("stall", stall_prompt, conversations=2))
    if agents:
        cases.append(Case("agents", AGENT_PROMPT_TOKENS, AGENT_REPLY_TOKENS - 1, agents))
    if not cases:
        raise SettingsError("--decode-tokens 0 and --prompt-tokens 0 leave nothing to time")
    return cases


def _modes(text: str | None) -> list[str]:
    names = [] if text is None else [word.strip() for word in text.split(",")]
    if not set(names) <= MODES.keys():
        raise SettingsError(f"--modes needs a list out of {','.join(MODES)}, not {text!r}")
    return names


def _counts(flag: str, text: str) -> list[int]:
    # 4,096 is one number to some people and two to this list, so a leading zero is refused.
    words = [word.strip() for word in text.split(",")]
    if not all(re.fullmatch(r"0|[1-9]\d{0,8}", word) for word in words):
        raise SettingsError(f"{flag} needs whole numbers such as 512,4096, not {text!r}")
    return [int(word) for word in words]
