"""What the sampling kernels know of an output: its place, its rules and its noise."""

from __future__ import annotations

import triton
import triton.language as tl

from stages.kernels.gpu.history import load_span
from stages.kernels.reference.sample import BELOW_ONE, MIX_FACTORS, Rules

_RULE_FIELDS = tl.constexpr(len(Rules._fields))
_BELOW_ONE = tl.constexpr(BELOW_ONE)
_FIRST_FACTOR, _SECOND_FACTOR = map(tl.constexpr, MIX_FACTORS)


@triton.jit
def locate(
    output: tl.tensor, output_rows: tl.tensor, segment_of: tl.tensor, span_table: tl.tensor
) -> tl.tuple:
    """Return an output's slot, its row's position, and how many positions are settled."""
    row = tl.load(output_rows + output)
    slot, start, first_row, _, _, settled = load_span(span_table, tl.load(segment_of + row))
    return slot, start + row - first_row, settled


@triton.jit
def load_rules(rule_table: tl.tensor, slot: tl.tensor) -> Rules:
    integers = rule_table + slot * _RULE_FIELDS
    floats = integers.to(tl.pointer_type(tl.float32))
    return Rules(
        temperature=tl.load(floats),
        top_p=tl.load(floats + 1),
        min_p_gap=tl.load(floats + 2),
        repetition_penalty=tl.load(floats + 3),
        presence_penalty=tl.load(floats + 4),
        frequency_penalty=tl.load(floats + 5),
        top_k=tl.load(integers + 6),
        alternatives=tl.load(integers + 7),
        prompt_tokens=tl.load(integers + 8),
        biased=tl.load(integers + 9) != 0,
        penalized=tl.load(integers + 10) != 0,
        key_low=tl.load(integers + 11),
        key_high=tl.load(integers + 12),
        masked=tl.load(integers + 13) != 0,
    )


@triton.jit
def _mix(words: tl.tensor) -> tl.tensor:
    words = words.to(tl.uint32)
    words = (words ^ (words >> 16)) * _FIRST_FACTOR
    words = (words ^ (words >> 15)) * _SECOND_FACTOR
    return words ^ (words >> 15)


@triton.jit
def gumbel_noise(rules: Rules, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Return the noise of `tokens` as candidates to follow the row at `position`."""
    outer = _mix(rules.key_high + position)
    inner = _mix(rules.key_low ^ outer)
    bits = _mix(_mix(tokens ^ inner) ^ outer)
    u = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2**-31, _BELOW_ONE)
    # -log1p(-u), which Triton's interpreter lacks. Near 0, 1 - u would round the draw away.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return -tl.log(tl.where(u < 2**-4, series, -tl.log(1 - u)))
