"""Sampling in two kernels, whose grids do not depend on any request's settings.

`_survey` spreads a row over the whole GPU: it adjusts the logits and sums them up by block and by
group. `_choose` has one program a row, and reads only the logits that those summaries point to.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from stages.batch import Batch
from stages.kernels.gpu.candidates import (
    ABSENT,
    GROUP,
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
from stages.kernels.gpu.history import TILE_ROWS, load_span, load_tile
from stages.kernels.gpu.intrinsics import await_inputs
from stages.kernels.gpu.launch import Launcher
from stages.kernels.reference.sample import BELOW_ONE, MIX_FACTORS, Rules, SamplerState

_OUTPUTS_AT_ONCE = 32  # each takes three times its logits in scratch memory
_BLOCK = tl.constexpr(2048)  # tokens that one program surveys
_TILE = tl.constexpr(1024)  # candidates that compete at a time
_RULE_FIELDS = tl.constexpr(len(Rules._fields))
_BELOW_ONE = tl.constexpr(BELOW_ONE)
_FIRST_FACTOR, _SECOND_FACTOR = map(tl.constexpr, MIX_FACTORS)


def observe(launch: Launcher, state: SamplerState, batch: Batch) -> None:
    launch(
        _observe,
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
    outputs, vocab = min(len(logits), _OUTPUTS_AT_ONCE), logits.shape[1]
    blocks = triton.cdiv(vocab, _BLOCK.value)
    room = triton.next_power_of_2(blocks)
    groups = room * _BLOCK.value // GROUP.value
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
            _survey,
            (blocks, len(rows)),
            *(*inputs, state.bias, state.counts, state.history, *survey),
            CONTEXT=state.history.shape[1],
            **sizes,
            num_warps=8,
        )
        launch(
            _choose,
            (len(rows),),
            *(*inputs, *survey, *candidates, results[run]),
            WIDTH=results.shape[-1],
            **sizes,
            num_warps=16,
        )


@triton.jit
def _locate(
    output: tl.tensor, output_rows: tl.tensor, segment_of: tl.tensor, span_table: tl.tensor
) -> tl.tuple:
    """Return an output's slot, its row's position, and how many positions are settled."""
    row = tl.load(output_rows + output)
    slot, start, first_row, _, _, settled = load_span(span_table, tl.load(segment_of + row))
    return slot, start + row - first_row, settled


@triton.jit
def _load_rules(rule_table: tl.tensor, slot: tl.tensor) -> Rules:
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


@triton.jit
def _observe(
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
    rules = _load_rules(rule_table, slot)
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
    tl.store(maxima + block * (_BLOCK // GROUP) + tl.arange(0, _BLOCK // GROUP), by_group)
    top = tl.max(by_group)
    tl.store(sums + block, top)
    tl.store(sums + BLOCKS + block, tl.sum(tl.sum(tl.exp((values - top) / temperature), 1)))


@triton.jit
def _total(
    sums: tl.tensor, temperature: tl.tensor, VOCAB: tl.constexpr, BLOCKS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return a row's top and mass, from those of its blocks."""
    blocks = tl.arange(0, BLOCKS)
    tops = tl.load(sums + blocks, blocks * _BLOCK < VOCAB, ABSENT)
    masses = tl.load(sums + BLOCKS + blocks, blocks * _BLOCK < VOCAB, 0)
    top = tl.max(tops)
    return top, tl.sum(masses * tl.exp((tops - top) / temperature))


@triton.jit
def _survey(
    logits: tl.tensor,
    output_rows: tl.tensor,
    segment_of: tl.tensor,
    span_table: tl.tensor,
    rule_table: tl.tensor,
    bias: tl.tensor,
    counts: tl.tensor,
    history: tl.tensor,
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
    slot, position, settled = _locate(output, output_rows, segment_of, span_table)
    rules = _load_rules(rule_table, slot)
    firsts = block * _BLOCK + tl.arange(0, _BLOCK // GROUP) * GROUP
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
    values = tl.where(real, values, ABSENT)
    if rules.temperature > 0:
        tl.store(adjusted + output * VOCAB + tokens, values, real)
        _summarize(values, rules.temperature, maxima, sums, BLOCKS)
    if rules.top_k == 0:
        if rules.temperature > 0:
            values += rules.temperature * gumbel_noise(rules, position, tokens)
        tl.store(winners + output * BLOCKS + block, tl.max(tl.max(entry(values, tokens), 1)))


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
    top, total = _total(sums, rules.temperature, VOCAB, BLOCKS)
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
    top, total = _total(sums, 1.0, VOCAB, BLOCKS)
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
def _choose(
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
    slot, position, _ = _locate(output, output_rows, segment_of, span_table)
    rules = _load_rules(rule_table, slot)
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
        entries = tl.load(winners + output * BLOCKS + blocks, blocks * _BLOCK < VOCAB, no_entry())
        token = entry_token(tl.max(entries))
    if rules.temperature > 0:
        surveyed = Row(adjusted + offset, maxima)
        token = _filter(token, surveyed, sums, listed, rules, position, VOCAB, BLOCKS, GROUPS)
    tl.store(result, token)
    if rules.alternatives >= 0:
        raw, sums = Row(logits + offset, maxima + GROUPS), sums + 2 * BLOCKS
        _report(token, raw, sums, listed, rules.alternatives, result, WIDTH, VOCAB, BLOCKS, GROUPS)
