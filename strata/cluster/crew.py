"""One set of actors and the links between them, from their start to their death."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path

from stages.actor import StageActor
from stages.link import Route
from stages.messages import StagePlan
from strata.cluster import devices
from strata.cluster.actors import Actor, gather, kill
from strata.cluster.client import DriverClient
from strata.cluster.errors import DroppedCallError
from strata.cluster.local_ray import LocalRay
from strata.cluster.plan import Plan
from strata.driver.actor import DriverActor

_serials = itertools.count()


class Crew:
    """The launcher calls `greet`, has the stages loaded, and then calls `run`."""

    def __init__(
        self, ray: LocalRay, placements: Sequence[devices.Placement], threads: int
    ) -> None:
        self.ray, self._placements, self._threads = ray, placements, threads
        self.stages = [
            Actor(
                f"stage {index} ({placement.name})",
                ray.folder,
                StageActor,
                devices.stage_environment(placement, threads, os.environ),
                placement.cpus,
                gpu_share=placement.gpu_share,
            )
            for index, placement in enumerate(placements)
        ]
        self.driver = Actor("the driver", ray.folder, DriverActor)
        self.actors = [self.driver, *self.stages]
        # Names of its own, so that nothing sent to an earlier crew reaches this one.
        serial = next(_serials)
        self._links = [ray.folder / f"link{serial}-{n}" for n in range(len(placements) + 2)]
        outputs, commands = map(_address, self._links[:2])
        self.client = DriverClient(commands, outputs)

    def successor(self) -> Crew:
        return Crew(self.ray, self._placements, self._threads)

    def greet(self, on_wait: Callable[[], None] = lambda: None) -> None:
        """Wait for the processes, and learn which they are."""
        accounts = gather([actor.call("describe") for actor in self.actors], on_wait)
        for actor, account in zip(self.actors, accounts, strict=True):
            actor.identify(account["pid"])
        self.ray.sweep_at_exit()

    def reload(self, plans: Sequence[StagePlan], plan: Plan, on_wait: Callable[[], None]) -> None:
        """Load the stages as an earlier crew's were."""
        orders = list(zip(self.stages, plans, plan.allowed_bytes, strict=True))
        gather([stage.call("open", own.device) for stage, own, _ in orders], on_wait)
        gather([stage.call("load", *order) for stage, *order in orders], on_wait)

    def run(self, plan: Plan, spin: bool) -> None:
        """Join the actors in a ring and start their loops, which end only if something fails."""
        outputs, *inbound = map(_address, self._links)
        ring, *routes = (Route(*ends, spin) for ends in itertools.pairwise([*inbound, inbound[0]]))
        loops = [stage.call("run", route) for stage, route in zip(self.stages, routes, strict=True)]
        for loop in (*loops, self.driver.call("run", plan.capacity, plan.policy, ring, outputs)):
            loop.add_done_callback(self._on_loop_ended)

    def _on_loop_ended(self, call: Future[None]) -> None:
        # The loop outlives a dropped call, and the actor's pulse tells when it does end.
        if not isinstance(error := call.exception(), DroppedCallError):
            self.client.fail(str(error))

    def dismiss(self, on_wait: Callable[[], None]) -> None:
        """End open jobs, kill the actors, and wait until they hold no memory."""
        self.client.close()
        kill(self.actors, on_wait)
        for link in self._links:
            link.unlink(missing_ok=True)


def _address(link: Path) -> str:
    return f"ipc://{link}"
