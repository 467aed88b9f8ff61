import numpy as np
import pytest

from strata.dashboard.records import aligned_starts, history
from strata.driver.timeline import record_type
from tests.support.fake_stages import GPU, job
from tests.support.simulated import guessing_simulation


@pytest.fixture(scope="module")
def work():
    """The records of two replies with a pause between them, and their last outputs."""
    simulation, outputs = guessing_simulation(), []
    for id in range(2):
        simulation.now += 30
        simulation.scheduler.add(job(id, 2000, 1500))
        outputs.append(list(simulation.run())[-1])
    excerpt = simulation.scheduler.activity("", 0).excerpt
    return np.frombuffer(excerpt.records, record_type(2)), outputs


def test_stages_on_the_driver_s_clock_are_not_moved(work):
    records, _ = work
    assert np.array_equal(aligned_starts(records), records["starts"])


@pytest.mark.parametrize("seed", range(8))
def test_other_clocks_are_placed_to_within_the_links_time(work, seed):
    random, (true, _) = np.random.default_rng(seed), work
    offsets, drifts = random.choice([0, 0.01, -0.01, 9e5, -4e4], 2), random.uniform(-5e-5, 5e-5, 2)
    records = true.copy()
    records["starts"] += offsets + true["starts"] * drifts * (offsets != 0)
    starts = aligned_starts(records)
    assert np.abs(starts - true["starts"]).max() < 2 * GPU.link + 1e-4
    assert np.all(starts[:, 1] >= starts[:, 0] + true["seconds"][:, 0] - 1e-9)


def test_speeds_are_the_replies_own_and_leave_out_pauses(work):
    records, outputs = work
    seconds = history(records)

    def total(name):
        return sum(getattr(second, name) for second in seconds)

    assert (total("prompt_tokens"), total("decode_tokens")) == (2 * 2000, 2 * 1499)
    for name in "prompt_seconds", "decode_seconds":
        assert total(name) == pytest.approx(sum(getattr(o, name) for o in outputs), rel=0.01)
    assert total("held_guesses") == sum(output.held_guesses for output in outputs)
    assert total("guesses") == sum(output.guesses for output in outputs)
