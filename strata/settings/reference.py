"""The help, the config schema and the reference page, all drawn from the table and the rules.

`python -m strata.settings.reference docs/settings.md` updates a page.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from strata.settings.files import JSON_KEYS
from strata.settings.kinds import Switch, as_text
from strata.settings.rules import RULES
from strata.settings.sources import CPP_VARIABLES
from strata.settings.table import FLAGS, SPELLINGS, Flag

RULE_LINES = [str(rule.__doc__) for rule in RULES]


def usage(flag: Flag) -> str:
    names = [f"--{name}" for name in (flag.name, flag.alias) if name]
    if isinstance(flag.kind, Switch):
        return f"--{flag.name}, --no-{flag.name}"
    value = f"[{flag.kind.metavar}]" if flag.kind.bare else flag.kind.metavar
    return f"{', '.join(names)} {value}"


def help_rows() -> list[tuple[str, str]]:
    """The flags' usages and descriptions."""
    rows = []
    for flag in FLAGS.values():
        span = f"{flag.kind.range}; " if flag.kind.range else ""
        rows.append((usage(flag), f"{flag.help} [{span}default: {as_text(flag.default)}]"))
    return rows


def schema() -> dict[str, Any]:
    """A JSON Schema of the TOML files whose values are all in range, for editors."""
    properties = {
        key: flag.kind.schema() | {"description": flag.help}
        for name, flag in SPELLINGS.items()
        for key in (name, name.replace("-", "_"))
        if name != "config"
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Strata config file",
        "type": "object",
        "properties": properties,
        "additionalProperties": False,
    }


def refresh(page: str) -> str:
    """A page with each of its marked parts written anew."""
    columns = ("Flag", "Meaning", "Range", "Default")
    working = [_cells(flag) for flag in FLAGS.values()]
    keys = [(f"`{key}`", f"`--{name}`") for key, name in JSON_KEYS.items()]
    variables = [(f"`{name}`", status) for name, status in CPP_VARIABLES.items()]
    parts = {
        "working": _table(columns, working),
        "rules": "\n".join(f"- {line}" for line in RULE_LINES),
        "json_keys": _table(("Key", "Stands for"), keys),
        "variables": _table(("Variable", "Here"), variables),
    }
    return re.sub(
        r"(?s)(<!-- begin (\w+) -->).*?(<!-- end -->)",
        lambda part: f"{part[1]}\n\n{parts[part[2]]}\n\n{part[3]}",
        page,
    )


def _cells(flag: Flag) -> tuple[str, ...]:
    return f"`{usage(flag)}`", flag.help, flag.kind.range, as_text(flag.default)


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = (columns, ["---"] * len(columns), *rows)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(refresh(path.read_text(encoding="utf-8")), encoding="utf-8")
