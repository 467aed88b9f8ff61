"""The routes."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from strata.cluster.errors import EngineError
from strata.server.body import MAX_BODY_BYTES
from strata.server.core import Core
from strata.server.exchange import Exchange, answer, json_response
from strata.server.faults import Fault, describe_fault
from strata.server.guards import check_key, check_local
from strata.server.openai.chat import ChatExchange
from strata.server.openai.common import error_body
from strata.server.openai.completions import CompletionExchange
from strata.server.request import ServedModel

MAX_OPEN_REQUESTS = 1024  # the largest batch, and three more waiting for each of its slots

_Adapter = Callable[[ServedModel, bytes], Exchange]


def make_app(core: Core, *, on_loopback: bool) -> web.Application:
    settings = core.engine.config.settings

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if on_loopback:
            check_local(request, settings.host)
        if settings.api_key and request.path != "/health":
            check_key(request, settings.api_key)
        return await handler(request)

    app = web.Application(middlewares=[_report_faults, guard], client_max_size=MAX_BODY_BYTES)
    routes = _Routes(core)
    app.router.add_get("/health", routes.health)
    app.router.add_get("/v1/models", routes.models)
    app.router.add_get("/v1/config", routes.config)
    app.router.add_get("/v1/stages", routes.stages)
    app.router.add_post("/v1/chat/completions", partial(routes.generate, ChatExchange))
    app.router.add_post("/v1/completions", partial(routes.generate, CompletionExchange))
    return app


def make_loading_app() -> web.Application:
    """Holds the port while the model loads, so that no client waits on it in silence."""

    async def loading(http: web.Request) -> web.Response:
        response = _fault_response(Fault(503, "the model is loading"))
        response.force_close()
        return response

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", loading)
    return app


def _fault_response(fault: Fault) -> web.Response:
    return json_response(error_body(fault), fault.status)


@web.middleware
async def _report_faults(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as error:
        response = _fault_response(describe_fault(error))
        if isinstance(error, web.HTTPException):
            response.headers.update({**error.headers, "Content-Type": response.content_type})
        return response


class _Routes:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._started = int(time.time())
        self._open_requests = 0

    async def health(self, http: web.Request) -> web.Response:
        self._check_engine()
        return json_response({"status": "ok"})

    async def models(self, http: web.Request) -> web.Response:
        model = {
            "id": self._core.model.name,
            "object": "model",
            "created": self._started,
            "owned_by": "strata",
            "max_model_len": self._core.model.context_tokens,
            "vocab_size": self._core.model.vocab,
        }
        return json_response({"object": "list", "data": [model]})

    async def config(self, http: web.Request) -> web.Response:
        return json_response(self._core.engine.config.to_json())

    async def stages(self, http: web.Request) -> web.Response:
        return json_response(await self._core.engine.stages())

    async def generate(self, adapter: _Adapter, http: web.Request) -> web.StreamResponse:
        self._check_engine()
        if (size := http.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, size)
        if self._open_requests >= MAX_OPEN_REQUESTS:
            raise web.HTTPTooManyRequests(
                text=f"{MAX_OPEN_REQUESTS} requests are running or waiting; try again later",
                headers={"Retry-After": "1"},
            )
        self._open_requests += 1
        try:
            # Templating and tokenizing a long prompt here would stall every other stream.
            exchange = await asyncio.to_thread(adapter, self._core.model, await http.read())
            return await answer(http, exchange, self._core.run(exchange.choices))
        finally:
            self._open_requests -= 1

    def _check_engine(self) -> None:
        if failure := self._core.engine.failure:
            raise EngineError(failure)
