"""Which of a cluster's nodes get which stages. Nothing here knows Ray."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stages.errors import DeviceError
from strata.cluster.devices import card_number
from strata.settings import Config
from strata.settings.kinds import as_text


class Offer(NamedTuple):
    """What Ray has not given away on a node."""

    id: str
    address: str
    gpus: int
    cpus: int
    all_gpus: int
    all_cpus: int
    is_home: bool = False  # the launcher runs there

    @property
    def usable_gpus(self) -> int:
        return min(self.gpus, self.cpus)


class Bundle(NamedTuple):
    """A card with the stages that share it, or a stage without one. Each stage takes a CPU."""

    stages: tuple[int, ...]
    gpus: int


class Group(NamedTuple):
    """The bundles of one node, and the node that was chosen for them."""

    bundles: Sequence[Bundle]
    node: Offer


class ShortageError(DeviceError):
    """The cluster does not have, or has given away, what the stages need."""


def lay_out(config: Config, offers: Sequence[Offer]) -> tuple[Config, list[Group]]:
    """Settle --devices and --nodes. The groups are in the order of their first stages."""
    config = _settle_devices(config, offers)
    bundles, asked = _bundles(config.settings.devices), config.settings.nodes
    if asked != "auto" and asked > len(bundles):
        names = as_text(config.settings.devices)
        raise ShortageError(
            f"--nodes {asked} needs a device for each node, but --devices {names} "
            f"has {len(bundles)}. {_list_offers(offers)}"
        )
    gpus, cpus = _needs(bundles)
    ranked = sorted(offers, key=lambda o: (min(o.usable_gpus, gpus), min(o.cpus, cpus), o.is_home))
    for count in range(1, len(bundles) + 1) if asked == "auto" else [asked]:
        nodes = ranked[-count:]
        # The second order serves a CPU stage that follows the GPUs, on a node that has none.
        groups = _spread(bundles, nodes) or _spread(bundles, nodes[::-1])
        if len(groups) == count:
            return config.settle("nodes", count), groups
    raise _shortage(bundles, "" if asked == "auto" else f" on {asked} node(s)", offers)


def move(groups: Sequence[Group], offers: Sequence[Offer]) -> list[Group]:
    """Find each group a node again: its own, one that came back at its address, or any other."""
    moved: dict[int, Group] = {}
    for field in ("id", "address", None):
        for index in sorted(range(len(groups)), key=lambda n: _needs(groups[n].bundles))[::-1]:
            bundles, old = groups[index]
            taken = [group.node for group in moved.values()]
            fitting = (o for o in offers if o not in taken and _holds(o, bundles))
            alike = [o for o in fitting if not field or getattr(o, field) == getattr(old, field)]
            if alike and index not in moved:
                moved[index] = Group(bundles, alike[0])
    for index, (bundles, old) in enumerate(groups):
        if index not in moved:
            raise _shortage(bundles, f" on a node in the place of {old.address}", offers)
    return [moved[index] for index in range(len(groups))]


def _settle_devices(config: Config, offers: Sequence[Offer]) -> Config:
    names = config.settings.devices
    if names == "auto":
        return _choose_devices(config, offers)
    cards = list(dict.fromkeys(name for name in names if card_number(name) is not None))
    numbered = tuple(f"cuda:{cards.index(name)}" if name in cards else name for name in names)
    reason = "numbered in order on a cluster, where Ray chooses the cards"
    return config.settle("devices", numbered, reason)


def _choose_devices(config: Config, offers: Sequence[Offer]) -> Config:
    """Links between nodes slow a lone conversation, so one node is taken unless more are asked."""
    assert config.spec
    split, asked = config.settings.layer_split, config.settings.nodes
    nodes, free = 1 if asked == "auto" else asked, sorted(o.usable_gpus for o in offers)
    has_gpus = any(offer.all_gpus for offer in offers)
    count = min(max(nodes, sum(free[-nodes:])), config.spec.layers)
    count = count if split == "auto" else len(split) + 1
    names = tuple(f"cuda:{card}" if has_gpus else "cpu" for card in range(count))
    if (idle := sum(free) - count) > 0 and (split, asked) == ("auto", "auto"):
        config = config.noting(f"the cluster has {idle} more free GPU(s); --nodes takes more nodes")
    return config.settle("devices", names)


def _bundles(names: Sequence[str]) -> list[Bundle]:
    sharers: dict[str | int, list[int]] = {}
    for stage, name in enumerate(names):
        sharers.setdefault(stage if card_number(name) is None else name, []).append(stage)
    return [Bundle(tuple(stages), int(isinstance(key, str))) for key, stages in sharers.items()]


def _needs(bundles: Sequence[Bundle]) -> tuple[int, int]:
    return sum(bundle.gpus for bundle in bundles), sum(len(bundle.stages) for bundle in bundles)


def _holds(offer: Offer, bundles: Sequence[Bundle]) -> bool:
    gpus, cpus = _needs(bundles)
    return gpus <= offer.gpus and cpus <= offer.cpus


def _spread(bundles: Sequence[Bundle], nodes: Sequence[Offer]) -> list[Group]:
    """Give each node a run of bundles, as evenly as they fit if the smallest node comes first."""
    groups = []
    for index, node in enumerate(nodes):
        share = len(bundles) // (len(nodes) - index)
        count = next(n for n in range(share, -1, -1) if _holds(node, bundles[:n]))
        if not count:
            return []
        groups.append(Group(bundles[:count], node))
        bundles = bundles[count:]
    return [] if bundles else groups


def _shortage(bundles: Sequence[Bundle], where: str, offers: Sequence[Offer]) -> ShortageError:
    gpus, cpus = _needs(bundles)
    needs = f"{gpus} GPU(s) and {cpus} CPU(s)" if gpus else f"{cpus} CPU(s)"
    return ShortageError(f"the stages need {needs}{where}. {_list_offers(offers)}")


def _list_offers(offers: Sequence[Offer]) -> str:
    nodes = "; ".join(
        f"{o.gpus} of {o.all_gpus} GPU(s) and {o.cpus} of {o.all_cpus} CPU(s) on {o.address}"
        for o in sorted(offers, key=lambda offer: (-offer.gpus, offer.address))
    )
    return f"Free in the Ray cluster: {nodes}"
