"""What goes into which window, for single requests and for batches."""

from collections import defaultdict
from itertools import pairwise

import pytest
from msgspec.structs import replace

from strata.driver.policy import Policy
from tests.support.fake_stages import CPU, GPU, job, simulate

DRAFTS = Policy(spec_rows=4, mtp_rows=4, always=True)
GUESSES = replace(DRAFTS, stages=2, pipeline_windows=2)


def run(simulation, *jobs):
    for each in jobs:
        simulation.scheduler.add(each)
    return list(simulation.run())


def segments_of(stages):
    return [segment for window in stages.windows for segment in window.segments]


def reply_of(outputs, id):
    return [sample.token for output in outputs if output.id == id for sample in output.samples]


def test_a_prompt_goes_in_chunks_and_only_the_last_is_sampled():
    simulation, stages = simulate(DRAFTS, window_rows=20)
    run(simulation, asked := job(7, 41, max_tokens=9))
    shapes = [(s.start, s.end, s.settled, s.outputs, s.drafts) for s in segments_of(stages)]
    assert shapes == [
        (0, 20, 20, 0, 0),
        (20, 40, 40, 0, 0),
        (40, 41, 41, 1, 3),
        (41, 45, 42, 4, 3),
        (45, 49, 46, 4, 2),
    ]
    assert segments_of(stages)[0].next_token == asked.prompt[20]


def test_jobs_wait_in_order_and_their_times_leave_the_wait_out():
    times = GPU._replace(window=1, extra_row=0, link=0)
    simulation, _ = simulate(Policy(), times, window_rows=8)
    outputs = run(simulation, job(5, 1, max_tokens=1), job(3, 20, 3), job(9, 2, max_tokens=1))
    seen = [(output.id, output.prompt_seconds, output.decode_seconds) for output in outputs]
    assert seen == [(5, 1, 0), (3, 3, 0), (3, 3, 1), (3, 3, 2), (9, 1, 0)]


@pytest.mark.parametrize("prompt_tokens", range(246, 256))
def test_no_row_is_sent_past_the_context(prompt_tokens):
    simulation, stages = simulate(GUESSES, context=256)
    outputs = run(simulation, job(1, prompt_tokens, max_tokens=32_000))
    assert (len(reply_of(outputs, 1)), outputs[-1].finish) == (256 - prompt_tokens, "length")
    assert sum(window.rows for window in stages.windows) == 255


def test_a_stop_token_among_the_drafts_ends_the_reply_and_gets_no_row():
    simulation, stages = simulate(GUESSES)
    reply, _ = stages.model.reply(job(1, 10, max_tokens=7), 4096)
    outputs = run(simulation, job(1, 10, max_tokens=50, stop_tokens=frozenset(reply[-1:])))
    assert (reply_of(outputs, 1), outputs[-1].finish) == (reply, "stop")
    assert max(segment.end for segment in segments_of(stages)) == 16


@pytest.mark.parametrize(("chance", "held"), [(1.0, 9), (0.0, 0)])
def test_the_counters_tell_drafts_and_guesses(chance, held):
    simulation, _ = simulate(GUESSES, chances=(chance,))
    last = run(simulation, job(1, 10, max_tokens=41))[-1]
    account = simulation.scheduler.describe()
    assert last.guesses >= 9 and last.drafted_tokens >= 30
    assert (last.accepted_tokens, last.held_guesses) == (30 * chance, held)
    for name in ("drafted_tokens", "accepted_tokens", "guesses", "held_guesses"):
        assert account[name] == getattr(last, name)


def test_drafting_stops_below_the_least_probability():
    simulation, _ = simulate(replace(DRAFTS, min_draft_probability=0.7), chances=(0.6,))
    assert run(simulation, job(1, 10, max_tokens=30))[-1].drafted_tokens == 0


@pytest.mark.parametrize(
    ("settings", "rows"),
    [
        ({"mtp_rows": 2}, 2),
        ({"mtp_rows": 2, "lookup_chain": 3}, 5),
        ({"lookup_chain": 3}, 7),
        ({"mtp_rows": 0, "suffix_tokens": 3}, 4),
        ({"mtp_rows": 2, "suffix_tokens": 3}, 4),
    ],
)
def test_copied_tokens_follow_or_replace_the_mtp_drafts(settings, rows):
    simulation, stages = simulate(replace(DRAFTS, **settings), copying=1, vocab=50)
    last = run(simulation, job(1, [*range(50)] * 2, max_tokens=60))[-1]
    assert max(segment.outputs for segment in segments_of(stages)) == rows
    assert last.accepted_tokens == last.drafted_tokens


@pytest.mark.parametrize(("pipeline_windows", "groups", "most"), [(0, 1, 1), (0, 3, 3), (1, 1, 3)])
def test_how_many_windows_are_in_flight(pipeline_windows, groups, most):
    policy = replace(GUESSES, pipeline_windows=pipeline_windows, groups=groups)
    simulation, _ = simulate(policy, slots=6, window_rows=64)
    counts = []
    for id in range(6):
        simulation.scheduler.add(job(id, 300, max_tokens=60))
    while simulation.send():
        counts.append(simulation.scheduler.windows_in_flight)
        simulation.receive()
    assert max(counts) == most


def test_guesses_wait_for_real_work():
    simulation, stages = simulate(replace(GUESSES, groups=2), slots=4)
    outputs = run(simulation, *(job(id, 10, max_tokens=81) for id in range(4)))
    assert all(output.guesses == 0 for output in outputs)
    assert {len(window.segments) for window in stages.windows[1:]} == {2}


