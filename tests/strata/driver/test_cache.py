"""What the prompt cache saves. The fake stages check all the state that it hands out."""

from random import Random

import pytest
from msgspec.structs import replace

from strata.driver.policy import Policy
from tests.support.fake_stages import job, simulate, words

CACHE = Policy(stages=2, pipeline_windows=2, spec_rows=4, mtp_rows=4, prompt_cache=32)
PAGED = replace(CACHE, recurrent=False)
OPENING = [1, 2, 3]  # of the assistant's turn


class Server:
    def __init__(self, policy=CACHE, **room):
        self.simulation, self.stages = simulate(policy, **{"context": 20_000} | room)
        self.scheduler, self._jobs = self.simulation.scheduler, 0

    def ask(self, prompt, max_tokens=30, cancel_after=None, **fields):
        """Return the cached tokens, and the reply as far as it came."""
        self._jobs += 1
        self.scheduler.add(asked := job(self._jobs, prompt, max_tokens, **fields))
        reply = []
        for output in self.simulation.run():
            reply += [sample.token for sample in output.samples]
            if cancel_after and len(reply) >= cancel_after:
                self.simulation.send()
                self.scheduler.cancel(asked.id)
        assert reply == self.stages.model.reply(asked, 20_000)[0][: len(reply)]
        return output.cached_tokens, reply


@pytest.mark.parametrize(("policy", "cached"), [(CACHE, [0, 0, 1500]), (PAGED, [0, 1500, 1500])])
def test_the_third_request_reuses_a_shared_prefix(policy, cached):
    server, prefix = Server(policy), words(0, 1500)
    assert [server.ask(prefix + words(seed, 700))[0] for seed in (1, 2, 3)] == cached
    assert server.ask(prefix + words(1, 700))[0] == 2199


def test_a_system_prompt_is_kept_at_once_unless_it_is_short():
    for tokens, cached in ((400, 400), (40, 0)):
        server, boundaries = Server(), [tokens, tokens + 200]
        prompts = [words(0, tokens) + words(seed, 200) + OPENING for seed in (1, 2)]
        assert [server.ask(each, boundaries=boundaries)[0] for each in prompts] == [0, cached]


def test_a_turn_costs_one_cut():
    server = Server(window_rows=4096)
    server.ask(words(0, 40) + words(1, 500) + OPENING, max_tokens=1, boundaries=[40, 300, 540])
    assert [window.rows for window in server.stages.windows] == [540, 3]


@pytest.mark.parametrize("cancel_after", [None, 30])
@pytest.mark.parametrize("chance", [1.0, 0.5])
def test_a_follow_up_reuses_the_reply(cancel_after, chance):
    server, prompt = Server(replace(CACHE, always=True), chances=(chance,)), words(0, 200)
    _, reply = server.ask(prompt, 50, cancel_after)
    cached, _ = server.ask(prompt + reply + words(1, 20))
    # A window in flight has absorbed the last token too.
    assert cached == len(prompt + reply) - (not cancel_after)
    # A stop string cuts the reply short of what was absorbed.
    assert server.ask(prompt + reply[:-2] + words(1, 20))[0] == 199


def test_a_change_late_in_a_long_prompt_keeps_most_of_it():
    server, prompt = Server(), words(0, 10_000)
    server.ask(prompt)
    assert server.ask(prompt[:9000] + words(1, 50))[0] == 8192


@pytest.mark.parametrize("policy", [CACHE, PAGED])
def test_a_job_can_neither_read_nor_write_the_cache(policy):
    server, prompt = Server(policy), words(0, 300)
    flags = (False, True, False, True)
    assert [server.ask(prompt, cache_prompt=flag)[0] for flag in flags] == [0, 0, 0, 299]


@pytest.mark.parametrize("policy", [CACHE, PAGED])
@pytest.mark.parametrize("ending_tokens", [0, 300])
def test_concurrent_requests_read_their_common_prefix_once(policy, ending_tokens):
    server = Server(policy, slots=4)
    for id in range(4):
        server.scheduler.add(job(id, words(9, 3000) + words(id, ending_tokens)))
    cached = sorted(output.cached_tokens for output in server.simulation.run() if output.finish)
    assert cached == [0] + [3000 if ending_tokens else 2999] * 3


@pytest.mark.parametrize("policy", [CACHE, PAGED])
def test_a_prefix_that_fills_the_pool_is_reused(policy):
    server, prompt = Server(policy, context=256, pages=4), words(0, 250)
    assert [server.ask(prompt, max_tokens=3)[0] for _ in range(2)] == [0, 249]


@pytest.mark.parametrize("replies_come_back", [True, False])
@pytest.mark.parametrize(
    ("policy", "room"),
    [
        (CACHE, {"pages": 2000}),
        (replace(CACHE, prompt_cache=16), {"pages": 2000}),
        (CACHE, {"pages": 100, "parked_pages": 500, "checkpoints": 2, "parked_checkpoints": 30}),
        (replace(PAGED, prompt_cache=16), {"pages": 100, "parked_pages": 500}),
    ],
)
def test_eight_agents_keep_their_prefixes_among_side_requests(policy, room, replies_come_back):
    server, random = Server(policy, context=6400, **room), Random(0)
    system, side_system = words(-1, 600), words(-2, 150)
    histories, ends = [system] * 8, [[600] for _ in range(8)]
    sent, sent_before, cached = [0] * 8, 0, 0
    for turn in range(48):
        agent = turn % 8
        history = histories[agent] + words(turn, random.randint(200, 600))
        ends[agent] = [*ends[agent], len(history)]
        hit, reply = server.ask(history + OPENING, boundaries=ends[agent])
        sent_before, cached = sent_before + sent[agent], cached + min(hit, sent[agent])
        sent[agent] = len(history + OPENING)
        histories[agent] = history + (OPENING + reply if replies_come_back else reply[10:])
        for side in range(random.randint(1, 2)):
            prompt = side_system + words(1000 + 2 * turn + side, 150) + OPENING
            server.ask(prompt, max_tokens=20, boundaries=[150, 300])
    assert cached > 0.95 * sent_before
    account = server.scheduler.describe()
    assert (account["parked_pages"] > 0) == ("parked_pages" in room)
    assert (account["parked_checkpoints"] > 0) == ("parked_checkpoints" in room)


def test_ended_conversations_make_way_for_new_ones():
    server = Server(replace(CACHE, prompt_cache=4), pages=2000)
    for seed in range(6):
        server.ask(words(seed, 8000))
    prompts = [words(10, 500), words(11, 500)]
    assert [server.ask(prompt)[0] for prompt in prompts * 6][-2:] == [499, 499]
