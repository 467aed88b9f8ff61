"""The errors of an engine that cannot answer."""

from stages.errors import StrataError


class EngineError(StrataError):
    """An actor could not start or was lost, or the engine has stopped."""


class DroppedCallError(EngineError):
    """Ray gave up on a call to an actor that lives, as it does if the launcher was suspended."""
