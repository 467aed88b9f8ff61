"""The arms of a sweep: what each asks for, what it comes to, and which come to the same."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from strata.options import with_model
from strata.settings import Config, SettingsError, resolve
from strata.settings.errors import suggest
from strata.settings.kinds import Secret, as_text
from strata.settings.table import FLAGS, SPELLINGS

MAX_ARMS = 256


@dataclass(frozen=True)
class Arm:
    values: dict[str, Any]  # of the varied settings, as asked
    words: list[str]  # MODEL and all its settings
    config: Config  # checked against the model
    planned: Config  # with what the memory plan settles, if there can be one yet

    def runs_like(self, other: Arm) -> bool:
        # Free memory drifts between two plans, and a plan takes all cards to be equally fast.
        return self.config.fingerprint == other.config.fingerprint or (
            self.planned.fingerprint == other.planned.fingerprint
            and self.config.settings.layer_split == other.config.settings.layer_split
        )


def plan_arms(words: Sequence[str], varied: Sequence[str]) -> list[Arm]:
    axes: dict[str, list[str]] = {}
    for name, values in map(_axis, varied):
        if name in axes:
            raise SettingsError(f"--vary names {name} twice; give all its values in one list")
        axes[name] = values
    if not axes:
        raise SettingsError("a sweep needs a setting to vary, such as --vary spec=0,2,4")
    if (count := math.prod(map(len, axes.values()))) > MAX_ARMS:
        raise SettingsError(f"--vary makes {count:,} arms, and a sweep takes at most {MAX_ARMS}")
    lines = [
        [*words, *(f"--{name}={text}" for name, text in zip(axes, texts, strict=True))]
        for texts in product(*axes.values())
    ]
    configs = [resolve(line, os.environ) for line in lines]  # all, before any download
    arms = []
    for line, asked in zip(lines, configs, strict=True):
        config, forecast = with_model(asked, download=True)
        chosen = {name: config.requests[name].value for name in axes}
        arms.append(Arm(chosen, line, config, forecast.plan.config if forecast else config))
    return arms


def _axis(text: str) -> tuple[str, list[str]]:
    name, _, listed = text.partition("=")
    name = name.strip().removeprefix("--").lower().replace("_", "-")
    if name not in SPELLINGS:
        raise SettingsError(f"--vary: {name} is no setting{suggest(name, SPELLINGS, cutoff=0)}")
    flag = SPELLINGS[name]
    if not flag.fingerprinted:
        raise SettingsError(f"--vary: {name} is not in the fingerprint, which tells arms apart")
    values = [value.strip() for value in listed.split(";" if ";" in listed else ",")]
    if not all(values):
        raise SettingsError(f"--vary needs a name and its values, as in spec=0,2,4, not {text!r}")
    return flag.name, values


def config_file(arm: Arm) -> str:
    """TOML of the settings that were given, at values that need no adjustment."""
    config, lines = arm.config, []
    adjusted = {change.name: change.after for change in config.adjustments}
    for name, request in config.requests.items():
        kind, value = FLAGS[name].kind, adjusted.get(name, request.value)
        if request.source == "default" or isinstance(kind, Secret):
            continue
        if name in ("config", "native", "pack") or (name in adjusted and value is None):
            continue
        try:
            kind.parse(as_text(value))
        except ValueError:  # such as --kv float32, which only another setting brings about
            continue
        plain = value if isinstance(value, int | float) else as_text(value)
        lines.append(f"{name} = {json.dumps(plain, ensure_ascii=False)}\n")
    return "".join(sorted(lines))
