"""Every mix of features gives the text that no scheduler gives, and leaks nothing."""

from collections import Counter
from random import Random

import pytest

from stages.messages import Sampling
from strata.driver.pages import pages_for
from tests.support.fake_stages import CPU, GPU, simulate
from tests.support.mixes import Traffic, draw_policy

VOCAB = 40
DRAFTERS = [((1.0,), True), ((0.0,), False), ((0.1, 0.6, 0.9, 1.0), True), ((0.7,), False)]


def run_mix(seed, crowded):
    random = Random(seed)
    policy = draw_policy(random, random.randint(1, 4), recurrent=random.random() < 0.7)
    slots, context = random.randint(1, 6), random.choice([2, 64, 200, 256, 320, 500, 700])
    spare_pages = random.choice([0, 0, 1, 4, 40])
    if crowded:
        slots, context, spare_pages = slots + 1, random.choice([200, 256, 320]), 0
    chances, honest = random.choice(DRAFTERS)
    simulation, stages = simulate(
        policy,
        random.choice([GPU, CPU]),
        copying=random.choice([0, 0.9, 1]),
        chances=chances,
        honest=honest,
        vocab=VOCAB,
        slots=slots,
        context=context,
        pages=pages_for(context) + spare_pages,
        window_rows=random.choice([7, 17, 64, 300]),
        step_rows=random.choice([1, 5, 16, 64, 64]),
        checkpoints=random.choice([0, 1, 12]) * policy.recurrent,
        parked_checkpoints=random.choice([0, 2, 12]) * policy.recurrent,
        parked_pages=random.choice([0, 3, 40]),
    )
    samplings = [Sampling(seed=seed) for seed in range(3)]
    traffic = Traffic(random, context, VOCAB, 200 if crowded else 60, samplings, crowded=crowded)
    traffic.run(simulation, requests=10)
    traffic.check(lambda job: stages.model.reply(job, context))
    check_nothing_leaks(simulation.scheduler, stages.capacity, policy)
    return simulation.scheduler.describe()


def check_nothing_leaks(scheduler, capacity, policy):
    """What is not free is held by the cache, once."""
    account, roster = scheduler.describe(), scheduler._roster
    assert (account["waiting"], account["free_pages"]) == (0, capacity.pages)
    assert sorted(roster.free_slots) == list(range(capacity.slots))
    assert not scheduler._sequences and len(roster.cache.prefixes) <= policy.prompt_cache
    keepers = Counter(page for prefix in roster.cache.prefixes for page in prefix.pages)
    assert all((page.users, page.keepers) == (0, count) for page, count in keepers.items())
    pages = [page.number for page in keepers] + roster.pool.free.device + roster.pool.free.ram
    assert sorted(pages) == list(range(capacity.pages + capacity.parked_pages))
    free = roster.cache.checkpoints
    kept = [prefix.checkpoint for prefix in roster.cache.prefixes if policy.recurrent]
    total = capacity.checkpoints + capacity.parked_checkpoints
    assert sorted(kept + free.device + free.ram) == list(range(total))


@pytest.mark.parametrize(("crowded", "seeds"), [(False, 140), (True, 30)])
def test_replies_do_not_depend_on_the_mix(crowded, seeds):
    totals = Counter()
    for seed in range(seeds):
        try:
            account = run_mix(seed, crowded)
        except AssertionError as error:
            error.add_note(f"with seed {seed}")
            raise
        totals.update({name: value for name, value in account.items() if isinstance(value, int)})
    features = "cached_tokens accepted_tokens held_guesses parked_checkpoints parked_pages"
    assert all(totals[name] > 10 for name in features.split()), totals
    assert not crowded or totals["preemptions"] > 30
    assert totals["guesses"] > totals["held_guesses"]
    assert totals["drafted_tokens"] > totals["accepted_tokens"]
