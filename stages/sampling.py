"""Turns the last stage's logits into tokens, without leaving the device."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import replace
from hashlib import blake2b

import torch
from torch import Tensor

from stages.batch import Batch
from stages.batch_buffer import aligned_rows
from stages.kernels.reference import Kernels
from stages.kernels.reference.sample import LOGIT_LIMIT, Rules, SamplerState, recount
from stages.messages import MAX_TOP_LOGPROBS, Admission, Capacity, Draft, Sample, Segment
from stages.state.sizes import most_outputs, with_scratch

_RULE_BITS = struct.Struct("".join("f" if isinstance(field, float) else "i" for field in Rules()))
_VANISHING = 1e-6  # a temperature or top-p below this is greedy


class Sampler:
    """Each slot's sampling state. `observe` and `sample` may be captured in a CUDA graph.

    Logits get the bias, then the repetition, presence and frequency penalties, then the mask,
    temperature, top-k, top-p and min-p. Tokens that tie at a filter's edge are all kept. The noise
    depends on seed, choice, position and token alone, so no batching or drafting changes a reply.
    """

    def __init__(self, kernels: Kernels, vocab: int, capacity: Capacity) -> None:
        self._kernels, self._vocab = kernels, vocab
        slots, device = with_scratch(capacity).slots, kernels.device

        def integers(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        self._state = SamplerState(
            rules=[Rules()] * slots,
            rule_table=integers(slots, len(Rules._fields)),
            bias=torch.zeros((slots, vocab), device=device),
            counts=integers(slots, 2, vocab),
            history=integers(slots, capacity.context_tokens),
            masks=integers(most_outputs(capacity), -(-vocab // 32)),
        )
        self._host_masks = torch.zeros_like(
            self._state.masks, device="cpu", pin_memory=device.type == "cuda"
        )
        self.masks = self._host_masks.numpy()  # a row for each output; see `send_masks`
        # Drafts follow the same rules, but know no grammar and always report their log-probability.
        self._draft_state = replace(
            self._state, rules=[Rules()] * slots, rule_table=integers(slots, len(Rules._fields))
        )
        self._samples = _Results(most_outputs(capacity), device)
        self._drafts = _Results(capacity.drafts * aligned_rows(capacity.slots), device)
        self._has_drafts = capacity.drafts > 0

    def admit(self, slot: int, admission: Admission, folded: int = 0) -> None:
        """Start a slot afresh. The first `folded` tokens of its prefix will not be observed."""
        state, rules = self._state, rules_for(admission, self._vocab)
        _set_rules(state, slot, rules)
        if self._has_drafts:
            _set_rules(self._draft_state, slot, rules._replace(alternatives=0, masked=False))
        if rules.penalized:
            state.counts[slot].zero_()
            prefix = torch.tensor(admission.prefix, dtype=torch.int32)
            state.history[slot, : len(prefix)] = prefix
            recount(state.counts[slot], state, slot, 0, folded)
        if bias := dict(admission.sampling.logit_bias):
            assert all(0 <= token < self._vocab for token in bias)
            values = torch.tensor([_bounded(value) for value in bias.values()])
            state.bias[slot].zero_()[list(bias)] = values.to(state.bias.device)

    def send_masks(self, outputs: int) -> None:
        """Queue the copy of what slots with a grammar may choose in the next window."""
        self._state.masks[:outputs].copy_(self._host_masks[:outputs], non_blocking=True)

    def observe(self, batch: Batch) -> None:
        """Record a window's tokens. Every window comes here, with outputs or without."""
        self._kernels.observe(self._state, batch)

    def sample(self, logits: Tensor, batch: Batch) -> None:
        """Queue the choices from `logits` [outputs, vocab]."""
        self._kernels.sample(logits, self._state, batch, self._samples.device[: len(logits)])

    def send_samples(self, outputs: int) -> None:
        """Queue their copy to the host. Between two kernels, a copy would stall the second."""
        self._samples.send(outputs)

    def tokens(self, outputs: int) -> Tensor:
        """Return the latest samples' tokens, on the device."""
        return self._samples.device[:outputs, 0, 0]

    def draft(self, logits: Tensor, batch: Batch, step: int) -> Tensor:
        """Choose as `sample` would for these unsettled rows; return the tokens, on the device."""
        results = self._drafts.device[step * aligned_rows(len(logits)) :][: len(logits)]
        self.observe(batch)
        self._kernels.sample(logits, self._draft_state, batch, results)
        return results[:, 0, 0].contiguous()

    def send_drafts(self, steps: int, segments: int) -> None:
        self._drafts.send(steps * aligned_rows(segments))

    def collect(self, segments: Sequence[Segment]) -> list[list[Sample]]:
        """Return the latest window's samples, once the device has finished it."""
        samples, first = [], 0
        for segment in segments:
            alternatives = self._state.rules[segment.slot].alternatives
            outputs = range(first, first + segment.outputs)
            samples.append([self._samples.read(output, alternatives) for output in outputs])
            first = outputs.stop
        return samples

    def collect_drafts(self, counts: Sequence[int]) -> list[list[Draft]]:
        """Return that many drafts for each of the segments that had outputs."""
        stride, tokens, logprobs = (
            aligned_rows(len(counts)),
            self._drafts.tokens,
            self._drafts.logprobs,
        )
        return [
            [
                Draft(tokens.item(output, 0), logprobs.item(output, 0))
                for output in range(first, first + count * stride, stride)
            ]
            for first, count in enumerate(counts)
        ]


