"""The page's files, which hold no data and so need no key, and the routes that feed it."""

from __future__ import annotations

import asyncio
from functools import partial
from pathlib import Path

from aiohttp import web

from strata.dashboard.monitor import Monitor
from strata.dashboard.trace import encode_trace
from strata.dashboard.traffic import Traffic
from strata.server.core import Core
from strata.server.door import Door
from strata.server.exchange import json_response

_STATIC = Path(__file__).with_name("static")
# `mimetypes` follows the machine's own tables, and a browser runs no module of the wrong type.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
PAGE_FILES = {
    "/" if file.name == "index.html" else f"/dashboard/{file.name}": file
    for file in _STATIC.iterdir()
    if file.suffix in _TYPES
}


def add_page(app: web.Application) -> None:
    for path, file in PAGE_FILES.items():
        app.router.add_get(path, partial(_send_file, file))


async def _send_file(file: Path, http: web.Request) -> web.Response:
    return web.Response(
        body=file.read_bytes(),
        content_type=_TYPES[file.suffix],
        charset="utf-8",
        headers=_PAGE_HEADERS,
    )


class Dashboard:
    def __init__(self, core: Core, door: Door) -> None:
        self._engine, self._door = core.engine, door
        self._monitor = Monitor(core.engine, core.model.name)
        self.traffic = Traffic()

    def add_routes(self, app: web.Application) -> None:
        add_page(app)
        app.router.add_get("/v1/status", self._status)
        app.router.add_get("/v1/trace", self._trace)
        app.router.add_get("/metrics", self._metrics)

    async def _status(self, http: web.Request) -> web.Response:
        try:
            after = int(http.query.get("after", "0"))
        except ValueError:
            raise web.HTTPBadRequest(text="`after` must be a window's serial") from None
        return json_response(await self._monitor.status(http.query.get("run", ""), after))

    async def _trace(self, http: web.Request) -> web.Response:
        status, records = await self._monitor.records()
        return web.Response(
            body=await asyncio.to_thread(encode_trace, status.model, status.stages, records),
            content_type="application/json",
            headers={"Content-Disposition": 'attachment; filename="strata-trace.json"'},
        )

    async def _metrics(self, http: web.Request) -> web.Response:
        from strata.dashboard.metrics import Scrape

        status, fingerprint = await self._monitor.summary(), self._engine.config.fingerprint
        scrape = Scrape(status, self.traffic, len(self._door.requests), fingerprint)
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=scrape.encode(), headers=headers)
