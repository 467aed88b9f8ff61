"""Answers one request over HTTP, whole or as server-sent events, in an adapter's words."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from contextlib import aclosing, suppress
from typing import Any, Protocol

import msgspec
from aiohttp import web

from strata.server.core import Deltas
from strata.server.events import Delta, join_deltas
from strata.server.faults import Fault, describe_fault
from strata.server.request import Choice

KEEP_ALIVE_SECONDS = 10.0
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx holds the events back
}


class Exchange(Protocol):
    """One request and its answer in some API. Making one parses and checks the body."""

    choices: list[Choice]
    streamed: bool

    def whole(self, replies: list[Delta]) -> Any:
        """The body of an answer that is not streamed."""

    def opening(self) -> bytes: ...

    def keep_alive(self) -> bytes: ...

    def events(self, delta: Delta) -> bytes: ...

    def closing(self) -> bytes: ...

    def failure(self, fault: Fault) -> bytes: ...


def json_response(body: Any, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(body), status=status, content_type="application/json"
    )


async def answer(
    http: web.Request, exchange: Exchange, deltas: Deltas, api_key: str | None
) -> web.StreamResponse:
    """aiohttp cancels this when the client leaves, which closes `deltas` and so ends the jobs."""
    async with aclosing(deltas):
        if exchange.streamed:
            return await _stream(http, exchange, deltas, api_key)
        by_choice = defaultdict(list)
        async for delta in deltas:
            by_choice[delta.choice].append(delta)
    return json_response(exchange.whole([join_deltas(by_choice[i]) for i in sorted(by_choice)]))


async def _stream(
    http: web.Request, exchange: Exchange, deltas: Deltas, api_key: str | None
) -> web.StreamResponse:
    response = web.StreamResponse(headers=_STREAM_HEADERS)
    with suppress(ConnectionError):
        await response.prepare(http)
        timer = asyncio.create_task(_keep_alive(response, exchange))
        try:
            await response.write(exchange.opening())
            async for delta in deltas:
                await response.write(exchange.events(delta))
            timer.cancel()  # nothing may follow the closing
            await response.write(exchange.closing())
        except ConnectionError:
            raise
        except Exception as error:  # the status is sent already, so the fault becomes an event
            await response.write(exchange.failure(describe_fault(error, api_key)))
        finally:
            timer.cancel()
    return response


async def _keep_alive(response: web.StreamResponse, exchange: Exchange) -> None:
    with suppress(ConnectionError):
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            await response.write(exchange.keep_alive())
