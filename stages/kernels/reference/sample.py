"""Choosing tokens: the sampler's state, and the definition that faster backends follow."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from stages.batch import Batch, Span

# Logits are held within ± this, and NaN counts as the lowest, so that no later step meets either.
LOGIT_LIMIT = 1e30
MIX_FACTORS = (0x21F0AAAD, 0x735A2D97)  # a low-bias pair found by the hash-prospector project
BELOW_ONE = 1 - 2**-24
_WORD = 2**32 - 1


class Rules(NamedTuple):
    """How a slot's tokens are chosen, in the form that kernels use. Each field fits 32 bits."""

    temperature: float = 0.0  # 0: greedy
    top_p: float = 1.0
    min_p_gap: float = 0.0  # how far a logit may lie below the highest
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    top_k: int = 0  # 0: off, as it is when greedy
    alternatives: int = -1  # -1: no log-probabilities at all
    prompt_tokens: int = 0
    biased: bool = False
    penalized: bool = False
    key_low: int = 0  # of the noise; signed, like the other half
    key_high: int = 0
    masked: bool = False


@dataclass(frozen=True)
class SamplerState:
    """What each slot's choices depend on. Only a slot that is biased or penalized keeps those rows.

    `counts` has absorbed settled positions only. Later ones are read from `history`, which is
    overwritten by position, so a rollback touches neither.
    """

    rules: list[Rules]
    rule_table: Tensor  # int32 [slots, fields] the bits of `rules`, for kernels in a graph
    bias: Tensor  # [slots, vocab]
    counts: Tensor  # int32 [slots, 2, vocab] in the prompt, then in the reply
    history: Tensor  # int32 [slots, context]
    masks: Tensor  # int32 [outputs, vocab / 32] a bit for each token that a masked slot may choose


def observe(state: SamplerState, batch: Batch) -> None:
    for span in batch.spans:
        if state.rules[span.slot].penalized:
            state.history[span.slot, span.start : span.end] = batch.tokens[span.window_rows]
            recount(state.counts[span.slot], state, span.slot, span.folded, span.settled)


def sample(logits: Tensor, state: SamplerState, batch: Batch, results: Tensor) -> None:
    tokens, logprobs = results[:, 0], results[:, 1].view(torch.float32)
    for output, row in enumerate(batch.output_rows.tolist()):
        span = next(span for span in batch.spans if row < span.first_row + span.rows)
        position, rules = span.start + row - span.first_row, state.rules[span.slot]
        raw = _bounded(logits[output])
        adjusted = _adjust(raw, state, span, position)
        if rules.masked:
            bits = state.masks[output, :, None] >> torch.arange(32, device=raw.device)
            adjusted = adjusted.where(bits.flatten()[: len(raw)] & 1 > 0, -LOGIT_LIMIT)
        token = _choose(adjusted, rules, position)
        tokens[output, 0] = token
        if rules.alternatives >= 0:
            reported = torch.cat([token[None], _likeliest(raw, rules.alternatives)])
            tokens[output, : len(reported)] = reported
            logprobs[output, : len(reported)] = raw[reported] - raw.logsumexp(0)


def gumbel_noise(rules: Rules, position: int, tokens: Tensor) -> Tensor:
    """Return the noise of `tokens` (int64) as candidates to follow the row at `position`."""
    outer = _mix((rules.key_high + position) & _WORD)
    inner = _mix((rules.key_low ^ outer) & _WORD)
    bits = _mix(_mix(tokens ^ inner) ^ outer)
    # The winners are the draws nearest 0, where floats are dense: rare tokens keep their odds.
    uniform = (((bits >> 1).float() + 0.5) * 2**-31).clamp(max=BELOW_ONE)
    return -torch.log(-torch.log1p(-uniform))


def _mix[Words: (int, Tensor)](words: Words) -> Words:
    words = (words ^ (words >> 16)) * MIX_FACTORS[0] & _WORD
    words = (words ^ (words >> 15)) * MIX_FACTORS[1] & _WORD
    return words ^ (words >> 15)


def _bounded(logits: Tensor) -> Tensor:
    return logits.nan_to_num(-LOGIT_LIMIT).clamp_(-LOGIT_LIMIT, LOGIT_LIMIT)


def recount(counts: Tensor, state: SamplerState, slot: int, counted: int, wanted: int) -> None:
    """Turn the counts of a slot's first `counted` positions into those of its first `wanted`."""
    first, end = sorted((counted, wanted))
    tokens = state.history[slot, first:end]
    in_reply = torch.arange(first, end, device=tokens.device) >= state.rules[slot].prompt_tokens
    steps = torch.full_like(tokens, 1 if wanted > counted else -1)
    counts.view(-1).index_add_(0, in_reply * counts.shape[1] + tokens, steps)


def _adjust(logits: Tensor, state: SamplerState, span: Span, position: int) -> Tensor:
    """Apply the bias, and the penalties for the slot's tokens up to and including `position`."""
    rules = state.rules[span.slot]
    if rules.biased:
        logits = _bounded(logits + state.bias[span.slot])
    if not rules.penalized:
        return logits
    counts = state.counts[span.slot].clone()
    recount(counts, state, span.slot, span.settled, position + 1)
    (seen,) = torch.where(counts[0] + counts[1])
    values, in_reply = logits[seen], counts[1, seen]
    penalty = rules.repetition_penalty
    values = torch.where(values < 0, values * penalty, values / penalty)
    values -= in_reply * rules.frequency_penalty + (in_reply > 0) * rules.presence_penalty
    return logits.index_put((seen,), _bounded(values))


def _at_least_kth(logits: Tensor, k: int) -> Tensor:
    """Return, rising, the tokens of the `k` highest logits and any that tie with them."""
    return torch.where(logits >= logits.topk(k).values[-1])[0]


def _likeliest(logits: Tensor, count: int) -> Tensor:
    tokens = _at_least_kth(logits, max(count, 1))
    return tokens[logits[tokens].argsort(descending=True, stable=True)[:count]]


def _choose(logits: Tensor, rules: Rules, position: int) -> Tensor:
    if not rules.temperature:
        return logits.argmax()
    if rules.top_k:
        tokens = _at_least_kth(logits, rules.top_k)
        logits = logits[tokens]
    else:
        tokens = torch.arange(len(logits), device=logits.device)
    top = logits.max()
    scores = logits + rules.temperature * gumbel_noise(rules, position, tokens)
    winner = scores.masked_fill_(logits < top - rules.min_p_gap, -torch.inf).argmax()
    if rules.top_p < 1:
        # A token is in the nucleus if likelier ones hold less than top_p. If the winner is not,
        # only those can be, so they compete again. That takes a round or two, and no sort.
        masses = ((logits - top) / rules.temperature).exp()
        budget = rules.top_p * masses.sum()
        while (masses * (likelier := logits > logits[winner])).sum() >= budget:
            winner = scores.masked_fill_(~likelier, -torch.inf).argmax()
    return tokens[winner]
