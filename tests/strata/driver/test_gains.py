"""What drafts, guesses and groups gain on a simulated clock, and that they never lose."""

import re
from operator import mul
from random import Random

import pytest
from msgspec.structs import replace

from benchmarks import simulate_two_gpus
from strata.driver.costs import StepCosts, Timing, step_of
from strata.driver.policy import Policy
from tests.support.fake_stages import CPU, GPU, job, simulate

DRAFTS = Policy(spec_rows=4, mtp_rows=4, suffix_tokens=3)
GUESSES = replace(DRAFTS, stages=2, pipeline_windows=2)
RIGHT, WRONG = {"chances": (1.0,)}, {"chances": (0.0,), "honest": False}
MIXED, BLIND = {"chances": (0.3, 0.6, 0.9, 0.98, 1.0)}, {"chances": (0.6,), "honest": False}
COPYING = {"copying": 1, "vocab": 12}


def seconds_for(simulation, streams=1, tokens=600, prompt_tokens=20):
    """Time some replies, after others that let the scheduler learn."""
    for first_id, count in ((100, min(tokens, 150)), (0, tokens)):
        start = simulation.now
        for id in range(first_id, first_id + streams):
            simulation.scheduler.add(job(id, prompt_tokens, count))
        assert sum(len(output.samples) for output in simulation.run()) == streams * count
    return simulation.now - start


def gain(policy, baseline, times, streams=1, tokens=600, **model):
    slow, fast = (
        seconds_for(simulate(each, times, slots=streams, **model)[0], streams, tokens)
        for each in (baseline, policy)
    )
    return slow / fast


@pytest.mark.parametrize("drafter", [WRONG, BLIND, MIXED])
@pytest.mark.parametrize("times", [GPU, CPU])
@pytest.mark.parametrize(("policy", "streams"), [(DRAFTS, 1), (GUESSES, 1), (DRAFTS, 8)])
def test_drafting_never_loses_two_percent(policy, streams, times, drafter):
    plain = Policy(stages=policy.stages)
    assert gain(policy, plain, times, streams, 600 if streams == 1 else 200, **drafter) > 0.98


@pytest.mark.parametrize("drafter", [RIGHT, MIXED, BLIND])
def test_on_a_gpu_choosing_gains_as_much_as_drafting_every_row(drafter):
    assert gain(DRAFTS, replace(DRAFTS, always=True), GPU, **drafter) > 0.97


def test_copying_takes_over_from_a_poorer_mtp_block():
    simulation, stages = simulate(DRAFTS, **BLIND, **COPYING)
    assert seconds_for(simulation) < 600 * GPU.window / 2.2
    assert sum(window.segments[0].drafts > 0 for window in stages.windows[-100:]) < 10


@pytest.mark.parametrize(
    ("policy", "times", "model", "least"),
    [
        (replace(GUESSES, mtp_rows=0), GPU, COPYING, 1.8),
        (replace(GUESSES, mtp_rows=0), CPU, COPYING, 1.8),
        (replace(GUESSES, always=True), GPU._replace(draft_step=5e-5), RIGHT, 1.8),
        (GUESSES, GPU, RIGHT, 1.45),
        (GUESSES, CPU, MIXED, 1.1),
        (replace(GUESSES, mtp_rows=0), CPU, {"copying": 0.4, "vocab": 50}, 0.98),
    ],
)
def test_guesses_that_hold_keep_two_stages_busy(policy, times, model, least):
    assert gain(policy, replace(policy, pipeline_windows=0), times, **model) > least


def test_probes_do_not_break_the_guesses_of_a_new_server():
    """Twelve windows take 24 turns of a stage one by one, and 13 when they overlap."""
    policy = replace(GUESSES, mtp_rows=0, lookup_chain=3)
    simulation, stages = simulate(policy, CPU, copying=1, vocab=1)
    for id in range(3):
        simulation.scheduler.add(job(id, [*range(1, 9), *[0] * 24], 81))
        first = len(stages.windows) + 1  # after the prompt
        list(simulation.run())
        assert [w.segments[0].guess for w in stages.windows[first:]] == [False, *[True] * 11]


def test_guessing_stops_where_stages_slow_each_other():
    """As two stages on one card do."""
    simulation, stages = simulate(replace(GUESSES, mtp_rows=0), **COPYING)
    apply = simulation.scheduler.apply

    def slowed(verdict):
        own, behind = [*stages.windows[verdict.serial - 1 :], stages.windows[0]][:2]
        factors = [2.3 if window.segments[0].guess else 1 for window in (own, behind)]
        return apply(replace(verdict, stage_seconds=[*map(mul, factors, verdict.stage_seconds)]))

    simulation.scheduler.apply = slowed
    seconds_for(simulation, tokens=2000)
    assert sum(window.segments[0].guess for window in stages.windows[-300:]) < 30


@pytest.mark.parametrize(("stages", "least"), [(2, 1.85), (4, 3.3)])
def test_the_chunks_of_a_long_prompt_overlap(stages, least):
    slow, fast = (
        seconds_for(simulate(policy, context=9000)[0], tokens=1, prompt_tokens=8192)
        for policy in (Policy(stages=stages), Policy(stages=stages, pipeline_windows=1))
    )
    assert slow / fast > least


@pytest.mark.parametrize(("stages", "least"), [(2, 1.55), (4, 2.2)])
def test_groups_fill_the_stages(stages, least):
    policy = Policy(stages=stages, groups=stages)
    assert gain(policy, Policy(stages=stages), GPU, streams=16, tokens=100) > least


def test_costs_are_learned_through_noise_drift_and_slow_windows():
    random, costs, seen = Random(0), StepCosts(1), set()
    for index in range(400):
        drafts = random.choice([0, 0, 1, 3])
        step = step_of(1, 1 + drafts, random.choice([0, 3]))
        seconds = (1 + index / 400) * (1 + 0.6 * drafts + 0.1 * step.draft_steps)
        slow = step not in seen or random.random() < 0.02  # a graph's capture, or a busy host
        seen.add(step)
        costs.learn(step, Timing([seconds * random.uniform(0.95, 1.05) * (30 if slow else 1)]))
    cost = costs.weights
    assert cost.window == pytest.approx(2, rel=0.1)
    assert cost.drafts / cost.window == pytest.approx(0.6, abs=0.06)
    assert cost.draft_steps / cost.window == pytest.approx(0.1, abs=0.03)


def test_the_prediction_for_two_gpus_follows_from_its_times(monkeypatch, capsys):
    times = "--window-ms 2 --row-ms 0 --draft-step-ms 0 --prompt-row-us 50 --link-ms 0"
    monkeypatch.setattr("sys.argv", f"simulate {times} --acceptance 1 --streams 2".split())
    monkeypatch.setattr(simulate_two_gpus, "REPLY_TOKENS", 1000)
    simulate_two_gpus.main()
    title, _, *rows = capsys.readouterr().out.splitlines()
    speeds = [int(re.search(r"--\S+ \d +([\d,]+)", row)[1].replace(",", "")) for row in rows]
    assert "SIMULATION" in title
    assert speeds == pytest.approx([250, 1000, 2000, 2000, 2000, 10_000, 17_730], rel=0.05)
