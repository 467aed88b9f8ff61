"""An engine whose reports come from the real scheduler, on two simulated stages."""

from dataclasses import dataclass, field
from itertools import count

from strata.driver.policy import Policy
from tests.support.fake_stages import job, simulate
from tests.support.scripted import ScriptedEngine

GUESSING = Policy(stages=2, pipeline_windows=2, spec_rows=3, mtp_rows=3, always=True)
GIB = 1 << 30


def guessing_simulation(slots=4):
    return simulate(GUESSING, chances=(0.85,), slots=slots)[0]


def _stage(index):
    return {
        "index": index,
        "node": f"node{index}",
        "device": "cuda:0",
        "device_model": "a simulated card",
        "layers": [24 * index, 24 * index + 23],
        "planned_bytes": {"weights": GIB, "workspace": GIB, "spare": GIB // 2},
        "bytes": {"weights": 4 * GIB, "state": 2 * GIB},
        "busy_share": 0.75,
        "busy_seconds": 1.5 + index,
    }


@dataclass
class SimulatedEngine(ScriptedEngine):
    """`work` runs jobs on the simulation. Requests over HTTP get the script."""

    simulation: object = field(default_factory=guessing_simulation)
    accounts: list = field(default_factory=lambda: [_stage(0), _stage(1)])
    restarts: int = 0
    reports: int = 0  # how often the actors were asked
    _ids: count = field(default_factory=count)

    def work(self, prompt_tokens=600, max_tokens=40):
        """Return the reply's last output."""
        self.simulation.scheduler.add(job(next(self._ids), prompt_tokens, max_tokens))
        return list(self.simulation.run())[-1]

    def restart(self):
        self.simulation, self.failure, self.restarts = (
            guessing_simulation(),
            None,
            self.restarts + 1,
        )

    async def stages(self):
        self.reports += 1
        driver = self.simulation.scheduler.describe()
        return {"stages": self.accounts, "driver": driver, "restarts": self.restarts}

    async def activity(self, run, after):
        return self.simulation.scheduler.activity(run, after)
