"""The effective settings, with where each came from and why it differs from what was asked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Any

import msgspec

from stages.weights.spec import ModelSpec
from strata.settings.draft import Change, Draft, Request
from strata.settings.errors import SettingsError
from strata.settings.rules import RULES
from strata.settings.table import FLAGS, Settings


@dataclass(frozen=True, kw_only=True)
class Config:
    settings: Settings
    argv: tuple[str, ...]  # with the API key hidden
    requests: Mapping[str, Request] = field(repr=False)  # these hold the key
    notices: tuple[str, ...]  # on input that is not a setting
    changes: tuple[Change, ...] = ()
    spec: ModelSpec | None = None
    loaded: bool = False

    def settle(self, name: str, value: Any, reason: str | None = None) -> Config:
        """Fills in an "auto" or overrules a value; `reason` completes "--name value is ..."."""
        draft = self._draft()
        draft.settle(name, value, reason)
        return self.ruled(draft)

    def drop(self, name: str, off: Any, reason: str) -> Config:
        """Switches a setting off, which is an adjustment if it was given at all, even bare."""
        draft = self._draft()
        draft.drop(name, off, reason)
        return self.ruled(draft)

    def for_model(self, spec: ModelSpec) -> Config:
        """Adds what the model's header says: its layers, its context and its n-gram table."""
        return self.ruled(replace(self._draft(), spec=spec))

    def after_loading(self) -> Config:
        """What is settled from here on is how the stages run, and no longer a forecast."""
        return replace(self, loaded=True)

    def noting(self, notice: str) -> Config:
        return replace(self, notices=(*self.notices, notice))

    def _draft(self) -> Draft:
        return Draft(self.requests, self.settings, list(self.changes), self.spec, self.loaded)

    def ruled(self, draft: Draft) -> Config:
        """This config with the draft's changes, and those that the rules then make."""
        for rule in RULES:
            rule(draft)
        changes = tuple(draft.changes)
        config = replace(self, settings=draft.settings, changes=changes, spec=draft.spec)
        if config.settings.strict and config.adjustments:
            lines = "; ".join(map(str, config.adjustments))
            raise SettingsError(f"--strict refuses to adjust: {lines}")
        return config

    @property
    def adjustments(self) -> list[Change]:
        return [change for change in self.changes if change.adjustment]

    @property
    def effective(self) -> dict[str, Any]:
        """Each value under its flag's name, with the API key hidden."""
        return {
            name: flag.public(getattr(self.settings, flag.field)) for name, flag in FLAGS.items()
        }

    @property
    def fingerprint(self) -> str:
        """Equal for configs that run the same way, however they were written."""
        values = {name: v for name, v in self.effective.items() if FLAGS[name].fingerprinted}
        return sha256(msgspec.json.encode(values, order="sorted")).hexdigest()[:16]

    def to_json(self) -> dict[str, Any]:
        settings = {
            name: {
                "requested": FLAGS[name].public(self.requests[name].value),
                "effective": value,
                "source": self.requests[name].source,
                "reason": self._reason(name),
            }
            for name, value in self.effective.items()
        }
        body = {
            "argv": self.argv,
            "fingerprint": self.fingerprint,
            "settings": settings,
            "notices": self.notices,
        }
        return msgspec.json.decode(msgspec.json.encode(body))  # tuples become lists

    def _reason(self, name: str) -> str | None:
        """Why it differs from what was asked, or from a default that is more than "auto"."""
        fixed = self.requests[name].value != FLAGS[name].blank
        changes = (c for c in self.changes if c.name == name and (fixed or c.adjustment))
        return "; ".join(change.reason for change in changes if change.reason) or None
