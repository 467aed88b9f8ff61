"""A replay of agents' conversations, which grow turn by turn from one system prompt."""

from __future__ import annotations

import random
from collections.abc import Callable

from strata.bench.cases import Case
from strata.bench.client import BenchError, Reply
from strata.bench.figures import first_token_ms
from strata.bench.results import Figures

TURNS = 6
_SYSTEM_SHARE = 3 / 8  # of the longest prompt
_DROP_CHANCE = 1 / 3
_SIDE_REQUEST_CHANCE = 1 / 3
_SIDE_REPLY_TOKENS = 4


def replay(
    case: Case, new_tokens: Callable[[int], list[int]], ask: Callable[[list[int], int], Reply]
) -> Figures:
    """`ask` takes a prompt and the reply's length. Side requests are in neither figure."""
    shape = random.Random(0)  # every replay has the same lengths, and tokens of its own
    system = new_tokens(int(case.prompt_tokens * _SYSTEM_SHARE))
    reply_tokens = 1 + case.decode_tokens
    most_added = (case.prompt_tokens - len(system)) // TURNS - reply_tokens
    if most_added < 2:
        raise BenchError(f"the context is too short for {TURNS} turns; raise --max-context")
    histories = [system] * case.conversations
    # The start of each agent's next prompt that some request has held: at first the system prompt.
    sent_tokens = [0] + [len(system)] * (case.conversations - 1)
    replies, repeated, cached = [], 0, 0
    for agent in [*range(case.conversations)] * TURNS:
        prompt = histories[agent] + new_tokens(shape.randint(most_added // 2, most_added))
        reply = ask(prompt, reply_tokens)
        replies.append(reply)
        repeated += sent_tokens[agent]
        cached += min(reply.timings.cache_n, sent_tokens[agent])  # the cache may hold a reply too
        sent_tokens[agent] = len(prompt)
        # A thinking model's template does not render a reply as it was generated.
        kept = shape.randrange(reply_tokens) if shape.random() < _DROP_CHANCE else reply_tokens
        histories[agent] = prompt + reply.tokens[:kept]
        if shape.random() < _SIDE_REQUEST_CHANCE:
            ask(new_tokens(shape.randint(most_added, 2 * most_added)), _SIDE_REPLY_TOKENS)
    return Figures(first_token_ms=first_token_ms(replies), cached_share=cached / repeated)
