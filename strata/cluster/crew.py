"""One set of actors and the links between them, from their start to their death."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from msgspec.structs import replace

from stages.actor import StageActor
from stages.experts.helper_actor import HelperActor
from stages.gate import Gate, new_key
from stages.link import Route
from stages.messages import StagePlan
from stages.probe import Hardware
from strata.cluster import devices
from strata.cluster.actors import Actor, gather, kill
from strata.cluster.client import DriverClient
from strata.cluster.errors import DroppedCallError, EngineError
from strata.cluster.fitter import RUNTIME_BYTES
from strata.cluster.model_files import localize, origin_of
from strata.cluster.nodes import Lease, Node, Ray, free_port
from strata.cluster.plan import Plan
from strata.cluster.threads import on_node
from strata.driver.actor import DriverActor

_serials = itertools.count()


class Crew:
    """The launcher calls `greet`, has the devices opened, and then calls `load` and `run`.

    `names` are the stages' devices, and `threads` the most that a stage of each node may use.
    `helper` is the helper's device, on the launcher's node.
    """

    def __init__(
        self, ray: Ray, lease: Lease, names: Sequence[str], threads: list[int], helper: str | None
    ) -> None:
        self.ray, self._names, self._threads = ray, names, threads
        self.placements = _place(lease, names, threads)
        self.nodes = [lease.nodes[node] for node in lease.stage_nodes]  # of each stage
        self._ring_nodes = [lease.home, *self.nodes]
        seats = zip(self.placements, self.nodes, lease.stage_nodes, lease.options[1:], strict=True)
        self.stages = [
            Actor(
                f"stage {index} ({placement.name}{f' on {node.address}' if node.address else ''})",
                node.logs,
                StageActor,
                ray.environment(placement, threads[number]),
                placement.cpus,
                num_gpus=placement.gpu_share,
                **options,
            )
            for index, (placement, node, number, options) in enumerate(seats)
        ]
        self.driver = Actor("the driver", lease.home.logs, DriverActor, **lease.options[0])
        self.helper: Actor | None = None
        self._helper_name = helper
        if helper:  # it reserves nothing, which the private Ray allows
            (self._helper_placement,) = devices.place_stages([helper], [], 1)
            own = ray.environment(self._helper_placement, 1)
            title = f"the helper ({helper})"
            self.helper = Actor(title, lease.home.logs, HelperActor, own, num_cpus=0)
        self.whereabouts: list[dict[str, str | None]] = []  # of each stage, once it runs
        # Names of its own, so that nothing sent to an earlier crew reaches this one.
        self._folder, self._prefix = lease.home.folder, f"link{next(_serials)}-"
        self._outputs, *self._inbound = (
            f"ipc://{node.folder}/{self._prefix}{index}"
            for index, node in enumerate([lease.home, *self._ring_nodes])
        )
        self.client = DriverClient(self._inbound[0], self._outputs)

    @property
    def actors(self) -> list[Actor]:
        return [self.driver, *self.stages, *filter(None, [self.helper])]

    @property
    def seats(self) -> list[tuple[Actor, devices.Placement]]:
        """The actors that have a device: the stages, and then any helper."""
        stages = list(zip(self.stages, self.placements, strict=True))
        return [*stages, (self.helper, self._helper_placement)] if self.helper else stages

    def successor(self, on_wait: Callable[[], None]) -> Crew:
        lease = self.ray.lease(on_wait)
        return Crew(self.ray, lease, self._names, self._threads, self._helper_name)

    def greet(self, on_wait: Callable[[], None] = lambda: None) -> None:
        """Wait for the processes, and learn which they are."""
        accounts = gather([actor.call("describe") for actor in self.actors], on_wait)
        nodes = [*self._ring_nodes, self._ring_nodes[0]]  # the last is for a helper
        for actor, node, account in zip(self.actors, nodes, accounts, strict=False):
            actor.identify(account["pid"])
            node.sweep_at_exit([account["pid"]])

    def open(self, on_wait: Callable[[], None] = lambda: None) -> list[Hardware]:
        return gather([actor.call("open", own.device) for actor, own in self.seats], on_wait)

    def load(self, plans: Sequence[StagePlan], plan: Plan, on_wait: Callable[[], None]) -> None:
        def watch_helper() -> None:
            if self.client.failure:  # or the stages would wait minutes for their experts
                raise EngineError(self.client.failure)
            on_wait()

        own = dict(enumerate(self._load_helper(plans, plan, on_wait)))
        if far := [index for index, node in enumerate(self.nodes) if node.keeper]:
            origin = origin_of(str(plan.config.settings.model), plans[0])
            calls = [self.nodes[index].run(localize, plans[index], origin) for index in far]
            own.update(zip(far, gather(calls, on_wait), strict=True))
        orders = zip(self.stages, own.values(), plan.allowed_bytes, strict=True)
        gather([stage.call("load", *order) for stage, *order in orders], watch_helper)

    def run(self, plan: Plan, on_wait: Callable[[], None] = lambda: None) -> None:
        """Join the actors in a ring and start their loops, which end only if something fails."""
        nodes, inbound = self._ring_nodes, self._addresses(on_wait)
        self.whereabouts = [
            {"address": node.address, "link": own.endpoint if isinstance(own, Gate) else None}
            for node, own in zip(self.nodes, inbound[1:], strict=True)
        ]
        ring, *routes = (
            Route(own, onward, self._may_spin(node))
            for own, onward, node in zip(inbound, [*inbound[1:], inbound[0]], nodes, strict=True)
        )
        loops = [stage.call("run", route) for stage, route in zip(self.stages, routes, strict=True)]
        loops.append(self.driver.call("run", plan.capacity, plan.policy, ring, self._outputs))
        for loop in loops:
            loop.add_done_callback(self._on_loop_ended)

    def dismiss(self, on_wait: Callable[[], None]) -> None:
        """End open jobs, kill the actors, and wait until they hold no memory."""
        self.client.close()
        kill(self.actors, on_wait)
        self.ray.release(on_wait)
        for link in self._folder.glob(f"{self._prefix}*"):
            link.unlink()

    def _load_helper(
        self, plans: Sequence[StagePlan], plan: Plan, on_wait: Callable[[], None]
    ) -> Sequence[StagePlan]:
        """Start it, or end one that the plan has no use for. Return the plans, with their desks."""
        if not (self.helper and plan.helper):
            kill(self.actors[len(self._ring_nodes) :], on_wait)
            self.helper = self._helper_name = None
            return plans
        served = {
            index: replace(own, experts=replace(own.experts, helper_desk=self._desk(index)))
            for index, own in enumerate(plans)
            if own.experts and own.experts.helper_bytes
        }
        order = (
            [*served.values()],
            self._helper_placement.device,
            plan.helper.nbytes - RUNTIME_BYTES,
        )
        gather([self.helper.call("load", *order)], on_wait)
        self.helper.call("run").add_done_callback(self._on_loop_ended)
        return [served.get(index, own) for index, own in enumerate(plans)]

    def _desk(self, stage: int) -> str:
        return f"{self._folder}/{self._prefix}desk{stage}"

    def _addresses(self, on_wait: Callable[[], None]) -> list[str | Gate]:
        """Return where each actor receives: at a gate, if the one before it is on another node."""
        addresses: list[str | Gate] = [*self._inbound]
        for index, node in enumerate(self._ring_nodes):
            if node.address and node.keeper is not self._ring_nodes[index - 1].keeper:
                (port,) = gather([node.run(free_port, node.address)], on_wait)
                addresses[index] = Gate(self._inbound[index], node.address, port, new_key())
        return addresses

    def _may_spin(self, node: Node) -> bool:
        pairs = zip(self._names, self.nodes, strict=True)
        names = [name for name, own in pairs if own.keeper is node.keeper]
        return devices.may_spin(names, node.usable_cores)

    def _on_loop_ended(self, call: Future[None]) -> None:
        # The loop outlives a dropped call, and the actor's pulse tells when it does end.
        if not isinstance(error := call.exception(), DroppedCallError):
            self.client.fail(str(error))


def _place(lease: Lease, names: Sequence[str], threads: Sequence[int]) -> list[devices.Placement]:
    by_node = [
        devices.place_stages(on_node(names, lease.stage_nodes, number), node.cores, threads[number])
        for number, node in enumerate(lease.nodes)
    ]
    return [by_node[number].pop(0) for number in lease.stage_nodes]
