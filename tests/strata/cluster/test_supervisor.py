"""The supervisor's thread over crews that have no processes, with a clock that the test drives."""

import signal
import threading
from concurrent.futures import Future
from io import StringIO
from types import SimpleNamespace

import pytest
from rich.console import Console

from stages.errors import ModelError
from strata.cluster import supervisor as module
from strata.cluster.errors import EngineError
from strata.cluster.supervisor import Supervisor
from tests.support.engine import wait_until

pytestmark = pytest.mark.timeout(60)
TICK_SECONDS = module._TICK_SECONDS


class Time(threading.Event):
    """Stands in for the supervisor's clock and its waits, each of which takes `step_seconds`."""

    seconds, step_seconds = 0.0, TICK_SECONDS

    def wait(self, timeout):
        self.seconds += self.step_seconds
        return super().wait(0.0001)


class FakeCrew:
    """Its own client, Ray and only actor."""

    title, failure, deliveries, dismissed, is_far = "the driver", None, 0, False, False

    def __init__(self):
        self.client, self.actors, self.ray = self, [self], SimpleNamespace(failure=lambda: None)
        self.answer = Future()
        self.answer.set_result((0, False))

    def call(self, method):
        return self.answer

    def fail(self, cause):
        self.failure = self.failure or cause

    def close(self):
        self.fail("closed")

    def dismiss(self, on_wait):
        self.dismissed = True

    def successor(self, on_wait):
        assert self.dismissed
        return FakeCrew()


@pytest.fixture
def time(monkeypatch):
    time = Time()
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: time.seconds))
    return time


@pytest.fixture
def sigterm():
    received = []
    before = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    yield received
    signal.signal(signal.SIGTERM, before)


def supervise(time, prepare, crew=None):
    log = StringIO()
    supervisor = Supervisor(crew or FakeCrew(), prepare, [], Console(file=log))
    supervisor._leaving = time
    return supervisor, log


def test_failures_in_a_row_back_off(time):
    starts = []

    def prepare(crew, on_wait):
        starts.append(time.seconds)
        if len(starts) < 10:
            crew.fail("lost again")

    supervisor, _ = supervise(time, prepare)
    supervisor.crew.fail("lost")
    with supervisor:
        assert wait_until(lambda: supervisor.restarts == 10)
        assert supervisor.crew.failure is None
    assert starts == [0, 0, 1, 3, 7, 15, 31, 61, 91, 121]


def test_a_restart_that_keeps_failing_ends_the_launcher_with_its_cause(time, sigterm):
    def prepare(crew, on_wait):
        raise ModelError("stage 0: the file is gone")

    supervisor, log = supervise(time, prepare)
    supervisor.crew.fail("stage 0 was lost")
    with pytest.raises(EngineError, match="3 times: stage 0: the file is gone"), supervisor:
        assert wait_until(lambda: sigterm)
    assert log.getvalue().splitlines() == [
        "Restarting the engine: stage 0 was lost",
        *["The restart failed; trying again: stage 0: the file is gone"] * 2,
    ]


def test_leaving_breaks_off_a_restart(time, sigterm):
    loading = []

    def prepare(crew, on_wait):
        loading.append(crew)
        while True:
            on_wait()

    supervisor, _ = supervise(time, prepare)
    supervisor.crew.fail("lost")
    with supervisor:
        assert wait_until(lambda: loading)
    assert (loading[0].failure, supervisor.restarts, sigterm) == ("closed", 0, [])


def test_an_hour_of_suspension_counts_as_a_second(time):
    crew, starts, time.step_seconds = FakeCrew(), [], 3600
    crew.answer = Future()
    supervisor, _ = supervise(time, lambda *_: starts.append(time.seconds), crew)
    with supervisor:
        assert wait_until(lambda: starts)
    assert "has not answered for 10 s" in crew.failure and starts == [11 * 3600]
