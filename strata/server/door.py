"""Counts the open requests, and lets them finish when the server stops."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from aiohttp import web

MAX_OPEN_REQUESTS = 1024  # the largest batch, and three more waiting for each of its slots
DRAIN_SECONDS = 30.0


class Door:
    def __init__(self) -> None:
        self.requests: set[asyncio.Task[Any]] = set()
        self._closed = False

    def check_open(self) -> None:
        if self._closed:
            raise web.HTTPServiceUnavailable(text="the server is stopping")

    @contextmanager
    def enter(self) -> Iterator[None]:
        """Counts the running task as an open request."""
        self.check_open()
        if len(self.requests) >= MAX_OPEN_REQUESTS:
            raise web.HTTPTooManyRequests(
                text=f"{MAX_OPEN_REQUESTS} requests are running or waiting; try again later",
                headers={"Retry-After": "1"},
            )
        task = asyncio.current_task()
        assert task, "aiohttp runs each request in a task"
        self.requests.add(task)
        try:
            yield
        finally:
            self.requests.remove(task)

    async def drain(self) -> None:
        """Refuses new requests, and returns once the open ones have finished or been ended."""
        self._closed = True
        if self.requests:
            await asyncio.wait(self.requests, timeout=DRAIN_SECONDS)
        self.evict()

    def evict(self) -> None:
        """Ends the open requests, by closing their connections."""
        for task in self.requests:
            task.cancel()
