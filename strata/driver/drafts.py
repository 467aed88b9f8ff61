"""Chooses the drafts that a segment carries: the MTP block's, copied text, or both."""

from __future__ import annotations

import math
from typing import NamedTuple

from stages.messages import Draft
from strata.driver.acceptance import NO_FORECAST, Acceptance, Forecast, Rate
from strata.driver.lookup import Lookup
from strata.driver.policy import Policy
from strata.driver.prices import Prices
from strata.driver.sequence import Sequence

_CHAIN_MATCH_TOKENS = 3  # for a lookup chain when the suffix drafter is off


class Choice(NamedTuple):
    """Tokens to send after the known ones. In a guess the first is the predicted sample."""

    tokens: list[int]
    hold_chance: float = 1.0  # that a guess's first token is right
    # The rest suppose that it is.
    chance: float = 1.0  # that all drafts are accepted
    accepted: float = 0.0  # how many are expected to be
    gain: float = 0.0  # that, less the price of their rows
    mtp_tokens: int = 0  # how many of the tokens are the MTP block's
    edge: float = 0.0  # the share of the gain that copying would not have had


NO_CHOICE = Choice([])


class Drafter:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._acceptance = Acceptance()
        least = policy.min_draft_probability
        self._least_logprob = math.log(least) if least else -math.inf

    def hear(self, sequence: Sequence, drafts: list[Draft], asked: int) -> None:
        """Take in the MTP drafts that follow a sequence's newest token."""
        sequence.credits, sequence.proposal = [0.0] * asked, NO_FORECAST
        tokens = []
        for draft in drafts:
            if not draft.logprob >= self._least_logprob:
                break
            tokens.append(draft.token)
        if tokens:
            sampled = sequence.job.sampling.temperature > 0
            rates = self._acceptance.of_mtp(drafts[: len(tokens)], sampled=sampled)
            sequence.proposal = Forecast(len(sequence.tokens), [], tokens, rates)
            sequence.forecasts.append(sequence.proposal)

    def drafts(self, sequence: Sequence, room: int, prices: Prices, *, alone: bool) -> Choice:
        """Choose up to `room` drafts to follow the known tokens of a stream, maybe the only one."""
        choice = self._choose(sequence, [], 0, room, prices)
        if choice.tokens or sequence.probe_rows < 0:
            sequence.probe_rows = 0
        chance, price = 1.0, prices.row + prices.first_row
        for step in range(choice.mtp_tokens if choice.gain > 0 else 0):
            chance *= sequence.proposal.rates[step].chance
            sequence.credits[step] += (chance - price) * choice.edge
            price = prices.row
        if alone and self._policy.guesses and (rates := sequence.proposal.rates):
            # Where rows are dear, a single draft gains more as the guess behind this window.
            as_guess = prices.bare_guess_gain(rates[0].chance)
            if as_guess > sequence.credits[0] and (choice.mtp_tokens or choice.gain <= 0):
                sequence.credits[0] = as_guess
                if len(rates) == 1 and as_guess > choice.gain:
                    return NO_CHOICE
        return choice

    def guess(self, sequence: Sequence, ahead: list[int], room: int, prices: Prices) -> Choice:
        """Choose the token after `ahead`, which is in flight, and up to `room` drafts after it."""
        return self._choose(sequence, ahead, 1, room, prices)

    @staticmethod
    def credit_guess(sequence: Sequence, ahead: int, choice: Choice, gain: float) -> None:
        for step in range(ahead, ahead + choice.mtp_tokens):
            share = gain * choice.edge / choice.mtp_tokens
            sequence.credits[step] = max(sequence.credits[step], share)

    def _choose(
        self, sequence: Sequence, ahead: list[int], lead: int, room: int, prices: Prices
    ) -> Choice:
        """`lead` tokens come before the drafts: 1 in a guess, else 0."""
        policy, copied = self._policy, NO_CHOICE
        room = min(room, policy.segment_rows - 1)
        if policy.suffix_tokens and lead + room:
            tokens, rates = self._copy(sequence, ahead, lead + room)
            copied = _trim(sequence, tokens, rates, lead, prices) if tokens else NO_CHOICE
        proposal, first = sequence.proposal, len(ahead)
        if len(proposal.tokens) <= first or proposal.tokens[:first] != ahead:
            return copied
        part = slice(first, first + lead + min(room, policy.mtp_rows - 1))
        tokens, rates = proposal.tokens[part], proposal.rates[part]
        mtp_tokens = len(tokens)
        if chain := min(policy.lookup_chain, lead + room - mtp_tokens):
            more_tokens, more_rates = self._copy(sequence, ahead + tokens, chain)
            tokens, rates = tokens + more_tokens, rates + more_rates
        own = _trim(sequence, tokens, rates, lead, prices)
        worth, rival = _worth(own, lead), _worth(copied, lead)
        if not own.tokens or (copied.tokens and rival >= worth):
            return copied
        edge = 1 - max(rival, 0.0) / worth if worth > 0 else 0.0
        return Choice(*own[:5], min(mtp_tokens, len(own.tokens)), edge)

    def _copy(
        self, sequence: Sequence, ahead: list[int], count: int
    ) -> tuple[list[int], list[Rate]]:
        if not sequence.lookup:
            shortest = self._policy.suffix_tokens or _CHAIN_MATCH_TOKENS
            sequence.lookup = Lookup(sequence.text(), sequence.limit, shortest)
        tokens, match_tokens = sequence.lookup.copy(sequence.tokens, ahead, count)
        if not tokens:
            return [], []
        rates = self._acceptance.of_copy(match_tokens, count)
        sequence.forecasts.append(Forecast(len(sequence.tokens), ahead, tokens, rates))
        return tokens, rates


def _worth(choice: Choice, lead: int) -> float:
    return choice.hold_chance * (lead + choice.gain) if choice.tokens else 0.0


def _trim(
    sequence: Sequence, tokens: list[int], rates: list[Rate], lead: int, prices: Prices
) -> Choice:
    """Keep the drafts that are worth their rows. A stop token needs no row, nor what follows it."""
    stops = sequence.job.stop_tokens
    if not stops.isdisjoint(tokens):
        tokens = tokens[: min(map(tokens.index, stops.intersection(tokens)))]
    if not tokens:
        return NO_CHOICE
    chances, chance = [1.0], 1.0
    count, price = 0, prices.row
    for rate in rates[lead : len(tokens)]:
        chance *= rate.chance
        chances.append(chance)
        count += chance >= price
    if sum(chances[1 : count + 1]) < count * price + prices.first_row:
        count = 0
    if sequence.probe_rows and not lead:
        count = min(max(count + sequence.probe_rows, 0), len(tokens))
    accepted = sum(chances[1 : count + 1])
    gain = accepted - count * price - prices.first_row if count else 0.0
    hold_chance = rates[0].chance if lead else 1.0
    return Choice(tokens[: lead + count], hold_chance, chances[count], accepted, gain)
