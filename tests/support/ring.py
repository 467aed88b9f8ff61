"""The real driver, stage loops and links, around fake runners and without Ray.

`python -m tests.support.ring` prints what they add to a decode window.
"""

import asyncio
import multiprocessing
import statistics
import tempfile
import time
from contextlib import closing, contextmanager
from itertools import pairwise

import numpy as np

from stages.actor import Counters, Load, run_windows
from stages.link import Route
from stages.messages import Capacity, Sample, Sampling, Verdict
from strata.cluster.client import DriverClient
from strata.driver.actor import DriverActor
from strata.driver.policy import Policy
from strata.driver.protocol import Job

CAPACITY = Capacity(slots=1, pages=1 << 14, context_tokens=1 << 20, window_rows=256)


class FakeRunner:
    """Each stage adds one to a row, so the next token is the last one plus the number of stages."""

    def __init__(self, width, is_last):
        self._rows = np.zeros((CAPACITY.window_rows, width), np.float32)
        self._is_last = is_last

    def run(self, window, residuals):
        (segment,), rows = window.segments, self._rows[: window.rows]
        if residuals is None:
            rows.T[:] = [token + 1 for token in segment.tokens]
        else:
            np.add(np.frombuffer(residuals, np.float32).reshape(rows.shape), 1, out=rows)
        samples = [[Sample(int(rows[-1, -1]))] * segment.outputs]
        return Verdict(window.serial, samples, [], [[]]) if self._is_last else rows


def _run_stage(runner, width, is_last, route):
    run_windows(runner(width, is_last), route, Counters(), Load())


@contextmanager
def fake_ring(stages, width, spin=False, capacity=CAPACITY, runner=FakeRunner):
    """Give a client of a driver and of stages that each have a process."""
    spawn = multiprocessing.get_context("spawn").Process
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        outputs, *inbound = (f"ipc://{folder}/{index}" for index in range(stages + 2))
        ring, *routes = (Route(*ends, spin) for ends in pairwise([*inbound, inbound[0]]))
        orders = capacity, Policy(stages=stages), ring, outputs
        processes = [spawn(target=DriverActor().run, args=orders)]
        for route in routes:
            arguments = runner, width, route is routes[-1], route
            processes.append(spawn(target=_run_stage, args=arguments))
        try:
            for process in processes:
                process.start()
            with closing(DriverClient(ring.inbound, outputs)) as client:
                yield client
        finally:
            for process in processes:
                process.kill()
                process.join()


async def _window_seconds(client, windows):
    job = Job(id=0, prompt=[0], max_tokens=windows, sampling=Sampling())
    times = [(time.perf_counter(), out.decode_seconds) async for out in client.generate(job)]
    median = statistics.median(b[1] - a[1] for a, b in pairwise(times))
    return median, (times[-1][0] - times[0][0]) / (windows - 1)


if __name__ == "__main__":
    from strata.cluster.devices import host_cores, may_spin

    for stages in (1, 2, 3):
        for spin in sorted({False, may_spin(["cuda"] * stages, len(host_cores()))}):
            with fake_ring(stages, 10_240, spin) as client:
                median, mean = asyncio.run(_window_seconds(client, 10_000))
            print(f"{stages=} {spin=}: median {median * 1e6:.0f} us, mean {mean * 1e6:.0f} us")
