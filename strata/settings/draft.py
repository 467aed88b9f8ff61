"""Settings on their way from what was asked for to what runs, and the record of each change."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import structs

from stages.weights.spec import ModelSpec
from strata.settings.kinds import AUTO, Switch, as_text
from strata.settings.table import FLAGS, Settings

Source = Literal["argv", "environment", "config file", "default"]
PRECEDENCE: tuple[Source, ...] = ("argv", "environment", "config file", "default")


@dataclass(frozen=True)
class Request:
    value: Any
    source: Source


@dataclass(frozen=True)
class Change:
    name: str
    before: Any
    after: Any
    reason: str | None
    adjustment: bool  # False: the choice was left to the engine

    def __str__(self) -> str:
        before, after = as_text(self.before), as_text(self.after)
        if not self.adjustment:
            return f"--{self.name} is settled as {after}" + f": {self.reason}" * bool(self.reason)
        bare = isinstance(FLAGS[self.name].kind, Switch) and self.before
        given = f"--{self.name}" if bare else f"--{self.name} {before}"
        return f"{given} is {self.reason}, using {after}"


@dataclass
class Draft:
    """What the rules work on. A reason for an adjustment completes "--name value is ..."."""

    requests: Mapping[str, Request]
    settings: Settings
    changes: list[Change]
    spec: ModelSpec | None = None
    loaded: bool = False  # the stages have said how they run, which no rule may overrule

    def __getitem__(self, name: str) -> Any:
        return getattr(self.settings, FLAGS[name].field)

    @property
    def stages(self) -> int | None:
        """How many there are, once the devices or the split tell."""
        devices, split = self.settings.devices, self.settings.layer_split
        if devices != AUTO:
            return len(devices)
        return None if split == AUTO else len(split) + 1

    def given(self, name: str) -> bool:
        return self.requests[name].source != "default"

    def adjust(self, name: str, value: Any, reason: str | None) -> None:
        """Overrules what the user asked for."""
        self._change(name, value, reason or "not possible here", adjustment=True)

    def settle(self, name: str, value: Any, reason: str | None = None) -> None:
        """Makes a choice, which is an adjustment only if the user has made another."""
        if self.given(name) and self.requests[name].value != FLAGS[name].blank:
            self.adjust(name, value, reason)
        else:
            self._change(name, value, reason, adjustment=False)

    def drop(self, name: str, off: Any, reason: str) -> None:
        """Switches off a setting that has no effect. A default that does not apply is no fault."""
        self._change(name, off, reason, adjustment=self.given(name))

    def _change(self, name: str, value: Any, reason: str | None, *, adjustment: bool) -> None:
        flag = FLAGS[name]
        if value != self[name]:
            before, after = flag.public(self[name]), flag.public(value)
            self.changes.append(Change(name, before, after, reason, adjustment))
            self.settings = structs.replace(self.settings, **{flag.field: value})
