"""Sampling in two kernels, whose grids do not depend on any request's settings.

`survey_logits` spreads a row over the whole GPU. `_choose_token` has one program a row, and reads
only the logits that the survey points to.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from stages.batch import Batch
from stages.kernels.gpu.intrinsics import await_inputs
from stages.kernels.gpu.launch import Launcher
from stages.kernels.gpu.sample_candidates import (
    ABSENT,
    GROUP,
    WARPS,
    Candidates,
    Row,
    bounded,
    entry,
    entry_token,
    entry_value,
    gather,
    gather_highest,
    just_above,
    kth_floor,
    mass,
    no_entry,
)
from stages.kernels.gpu.sample_rules import gumbel_noise, load_rules, locate
from stages.kernels.gpu.sample_survey import BLOCK, record_tokens, survey_logits, top_and_mass
from stages.kernels.reference.sample import Rules, SamplerState

_OUTPUTS_AT_ONCE = 32  # each takes three times its logits in scratch memory
_TILE = tl.constexpr(1024)  # candidates that compete at a time


def observe(launch: Launcher, state: SamplerState, batch: Batch) -> None:
    launch(
        record_tokens,
        (batch.shape.tiles,),
        *(batch.tokens, batch.tile_table, batch.span_table),
        *(state.rule_table, state.counts, state.history),
        VOCAB=state.counts.shape[-1],
        CONTEXT=state.history.shape[1],
        num_warps=2,
    )


def sample(
    launch: Launcher, logits: Tensor, state: SamplerState, batch: Batch, results: Tensor
) -> None:
    assert logits.is_contiguous()
    outputs, vocab = min(len(logits), _OUTPUTS_AT_ONCE), logits.shape[1]
    blocks = triton.cdiv(vocab, BLOCK.value)
    room = triton.next_power_of_2(blocks)
    groups = room * BLOCK.value // GROUP.value
    survey = (
        logits.new_empty((outputs, vocab)),  # adjusted logits
        logits.new_empty((outputs, 2, groups)),  # groups' maxima: adjusted, then raw
        logits.new_empty((outputs, 2, 2, room)),  # blocks' maxima and masses, likewise
        logits.new_empty((outputs, room), dtype=torch.int64),  # blocks' winners
    )
    candidates = Candidates(
        logits.new_empty((outputs, vocab)),
        logits.new_empty((outputs, vocab), dtype=torch.int32),
        logits.new_empty((outputs, groups), dtype=torch.int32),
    )
    sizes = {"VOCAB": vocab, "BLOCKS": room, "GROUPS": groups}
    for first in range(0, len(logits), outputs):
        run = slice(first, first + outputs)
        rows = batch.output_rows[run]
        inputs = logits[run], rows, batch.segment_of, batch.span_table, state.rule_table
        launch(
            survey_logits,
            (blocks, len(rows)),
            *(*inputs, state.bias, state.counts, state.history, state.masks[run], *survey),
            CONTEXT=state.history.shape[1],
            **sizes,
            num_warps=8,
        )
        launch(
            _choose_token,
            (len(rows),),
            *(*inputs, *survey, *candidates, results[run]),
            WIDTH=results.shape[-1],
            **sizes,
            num_warps=WARPS,
        )


@triton.jit
def _draw(
    listed: Candidates, count: tl.tensor, floor: tl.tensor, rules: Rules, position: tl.tensor
) -> tl.tensor:
    """Return the token that wins among the listed ones that reach `floor`."""
    best = tl.full([_TILE], no_entry(), tl.int64)
    for first in range(0, count, _TILE):
        lanes = first + tl.arange(0, _TILE)
        values = tl.load(listed.logits + lanes, lanes < count, ABSENT)
        tokens = tl.load(listed.tokens + lanes, lanes < count, 0)
        scores = values + rules.temperature * gumbel_noise(rules, position, tokens)
        best = tl.maximum(best, entry(tl.where(values >= floor, scores, ABSENT), tokens))
    return entry_token(tl.max(best))


@triton.jit
def _filter(
    token: tl.tensor,
    row: Row,
    sums: tl.tensor,
    listed: Candidates,
    rules: Rules,
    position: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCKS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tl.tensor:
    """Return the winner among the tokens that the filters keep. Without top-k, `token` beat all."""
    top, total = top_and_mass(sums, rules.temperature, VOCAB, BLOCKS)
    floor = top - rules.min_p_gap
    count = 0
    if rules.top_k > 0:
        count = gather_highest(row, top, rules.top_k, listed, VOCAB, GROUPS)
        kth = kth_floor(listed, count, top, rules.top_k)
        total = mass(listed, count, kth, top, rules.temperature)
        token = _draw(listed, count, tl.maximum(floor, kth), rules, position)
    # A winner that min-p or top-p drops leaves only likelier tokens, which compete again.
    value = tl.load(row.logits + token)
    in_doubt = (value < floor) | ((rules.top_p < 1) & (value < top))
    while in_doubt:
        likelier = tl.maximum(floor, just_above(value))
        if rules.top_k == 0:
            count = gather(row, likelier, listed, VOCAB, GROUPS)
        ahead = mass(listed, count, likelier, top, rules.temperature)
        in_doubt = (value < floor) | (ahead >= rules.top_p * total)
        if in_doubt:
            token = _draw(listed, count, likelier, rules, position)
            value = tl.load(row.logits + token)
            in_doubt = (rules.top_p < 1) & (value < top)
    return token


@triton.jit
def _report(
    token: tl.tensor,
    raw: Row,
    sums: tl.tensor,
    listed: Candidates,
    alternatives: tl.tensor,
    result: tl.tensor,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCKS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Store the token's log-probability, and the likeliest tokens with theirs."""
    top, total = top_and_mass(sums, 1.0, VOCAB, BLOCKS)
    logprobs = (result + WIDTH).to(tl.pointer_type(tl.float32))
    tl.store(logprobs, bounded(tl.load(raw.logits + token)) - top - tl.log(total))
    if alternatives > 0:
        count = gather_highest(raw, top, alternatives, listed, VOCAB, GROUPS)
        previous = entry(just_above(top), token)
        for rank in range(1, 1 + alternatives):
            best = no_entry()
            for first in range(0, count, _TILE):
                lanes = first + tl.arange(0, _TILE)
                values = tl.load(listed.logits + lanes, lanes < count, ABSENT)
                entries = entry(values, tl.load(listed.tokens + lanes, lanes < count, 0))
                best = tl.maximum(best, tl.max(tl.where(entries < previous, entries, no_entry())))
            tl.store(result + rank, entry_token(best))
            tl.store(logprobs + rank, entry_value(best) - top - tl.log(total))
            previous = best


