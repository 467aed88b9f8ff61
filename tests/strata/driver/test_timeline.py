from collections import Counter
from random import Random

import numpy as np
import pytest

from stages.messages import Verdict
from strata.driver.sequence import Flight, Kind
from strata.driver.timeline import Fate, Timeline, record_type
from tests.support.fake_stages import job
from tests.support.simulated import guessing_simulation


def records_of(excerpt):
    return np.frombuffer(excerpt.records, record_type(excerpt.stages))


def test_the_records_add_up_to_what_the_reply_says():
    simulation = guessing_simulation()
    simulation.scheduler.add(job(0, 1100, 200))
    *_, last = simulation.run()
    records = records_of(simulation.scheduler.activity("", 0).excerpt)
    fates = Counter(map(Fate, records["fate"]))
    assert set(fates) == set(Fate)
    assert fates[Fate.GUESSED] == last.held_guesses
    assert fates[Fate.DISCARDED] == last.guesses - last.held_guesses
    assert records["rows"][records["fate"] == Fate.PROMPT].sum() == 1100
    totals = [records[name].sum() for name in ("tokens", "drafted", "accepted")]
    assert totals == [200, last.drafted_tokens, last.accepted_tokens]
    account = simulation.scheduler.describe()
    assert (account["prompt_tokens"], account["generated_tokens"]) == (1100, 200)


def test_slots_show_how_far_their_prompts_are():
    simulation = guessing_simulation(slots=1)
    for id in range(2):
        simulation.scheduler.add(job(id, 4000))
    simulation.send()
    (use,) = simulation.scheduler.activity("", 0).slots
    assert (use.slot, use.prompt_tokens, use.tokens, use.computed_tokens) == (0, 4000, 4000, 1536)


@pytest.mark.parametrize("seed", range(5))
def test_a_reader_gets_each_window_once_unless_the_ring_has_lapped_it(seed):
    random, timeline, latest, run, seen = Random(seed), Timeline(1, size=8), 0, "", 5
    for _ in range(100):
        for _ in range(random.choice([0, 1, 3, 7, 8, 20])):
            latest += 1
            verdict = Verdict(latest, [], [1.0], stage_starts=[latest])
            timeline.record(Flight(Kind.STEP, []), verdict, 0.0, 0, 0, 0)
        excerpt = timeline.read(run, seen, 0.0)
        records, expected = records_of(excerpt), list(range(seen + 1 if run else 1, latest + 1))
        assert records["serial"].tolist() == records["starts"][:, 0].tolist() == expected[-7:]
        run, seen = excerpt.run, latest
