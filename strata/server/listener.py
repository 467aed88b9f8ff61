"""Owns the port, from before the model loads until the server stops."""

from __future__ import annotations

import asyncio
import errno
import logging
import os
import socket
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError

from stages.errors import StrataError

_BACKLOG = 1024
_GRACE_SECONDS = 1.0  # aiohttp waits twice this long for open requests, then cancels them

# aiohttp logs a malformed request with the line at fault, which may hold the API key.
_log = logging.getLogger(__name__)
_log.addFilter(lambda r: not (r.exc_info and isinstance(r.exc_info[1], HttpProcessingError)))


class PortError(StrataError):
    """The server cannot listen where it was asked to."""


def bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        # Resolved apart, since create_server's error would lose the kind of a failed look-up.
        address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
    except (socket.gaierror, UnicodeError) as error:
        raise PortError(f"--host {host} is not a known address: {error}") from None
    try:
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PortError(
                f"port {port} on {host} is already in use; choose another --port"
            ) from None
        cause = os.strerror(error.errno or 0)
        raise PortError(f"cannot listen on port {port} of --host {host}: {cause}") from None


@asynccontextmanager
async def listening(app: web.Application, listener: socket.socket) -> AsyncIterator[None]:
    """Serves `app` for the length of the block. `listener` stays open afterwards."""
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        shutdown_timeout=_GRACE_SECONDS,
        access_log=None,
        logger=_log,
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener.dup(), backlog=_BACKLOG).start()
        yield
    finally:
        await runner.cleanup()


@contextmanager
def listening_aside(app: web.Application, listener: socket.socket) -> Iterator[None]:
    """The same from another thread, for a block that does not yield to an event loop."""
    done: Future[None] = Future()

    async def serve() -> None:
        async with listening(app, listener):
            await asyncio.wrap_future(done)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, serve())
        try:
            yield
        finally:
            done.set_result(None)