@pytest.mark.parametrize("step_rows", [256, 16])
def test_twenty_slots_in_three_groups_all_draft(step_rows):
    policy = replace(DRAFTS, stages=2, groups=3)
    simulation, stages = simulate(policy, slots=20, step_rows=step_rows)
    outputs = run(simulation, *(job(id, 20, max_tokens=41) for id in range(20)))
    assert [output.accepted_tokens for output in outputs if output.finish] == [30] * 20
    by_group = simulation.scheduler.describe()["windows_by_group"]
    assert max(by_group) - min(by_group) <= 2
    assert max(window.rows for window in stages.windows[1:]) == min(step_rows, 28)


def test_groups_even_out_when_one_loses_its_streams():
    simulation, stages = simulate(Policy(stages=2, groups=2), slots=8)
    run(simulation, *(job(id, 20, max_tokens=3 if id < 4 else 40) for id in range(8)))
    assert {len(window.segments) for window in stages.windows[10:-3]} == {2}


def test_without_batch_drafts_only_a_lone_stream_drafts():
    simulation, stages = simulate(replace(DRAFTS, batch_drafts=False), slots=2)
    outputs = run(simulation, job(1, 20, max_tokens=10), job(2, 20, max_tokens=40))
    assert [output.drafted_tokens > 0 for output in outputs if output.finish] == [False, True]
    together = [window for window in stages.windows[1:] if len(window.segments) == 2]
    assert {(s.outputs, s.drafts) for window in together for s in window.segments} == {(1, 0)}


def test_short_prompts_share_a_window_and_pass_a_long_one():
    simulation, stages = simulate(Policy(), slots=3, window_rows=100)
    outputs = run(simulation, job(1, 1000), job(2, 30), job(3, 10))
    assert [len(segment.tokens) for segment in stages.windows[0].segments] == [60, 10, 30]
    assert [output.id for output in outputs if output.finish][-1] == 1


@pytest.mark.parametrize("prompt_cache", [0, 4])
def test_when_pages_run_out_the_youngest_is_resumed_later(prompt_cache):
    policy = replace(GUESSES, prompt_cache=prompt_cache)
    simulation, stages = simulate(policy, slots=3, context=384, pages=6, parked_pages=12)
    jobs = [job(id, 40, max_tokens=300) for id in range(3)]
    outputs = run(simulation, *jobs)
    assert [output.id for output in outputs if output.finish] == [0, 1, 2]
    for each in jobs:
        assert reply_of(outputs, each.id) == stages.model.reply(each, 384)[0]
    admissions = [segment.admission for segment in segments_of(stages) if segment.admission]
    assert len(admissions) - 3 == simulation.scheduler.describe()["preemptions"] >= 2
    assert all(admission.prompt_tokens == 40 for admission in admissions)
    assert all(bool(admission.prefix) == bool(prompt_cache) for admission in admissions[3:])
    assert not any(output.cached_tokens for output in outputs)


def test_a_large_prompt_is_not_starved_by_small_ones():
    simulation, _ = simulate(Policy(), slots=4, context=512, pages=8)
    jobs = [job(id, 500 if id == 2 else 10, max_tokens=5 + id) for id in range(12)]
    assert [output.id for output in run(simulation, *jobs) if output.finish] == list(range(12))


@pytest.mark.parametrize("times", [GPU._replace(prompt_row=2e-4), CPU._replace(prompt_row=1e-3)])
@pytest.mark.parametrize(
    "policy",
    [
        Policy(),
        Policy(stages=2),
        Policy(stages=2, groups=2),
        Policy(stages=2, pipeline_windows=1),
        Policy(stages=4, pipeline_windows=2, groups=4, spec_rows=4, mtp_rows=4),
    ],
)
def test_streams_go_on_while_a_long_prompt_is_read(policy, times):
    simulation, _ = simulate(policy, times, slots=4, context=17_000, window_rows=4096)
    scheduler, heard_at = simulation.scheduler, defaultdict(list)
    for id in range(3):
        scheduler.add(job(id, 30, max_tokens=16_000))
    for count, output in enumerate(simulation.run()):
        heard_at[output.id].append(simulation.now)
        if count == 30:
            scheduler.add(job(9, 16_000))
        if output.id == 9:
            break
    waits = [later - earlier for id in range(3) for earlier, later in pairwise(heard_at[id])]
    assert 0.1 < max(waits) < 0.38
    in_turns = 1 if policy.pipeline_windows else policy.stages
    assert output.prompt_seconds < 1.7 * in_turns * 16_000 * times.prompt_row


@pytest.mark.parametrize("streams", [1, 5])
def test_sequels_hide_the_links(streams):
    times = GPU._replace(window=1, extra_row=0, link=0.25)
    replies, seconds = [], []
    for policy in (Policy(), Policy(sequels=True)):
        simulation, stages = simulate(policy, times, slots=streams)
        outputs = run(simulation, *[job(id, 3, max_tokens=101) for id in range(streams)])
        assert sum(window.rows for window in stages.windows) == streams * 103
        replies.append([reply_of(outputs, id) for id in range(streams)])
        seconds.append(outputs[-1].decode_seconds)
    assert replies[0] == replies[1]
    assert seconds == [150, 100.5]


def test_a_newcomer_joins_streams_that_run_on_sequels():
    simulation, stages = simulate(Policy(sequels=True), slots=2)
    simulation.scheduler.add(job(0, 3, max_tokens=60))
    for count, _ in enumerate(simulation.run()):
        if count == 10:
            simulation.scheduler.add(job(1, 30, max_tokens=20))
    assert sum(len(window.segments) == 2 for window in stages.windows) == 19
