"""The HTTP status and the message for anything that goes wrong."""

from __future__ import annotations

import logging
from typing import NamedTuple

from aiohttp import web

from stages.errors import StrataError
from strata.cluster.errors import EngineError
from strata.text.errors import GrammarError, RequestError

_log = logging.getLogger(__name__)


class Fault(NamedTuple):
    status: int
    message: str
    field: str | None = None
    code: str | None = None


def describe_fault(error: Exception, api_key: str | None) -> Fault:
    """Messages quote the client and the engine, so the key is struck out of them."""
    status, message, field, code = _describe(error)
    return Fault(status, hide_key(message, api_key), field and hide_key(field, api_key), code)


def hide_key(text: str, api_key: str | None) -> str:
    return text.replace(api_key, "***") if api_key else text


def _describe(error: Exception) -> Fault:
    if isinstance(error, RequestError):
        return Fault(400, str(error), error.field, error.code)
    if isinstance(error, EngineError):
        return Fault(503, str(error))
    if isinstance(error, GrammarError):
        return Fault(500, str(error), code="schema_not_met")
    if isinstance(error, StrataError):
        return Fault(400, str(error))
    if isinstance(error, web.HTTPException):
        return Fault(error.status, error.text or error.reason)
    if isinstance(error, web.RequestPayloadError):
        return Fault(400, "the body does not match its Content-Encoding or Transfer-Encoding")
    _log.error("a request failed", exc_info=error)
    return Fault(500, "internal error; the server's log has the cause")
