"""Settings: one table, one list of rules, and a report of every change."""

from strata.settings.config import Config
from strata.settings.errors import SettingsError
from strata.settings.resolution import resolve
from strata.settings.table import Settings

__all__ = ["Config", "Settings", "SettingsError", "resolve"]
