"""The error that a wrong setting raises."""

from collections.abc import Iterable
from difflib import get_close_matches

from stages.errors import StrataError


class SettingsError(StrataError):
    """A flag, a variable or a config file is wrong, or --strict refuses an adjustment."""


def suggest(name: str, names: Iterable[str], cutoff: float = 0.6) -> str:
    """The end of a message about a wrong name: the nearest right one, if any is near."""
    nearest = get_close_matches(name, list(names), n=1, cutoff=cutoff)
    return f"; the nearest name is {nearest[0]}" if nearest else ""
