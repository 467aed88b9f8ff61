"""The log of the effective config."""

from __future__ import annotations

import shlex
from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from strata.settings.config import Config
from strata.settings.draft import Change
from strata.settings.kinds import as_text


def print_line(console: Console, line: str, style: str = "") -> None:
    """Prints one unbroken line, in which a user's text is neither markup nor control codes."""
    plain = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
    console.print(Text(plain, style=style), soft_wrap=True)


class Report:
    """Prints a config whole the first time, and afterwards what has changed since."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._changes_shown: int | None = None
        self._notices_shown = 0

    def __call__(self, config: Config) -> None:
        changes = config.changes[self._changes_shown :]
        if self._changes_shown is None:
            print_line(self._console, f"argv: {shlex.join(config.argv)}")
            self._print_values("effective config", config, config.effective)
            self._print_changes(changes)
        elif changes:
            self._print_values("settled", config, dict.fromkeys(c.name for c in changes))
            self._print_changes(changes)
        for notice in config.notices[self._notices_shown :]:
            print_line(self._console, f"notice: {notice}", "yellow")
        self._changes_shown, self._notices_shown = len(config.changes), len(config.notices)

    def _print_values(self, title: str, config: Config, names: Iterable[str]) -> None:
        heading = f"{title} (fingerprint {config.fingerprint}; * differs from what was asked):"
        print_line(self._console, heading, "bold")
        effective = config.effective
        for name in names:
            source = config.requests[name].source
            row = f"{name:<22} {as_text(effective[name]):<14} {source}"
            if asked := [change.before for change in config.adjustments if change.name == name]:
                print_line(self._console, f"* {row}, asked {as_text(asked[0])}", "yellow")
            else:
                print_line(self._console, f"  {row}", "dim" if source == "default" else "")

    def _print_changes(self, changes: Iterable[Change]) -> None:
        for change in changes:
            if change.reason:
                print_line(self._console, str(change), "yellow" if change.adjustment else "")
