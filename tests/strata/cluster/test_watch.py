from concurrent.futures import Future
from dataclasses import dataclass

import pytest

from stages.messages import Capacity, ExpertPlan, StagePlan
from strata.cluster.errors import DroppedCallError, EngineError
from strata.cluster.watch import Watch, window_limit_seconds

SILENT = object()


@dataclass
class Fake:
    title: str
    pulse: object
    calls: int = 0
    is_far: bool = False

    def call(self, method):
        self.calls += 1
        answer = Future()
        if isinstance(self.pulse, Exception):
            answer.set_exception(self.pulse)
        elif self.pulse is not SILENT:
            answer.set_result(self.pulse)
        return answer


def watched(*pulses):
    """The first stage is a fast one, and the second a slow one."""
    actors = list(map(Fake, ("the driver", "stage 0", "stage 1"), pulses))
    return Watch(actors, [60, 1800]), actors


@pytest.mark.parametrize(
    ("pulses", "culprit", "limit"),
    [
        ([(5, False), 5, SILENT], "stage 1", 10),
        ([(5, False), DroppedCallError(), 5], "stage 0", 10),
        ([SILENT, 5, 5], "the driver", 10),
        ([(5, True), 3, 3], "stage 0", 60),
        ([(5, True), 5, 4], "stage 1", 1800),
        ([(5, True), 5, 5], "the driver", 60),
    ],
)
def test_a_stall_is_blamed_on_its_actor_at_that_actors_limit(pulses, culprit, limit):
    watch, _ = watched(*pulses)
    assert not any(watch.check(1, 0) for _ in range(limit))
    cause = watch.check(1, 0) or watch.check(1, 0)
    assert cause.startswith(f"{culprit} stalled") and cause.endswith(f"for {limit} s")


def test_idleness_and_a_prompt_that_advances_are_no_stalls():
    watch, (driver, first, last) = watched((5, False), 5, 5)
    assert not any(watch.check(1, 0) for _ in range(2000))
    for finished in range(5, 10):
        driver.pulse, first.pulse, last.pulse = (finished + 1, True), finished, finished
        assert not any(watch.check(1, 0) for _ in range(59))


def test_a_dropped_call_is_made_again_and_any_other_error_is_a_failure():
    watch, (_, first, _) = watched((5, False), DroppedCallError(), 5)
    assert not any(watch.check(1, 0) for _ in range(5))
    first.pulse = 5
    assert not any(watch.check(1, 0) for _ in range(50))
    first.pulse = EngineError("stage 0 was lost")
    assert [watch.check(1, 0), watch.check(1, 0)] == [None, "stage 0 was lost"]


def test_actors_are_left_alone_while_tokens_flow():
    watch, actors = watched(SILENT, SILENT, SILENT)
    assert not any(watch.check(1, deliveries) for deliveries in range(1, 100))
    assert not any(actor.calls for actor in actors)


@pytest.mark.parametrize(
    ("fields", "portable", "limit"),
    [
        ({}, False, 60),
        ({"experts": ExpertPlan(cache_bytes=1)}, False, 60),
        ({}, True, 1800),
        ({"device": "cpu"}, False, 1800),
        ({"experts": ExpertPlan(cache_bytes=1, home="mapped")}, False, 1800),
        ({"vision_path": "tower", "vision_on_cpu": True}, False, 1800),
    ],
)
def test_only_a_stage_that_cannot_be_slow_has_the_short_limit(fields, portable, limit):
    capacity = Capacity(slots=1, pages=1, context_tokens=1, window_rows=1)
    usual = {"model_path": "", "device": "cuda:0", "first_layer": 0, "end_layer": 1, "threads": 1}
    plan = StagePlan(capacity=capacity, exact=False, **usual | fields)
    assert window_limit_seconds(plan, portable) == limit
