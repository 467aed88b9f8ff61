from itertools import count, islice, takewhile

import pytest

from strata.bench.agents import TURNS, replay
from strata.bench.cases import Case
from strata.bench.client import BenchError, Reply, Timings

CASE = Case("agents", 4000, 31, conversations=4)


def shared(one, other):
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))))


class Server:
    """Remembers every prompt with its reply, and admits to `recall` of what it knows."""

    def __init__(self, recall):
        self.recall, self.requests, self._ids = recall, [], count()

    def new_tokens(self, tokens):
        return list(islice(self._ids, tokens))

    def ask(self, prompt, tokens):
        known = max((shared(prompt, old + answer) for old, answer in self.requests), default=0)
        self.requests.append((prompt, self.new_tokens(tokens)))
        return Reply(0, [0.25], Timings(cache_n=self.recall(known)), self.requests[-1][1])


@pytest.mark.parametrize("recall", [lambda n: n, lambda n: n // 512 * 512, lambda n: 0])
def test_the_share_is_of_the_tokens_sent_before(recall):
    server = Server(recall)
    found = replay(CASE, server.new_tokens, server.ask)
    prompts = [prompt for prompt, _ in server.requests]
    sent = [max(shared(new, old) for old in [[], *prompts[:i]]) for i, new in enumerate(prompts)]
    assert found.cached_share == pytest.approx(sum(map(recall, sent)) / sum(sent), abs=0.02)
    assert found.cached_share <= 1 and found.first_token_ms == 250


def test_the_shape_of_the_conversations():
    server = Server(int)
    replay(CASE, server.new_tokens, server.ask)
    turns = [request for request in server.requests if request[0][:1500] == list(range(1500))]
    assert len(server.requests) > len(turns) == 4 * TURNS
    assert max(len(prompt) for prompt, _ in turns) <= 4000
    follow_ups = zip(turns, turns[4:], strict=False)
    kept = {shared(old + answer, new) - len(old) for (old, answer), (new, _) in follow_ups}
    assert 0 <= min(kept) < max(kept) == 32


def test_a_short_context_is_named():
    server = Server(int)
    with pytest.raises(BenchError, match="raise --max-context"):
        replay(CASE.fitted(256), server.new_tokens, server.ask)