class _Results:
    """For each output a token and its alternatives, then the bits of their log-probabilities."""

    def __init__(self, outputs: int, device: torch.device) -> None:
        shape = outputs, 2, 1 + MAX_TOP_LOGPROBS
        self.device = torch.zeros(shape, dtype=torch.int32, device=device)
        self.host = torch.zeros(shape, dtype=torch.int32, pin_memory=device.type == "cuda")
        self.tokens = self.host[:, 0].numpy()
        self.logprobs = self.host[:, 1].view(torch.float32).numpy()

    def send(self, outputs: int) -> None:
        self.host[:outputs].copy_(self.device[:outputs], non_blocking=True)

    def read(self, output: int, alternatives: int) -> Sample:
        if alternatives < 0:
            return Sample(self.tokens.item(output, 0))
        filled = output, slice(1 + alternatives)
        pairs = zip(self.tokens[filled].tolist(), self.logprobs[filled].tolist(), strict=True)
        (token, logprob), *others = pairs
        return Sample(token, logprob, others)


def _set_rules(state: SamplerState, slot: int, rules: Rules) -> None:
    state.rules[slot] = rules
    state.rule_table[slot] = torch.frombuffer(bytearray(_RULE_BITS.pack(*rules)), dtype=torch.int32)


def rules_for(admission: Admission, vocab: int) -> Rules:
    """Reduce a request's settings to the least work that gives its tokens."""
    asked = admission.sampling
    greedy = (
        min(asked.temperature, asked.top_p) < _VANISHING or asked.top_k == 1 or asked.min_p >= 1
    )
    min_p_gap = -asked.temperature * math.log(asked.min_p) if asked.min_p > 0 else math.inf
    penalties = asked.repetition_penalty, asked.presence_penalty, asked.frequency_penalty
    key = blake2b(struct.pack("<QQ", asked.seed, asked.choice), digest_size=8).digest()
    key_low, key_high = struct.unpack("<ii", key)
    return Rules(
        temperature=0.0 if greedy else _bounded(asked.temperature),
        top_p=asked.top_p,
        min_p_gap=_bounded(min_p_gap),
        repetition_penalty=_bounded(asked.repetition_penalty),
        presence_penalty=_bounded(asked.presence_penalty),
        frequency_penalty=_bounded(asked.frequency_penalty),
        top_k=asked.top_k if 0 < asked.top_k < vocab and not greedy else 0,
        alternatives=-1 if asked.logprobs is None else min(asked.logprobs, MAX_TOP_LOGPROBS, vocab),
        prompt_tokens=admission.prompt_tokens,
        biased=bool(asked.logit_bias),
        penalized=penalties != (1, 0, 0),
        key_low=key_low,
        key_high=key_high,
        masked=admission.grammar is not None,
    )


def _bounded(value: float) -> float:
    """Bring a request's number within float32."""
    return float(min(max(value, -LOGIT_LIMIT), LOGIT_LIMIT))
