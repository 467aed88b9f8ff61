"""The error of an engine that cannot answer."""

from stages.errors import StrataError


class EngineError(StrataError):
    """An actor could not start or was lost, or the engine has stopped."""
