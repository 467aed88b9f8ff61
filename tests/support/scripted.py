"""An engine that emits chosen tokens, for tests of the front end."""

import asyncio
import threading
from dataclasses import dataclass, field

from stages.messages import Sample
from strata.cluster.errors import EngineError
from strata.driver.protocol import Output

HANG = "hang"  # in a script: no further token comes
DIE = "die"  # in a script: a stage is lost


@dataclass
class ScriptedEngine:
    config: object
    script: list = field(default_factory=list)
    next_scripts: list = field(default_factory=list)  # for the jobs that follow, one each
    window: int = 1  # tokens in each output
    totals: dict = field(default_factory=dict)  # in each output
    failure: str | None = None
    vision: object = None
    jobs: list = field(default_factory=list)
    running: int = 0
    changed: threading.Condition = field(default_factory=threading.Condition)

    async def stages(self):
        return {"stages": [{"index": 0}]}

    async def generate(self, job):
        self.jobs.append(job)
        script = self.script
        self.script = self.next_scripts.pop(0) if self.next_scripts else script
        self._count(+1)
        try:
            samples = []
            for count, token in enumerate(script, 1):
                if token == HANG:
                    await asyncio.Event().wait()
                if token == DIE:
                    raise EngineError("stage 1 was lost")
                samples.append(_sample(token, job.sampling.logprobs))
                full = "length" if count == job.max_tokens else None
                finish = "stop" if token in job.stop_tokens else full
                if finish or len(samples) == self.window:
                    await asyncio.sleep(0)
                    seconds = {"prompt_seconds": 0.5, "decode_seconds": (count - 1) / 100}
                    yield Output(id=job.id, samples=samples, finish=finish, **seconds | self.totals)
                    samples = []
                if finish:
                    return
            raise AssertionError("the script ran out")
        finally:
            self._count(-1)

    def wait_until_running(self, jobs):
        with self.changed:
            assert self.changed.wait_for(lambda: self.running == jobs, timeout=30)

    def _count(self, change):
        with self.changed:
            self.running += change
            self.changed.notify_all()


def _sample(token, alternatives):
    if alternatives is None:
        return Sample(token)
    return Sample(token, -0.5, [(token + rank, -0.5 - rank) for rank in range(alternatives)])
