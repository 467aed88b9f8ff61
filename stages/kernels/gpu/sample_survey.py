"""Counts tokens for the penalties, adjusts logits, and sums them up by block and by group."""

from __future__ import annotations

import triton
import triton.language as tl

from stages.kernels.gpu.history import TILE_ROWS, load_tile
from stages.kernels.gpu.intrinsics import await_inputs
from stages.kernels.gpu.sample_candidates import ABSENT, GROUP, bounded, entry
from stages.kernels.gpu.sample_rules import gumbel_noise, load_rules, locate
from stages.kernels.reference.sample import LOGIT_LIMIT, Rules

BLOCK = tl.constexpr(2048)  # tokens that one program surveys
_LOWEST = tl.constexpr(-LOGIT_LIMIT)


@triton.jit
def _count(
    counts: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    end: tl.tensor,
    rules: Rules,
    VOCAB: tl.constexpr,
) -> None:
    plane = tl.where(positions >= rules.prompt_tokens, VOCAB, 0)
    tl.atomic_add(counts + plane + tokens, 1, positions < end, sem="relaxed")


@triton.jit
def record_tokens(
    tokens: tl.tensor,
    tile_table: tl.tensor,
    span_table: tl.tensor,
    rule_table: tl.tensor,
    counts: tl.tensor,
    history: tl.tensor,
    VOCAB: tl.constexpr,
    CONTEXT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    span, first, first_row, rows = load_tile(tile_table, span_table, tl.program_id(0))
    slot, start, _, _, folded, settled = span
    rules = load_rules(rule_table, slot)
    counts += slot * 2 * VOCAB
    history += slot * CONTEXT
    await_inputs(PDL)
    if rules.penalized:
        lanes = tl.arange(0, TILE_ROWS)
        fresh = tl.load(tokens + first_row + lanes, lanes < rows, 0)
        tl.store(history + first + lanes, fresh, lanes < rows)
        _count(counts, fresh, first + lanes, settled, rules, VOCAB)
        if first == start:  # also the rows that earlier windows left unsettled
            end = tl.minimum(start, settled)
            for oldest in range(folded, end, TILE_ROWS):
                kept = tl.load(history + oldest + lanes, oldest + lanes < end, 0)
                _count(counts, kept, oldest + lanes, end, rules, VOCAB)


@triton.jit
def _penalize(
    values: tl.tensor,
    tokens: tl.tensor,
    counts: tl.tensor,
    history: tl.tensor,
    rules: Rules,
    counted: tl.tensor,
    wanted: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """Penalize for the first `wanted` positions, given the counts of the first `counted`."""
    in_reply = tl.load(counts + VOCAB + tokens, tokens < VOCAB, 0)
    in_all = tl.load(counts + tokens, tokens < VOCAB, 0) + in_reply
    for position in range(tl.minimum(counted, wanted), tl.maximum(counted, wanted)):
        steps = tl.where(
            tokens == tl.load(history + position), tl.where(wanted > counted, 1, -1), 0
        )
        in_all += steps
        in_reply += tl.where(position >= rules.prompt_tokens, steps, 0)
    penalty = rules.repetition_penalty
    scaled = tl.where(values < 0, values * penalty, values / penalty)
    scaled -= in_reply * rules.frequency_penalty + tl.where(in_reply > 0, rules.presence_penalty, 0)
    return tl.where(in_all > 0, bounded(scaled), values)


@triton.jit
def _summarize(
    values: tl.tensor,
    temperature: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    """Store a block's maxima by group, its top, and its mass where that top's is 1."""
    block = tl.program_id(0)
    by_group = tl.max(values, 1)
    tl.store(maxima + block * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP), by_group)
    top = tl.max(by_group)
    tl.store(sums + block, top)
    tl.store(sums + BLOCKS + block, tl.sum(tl.sum(tl.exp((values - top) / temperature), 1)))


@triton.jit
def top_and_mass(
    sums: tl.tensor, temperature: tl.tensor, VOCAB: tl.constexpr, BLOCKS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return a row's top and mass, from those of its blocks."""
    blocks = tl.arange(0, BLOCKS)
    tops = tl.load(sums + blocks, blocks * BLOCK < VOCAB, ABSENT)
    masses = tl.load(sums + BLOCKS + blocks, blocks * BLOCK < VOCAB, 0)
    top = tl.max(tops)
    return top, tl.sum(masses * tl.exp((tops - top) / temperature))


@triton.jit
def survey_logits(
    logits: tl.tensor,
    output_rows: tl.tensor,
    segment_of: tl.tensor,
    span_table: tl.tensor,
    rule_table: tl.tensor,
    bias: tl.tensor,
    counts: tl.tensor,
    history: tl.tensor,
    masks: tl.tensor,
    adjusted: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
    winners: tl.tensor,
    CONTEXT: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCKS: tl.constexpr,
    GROUPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    block, output = tl.program_id(0), tl.program_id(1)
    slot, position, settled = locate(output, output_rows, segment_of, span_table)
    rules = load_rules(rule_table, slot)
    firsts = block * BLOCK + tl.arange(0, BLOCK // GROUP) * GROUP
    tokens = firsts[:, None] + tl.arange(0, GROUP)
    real = tokens < VOCAB
    maxima += output * 2 * GROUPS
    sums += output * 4 * BLOCKS
    await_inputs(PDL)

    values = bounded(tl.load(logits + output * VOCAB + tokens, real, 0))
    if rules.alternatives >= 0:
        _summarize(tl.where(real, values, ABSENT), 1.0, maxima + GROUPS, sums + 2 * BLOCKS, BLOCKS)
    if rules.biased:
        values = bounded(values + tl.load(bias + slot * VOCAB + tokens, real, 0))
    if rules.penalized:
        counts += slot * 2 * VOCAB
        history += slot * CONTEXT
        values = _penalize(values, tokens, counts, history, rules, settled, position + 1, VOCAB)
    if rules.masked:
        bits = tl.load(masks + output * tl.cdiv(VOCAB, 32) + tokens // 32, real, 0) >> tokens % 32
        values = tl.where((bits & 1) > 0, values, _LOWEST)
    values = tl.where(real, values, ABSENT)
    if rules.temperature > 0:
        tl.store(adjusted + output * VOCAB + tokens, values, real)
        _summarize(values, rules.temperature, maxima, sums, BLOCKS)
    if rules.top_k == 0:
        if rules.temperature > 0:
            values += rules.temperature * gumbel_noise(rules, position, tokens)
        tl.store(winners + output * BLOCKS + block, tl.max(tl.max(entry(values, tokens), 1)))
