"""What the core tells an adapter about a request's replies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from stages.messages import Sample
from strata.driver.protocol import Output
from strata.text.parts import Kind, Part, join_parts


class Ending(Struct, frozen=True, kw_only=True):
    reason: Literal["stop", "length", "tool_calls"]
    stop_string: str | None
    prompt_tokens: int
    reply_tokens: int
    thinking_tokens: int
    last_output: Output  # it holds the job's times and totals


class Delta(Struct, frozen=True):
    """What one step adds to one reply. The text may lag behind the samples."""

    choice: int
    parts: list[Part]
    samples: list[Sample]
    offsets: list[int]  # for each sample, the characters generated before it
    ending: Ending | None

    def text(self, kind: Kind) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)


def join_deltas(deltas: Sequence[Delta]) -> Delta:
    """All of one reply's deltas as one."""
    return Delta(
        deltas[0].choice,
        join_parts(part for delta in deltas for part in delta.parts),
        [sample for delta in deltas for sample in delta.samples],
        [offset for delta in deltas for offset in delta.offsets],
        deltas[-1].ending,
    )


def timings(endings: Sequence[Ending]) -> dict[str, float]:
    """The work behind some replies, summed, under llama.cpp's names."""
    outputs = [ending.last_output for ending in endings]
    cached_tokens = sum(output.cached_tokens for output in outputs)
    computed_tokens = sum(ending.prompt_tokens for ending in endings) - cached_tokens
    reply_tokens = sum(ending.reply_tokens for ending in endings)
    prompt_seconds = sum(output.prompt_seconds for output in outputs)
    decode_seconds = sum(output.decode_seconds for output in outputs)
    # A reply's first token comes out of the prompt's time.
    decoded_tokens = reply_tokens - len(endings)
    return {
        "cache_n": cached_tokens,
        "prompt_n": computed_tokens,
        "prompt_ms": prompt_seconds * 1e3,
        "prompt_per_second": computed_tokens / prompt_seconds if prompt_seconds else 0.0,
        "predicted_n": reply_tokens,
        "predicted_ms": decode_seconds * 1e3,
        "predicted_per_second": decoded_tokens / decode_seconds if decode_seconds else 0.0,
        "draft_n": sum(output.drafted_tokens for output in outputs),
        "draft_n_accepted": sum(output.accepted_tokens for output in outputs),
        "guess_n": sum(output.guesses for output in outputs),
        "guess_n_held": sum(output.held_guesses for output in outputs),
    }
