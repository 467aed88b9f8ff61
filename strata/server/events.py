"""What the core tells an adapter about a request's replies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from stages.messages import Sample


class Ending(Struct, frozen=True, kw_only=True):
    reason: Literal["stop", "length"]
    prompt_tokens: int
    reply_tokens: int
    prompt_seconds: float
    decode_seconds: float  # from the first token to the last


class Delta(Struct, frozen=True):
    """What one step adds to one reply. The text may lag behind the samples."""

    choice: int
    reasoning: str
    content: str
    samples: list[Sample]
    offsets: list[int]  # for each sample, the characters generated before it
    ending: Ending | None


def join_deltas(deltas: Sequence[Delta]) -> Delta:
    """All of one reply's deltas as one."""
    return Delta(
        deltas[0].choice,
        "".join(delta.reasoning for delta in deltas),
        "".join(delta.content for delta in deltas),
        [sample for delta in deltas for sample in delta.samples],
        [offset for delta in deltas for offset in delta.offsets],
        deltas[-1].ending,
    )


def timings(endings: Sequence[Ending]) -> dict[str, float]:
    """The work behind some replies, summed, under llama.cpp's names."""
    prompt_tokens = sum(ending.prompt_tokens for ending in endings)
    reply_tokens = sum(ending.reply_tokens for ending in endings)
    prompt_seconds = sum(ending.prompt_seconds for ending in endings)
    decode_seconds = sum(ending.decode_seconds for ending in endings)
    # A reply's first token comes out of the prompt's time.
    decoded_tokens = reply_tokens - len(endings)
    return {
        "cache_n": 0,
        "prompt_n": prompt_tokens,
        "prompt_ms": prompt_seconds * 1e3,
        "prompt_per_second": prompt_tokens / prompt_seconds if prompt_seconds else 0.0,
        "predicted_n": reply_tokens,
        "predicted_ms": decode_seconds * 1e3,
        "predicted_per_second": decoded_tokens / decode_seconds if decode_seconds else 0.0,
        "draft_n": 0,
        "draft_n_accepted": 0,
        "guess_n": 0,
        "guess_n_held": 0,
    }
