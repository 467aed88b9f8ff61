"""The errors of a request."""

from stages.errors import StrataError


class RequestError(StrataError):
    """A request that cannot be served as it stands. `field` names the part at fault."""

    def __init__(self, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.field = field
        self.code = code


class GrammarError(StrataError):
    """A reply ended without meeting its grammar."""