@triton.jit
def _choose_token(
    logits: tl.tensor,
    output_rows: tl.tensor,
    segment_of: tl.tensor,
    span_table: tl.tensor,
    rule_table: tl.tensor,
    adjusted: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
    winners: tl.tensor,
    listed_logits: tl.tensor,
    listed_tokens: tl.tensor,
    listed_groups: tl.tensor,
    results: tl.tensor,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCKS: tl.constexpr,
    GROUPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    output = tl.program_id(0)
    slot, position, _ = locate(output, output_rows, segment_of, span_table)
    rules = load_rules(rule_table, slot)
    offset = output * VOCAB
    listed = Candidates(
        listed_logits + offset, listed_tokens + offset, listed_groups + output * GROUPS
    )
    maxima += output * 2 * GROUPS
    sums += output * 4 * BLOCKS
    result = results + output * 2 * WIDTH
    await_inputs(PDL)

    token = 0
    if rules.top_k == 0:
        blocks = tl.arange(0, BLOCKS)
        entries = tl.load(winners + output * BLOCKS + blocks, blocks * BLOCK < VOCAB, no_entry())
        token = entry_token(tl.max(entries))
    if rules.temperature > 0:
        surveyed = Row(adjusted + offset, maxima)
        token = _filter(token, surveyed, sums, listed, rules, position, VOCAB, BLOCKS, GROUPS)
    tl.store(result, token)
    if rules.alternatives >= 0:
        raw, sums = Row(logits + offset, maxima + GROUPS), sums + 2 * BLOCKS
        _report(token, raw, sums, listed, rules.alternatives, result, WIDTH, VOCAB, BLOCKS, GROUPS)
