"""The memory plan as `strata config` shows it: from headers and nvidia-smi, opening no device."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rich.console import Console

from stages.errors import DeviceError
from stages.probe import Hardware, Memory, host_memory
from stages.weights.checkpoint import Checkpoint
from stages.weights.vision import VisionCheckpoint
from strata.cluster import devices
from strata.cluster.display import describe_plan, print_helper, print_ram, print_stage
from strata.cluster.expert_settings import settle_profile
from strata.cluster.fitter import MIB, Device
from strata.cluster.helper_plan import plan_helper, seat_helper
from strata.cluster.plan import Plan, make_plan
from strata.cluster.threads import settle_threads, starting_threads
from strata.cluster.venue import cluster_address
from strata.settings import Config, Settings
from strata.settings.report import print_line

CONTEXT_MIB = 512
_CPU = Hardware("this machine's", 50 * 10**9)
_GPU_BYTES_PER_SECOND = 10**12
_QUERY = ("--query-gpu=index,uuid,memory.free,memory.total,name", "--format=csv,noheader,nounits")


class Card(NamedTuple):
    name: str
    free_mib: int
    total_mib: int


@dataclass(frozen=True)
class Forecast:
    plan: Plan
    assumed: list[str]
    known_changes: int  # of the config, before the plan

    def to_json(self) -> dict[str, Any]:
        """Under "settings" are those that the plan settles or changes."""
        config = self.plan.config
        entries, changes = config.to_json()["settings"], config.changes[self.known_changes :]
        return {
            "assumed": self.assumed,
            "settings": {change.name: entries[change.name] for change in changes},
            "reasons": [str(change) for change in changes if change.reason],
            **describe_plan(self.plan),
        }

    def show(self, console: Console, report: Callable[[Config], None]) -> None:
        body = describe_plan(self.plan)
        print_line(console, f"memory plan, assuming: {'; '.join(self.assumed)}", "bold")
        report(self.plan.config)
        for stage in body["stages"]:
            print_stage(console, stage, body["capacity"])
        print_helper(console, body["helper"])
        print_ram(console, body["ram"])


def make_forecast(
    checkpoint: Checkpoint, block: Checkpoint | None, tower: VisionCheckpoint | None, config: Config
) -> Forecast:
    settings, ram, known_changes = config.settings, host_memory(), len(config.changes)
    if cluster_address(config) or settings.nodes not in ("auto", 1):
        raise DeviceError("the stages run on a cluster, whose nodes are measured at the start")
    config = config.settle("nodes", 1)
    cards = [] if set(settings.devices) == {"cpu"} else listed_cards()
    config = seat_helper(config, len(cards))
    names = _device_names(config.settings, len(cards))[: checkpoint.spec.layers]
    cores = [devices.usable_cores(devices.host_cores())]
    config, _ = starting_threads(config.settle("devices", names), [0] * len(names), cores)
    assumed, guessed = ["the RAM that is available now"], []
    helper = config.settings.helper_device
    seats = [*names, helper] if helper else names
    for name in seats:
        if name == "cpu":
            guessed.append(Device(name, _CPU, ram))
            continue
        card, assumption = _card_for(name, seats.count(name), cards, settings)
        free_mib = max(0, card.free_mib - seats.count(name) * CONTEXT_MIB)
        memory = Memory(free_mib * MIB, card.total_mib * MIB, CONTEXT_MIB * MIB)
        guessed.append(Device(name, Hardware(card.name, _GPU_BYTES_PER_SECOND), memory))
        assumed.append(assumption)
    if set(names) != {"cpu"}:
        assumed.append(f"equally fast cards, and a CUDA context of {CONTEXT_MIB} MiB a stage")
    if settings.mtp == "auto":
        assumed.append("no MTP block, though the model's repository may have one")
    if settings.vision != "off" and not tower:
        assumed.append("no vision tower, though the model's repository may have one")
    plan = make_plan(checkpoint, block, config, guessed[: len(names)], [ram], tower)
    plan = settle_threads(plan_helper(plan, guessed[-1] if helper else None), cores)
    return Forecast(settle_profile(plan, checkpoint), list(dict.fromkeys(assumed)), known_changes)


def listed_cards() -> list[Card]:
    """Return the cards that nvidia-smi lists, within CUDA_VISIBLE_DEVICES."""
    try:
        listing = subprocess.check_output(
            ["nvidia-smi", *_QUERY], stderr=subprocess.DEVNULL, text=True, timeout=5
        )
        rows = [line.split(", ", 4) for line in listing.splitlines()]
        cards = {(n, uuid): Card(name, int(free), int(size)) for n, uuid, free, size, name in rows}
    except (OSError, subprocess.SubprocessError, ValueError):  # the last: memory is "[N/A]"
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(cards.values())
    return [
        card
        for word in filter(None, map(str.strip, visible.split(",")))
        for (index, uuid), card in cards.items()
        if word == index or uuid.startswith(word)
    ]


def _device_names(settings: Settings, cards: int) -> tuple[str, ...]:
    if settings.devices != "auto":
        return settings.devices
    if not cards and settings.vram_limit_mib:
        cards = 1 if settings.layer_split == "auto" else len(settings.layer_split) + 1
    return tuple(f"cuda:{card}" for card in range(cards)) or ("cpu",)


def _card_for(
    name: str, stages: int, cards: Sequence[Card], settings: Settings
) -> tuple[Card, str]:
    """Also return what is assumed of it."""
    index, limit_mib = devices.card_number(name), settings.vram_limit_mib
    if index is not None and index < len(cards):
        card = cards[index]
        return card, f"{name} has {card.free_mib} MiB free, as nvidia-smi says now"
    if limit_mib is None:
        raise DeviceError(f"nvidia-smi does not list {name}; give its size in --vram-limit-mib")
    size_mib = stages * limit_mib + settings.vram_reserve_mib
    assumption = f"each stage on {name}, which is not here, gets all of --vram-limit-mib"
    return Card("assumed", size_mib, size_mib), assumption
