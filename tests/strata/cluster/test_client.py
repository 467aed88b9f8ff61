import asyncio
import threading
from contextlib import aclosing

import pytest

from stages.messages import Sampling
from strata.cluster.errors import EngineError
from strata.driver.protocol import Job
from tests.support.ring import fake_ring

pytestmark = pytest.mark.timeout(60)
ENDLESS = 1 << 19


@pytest.fixture(scope="module")
def client():
    with fake_ring(stages=2, width=2048, spin=True) as client:  # a full window is 2 MiB
        yield client


def job(id, prompt, max_tokens):
    return Job(id=id, prompt=prompt, max_tokens=max_tokens, sampling=Sampling())


async def reply(client, job):
    return [sample.token async for output in client.generate(job) for sample in output.samples]


def test_each_job_hears_its_own_tokens(client):
    async def run():
        jobs = [job(id, [0] * 300 * id + [100 * id], 3) for id in range(4)]
        return await asyncio.gather(*(reply(client, each) for each in jobs))

    assert asyncio.run(run()) == [[2, 4, 6], [102, 104, 106], [202, 204, 206], [302, 304, 306]]


def test_jobs_that_are_closed_or_cancelled_give_up_the_slot(client):
    async def run():
        async with aclosing(client.generate(job(10, [1], ENDLESS))) as outputs:
            await anext(outputs)
            queued = asyncio.create_task(reply(client, job(11, [1], ENDLESS)))
            await anext(outputs)
            await asyncio.sleep(0)
            queued.cancel()
        return await reply(client, job(12, [5], 2))

    assert asyncio.run(run()) == [7, 9]


def test_a_failure_ends_open_jobs_and_refuses_new_ones():
    async def run(client):
        tasks = [asyncio.create_task(reply(client, job(id, [1], ENDLESS))) for id in range(2)]
        await asyncio.sleep(0)
        threading.Thread(target=client.fail, args=["stage 0 was lost"]).start()
        ends = await asyncio.gather(*tasks, return_exceptions=True)
        return ends + await asyncio.gather(reply(client, job(2, [1], 1)), return_exceptions=True)

    with fake_ring(stages=1, width=1) as client:
        ends = asyncio.run(run(client))
    assert [(type(end), str(end)) for end in ends] == [(EngineError, "stage 0 was lost")] * 3
    assert client.failure == "stage 0 was lost"
