"""The routes."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from strata.cluster.errors import EngineError
from strata.dashboard.routes import PAGE_FILES, Dashboard, add_page
from strata.dashboard.traffic import Traffic
from strata.server.anthropic import messages
from strata.server.body import MAX_BODY_BYTES
from strata.server.core import Core
from strata.server.door import Door
from strata.server.exchange import Exchange, answer, json_response
from strata.server.faults import Fault, describe_fault
from strata.server.guards import check_key, check_local
from strata.server.openai.chat import ChatExchange
from strata.server.openai.common import error_body
from strata.server.openai.completions import CompletionExchange
from strata.server.openai.responses import ResponseExchange
from strata.server.request import ServedModel

_Adapter = Callable[[ServedModel, bytes], Exchange]
_KEYLESS_PATHS = {"/health", *PAGE_FILES}


def make_app(core: Core, *, on_loopback: bool, door: Door | None = None) -> web.Application:
    settings = core.engine.config.settings

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if on_loopback:
                check_local(request, settings.host)
            if settings.api_key and request.path not in _KEYLESS_PATHS:
                check_key(request, settings.api_key)
            return await handler(request)
        except Exception as error:
            response = _fault_response(request, describe_fault(error, settings.api_key))
            if isinstance(error, web.HTTPException):
                response.headers.update({**error.headers, "Content-Type": response.content_type})
            return response

    app = web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)
    door = door or Door()
    dashboard = Dashboard(core, door)
    dashboard.add_routes(app)
    routes = _Routes(core, door, dashboard.traffic)
    app.router.add_get("/health", routes.health)
    app.router.add_get("/v1/models", routes.models)
    app.router.add_get("/v1/config", routes.config)
    app.router.add_get("/v1/stages", routes.stages)
    app.router.add_post("/v1/chat/completions", partial(routes.generate, ChatExchange))
    app.router.add_post("/v1/completions", partial(routes.generate, CompletionExchange))
    app.router.add_post("/v1/responses", partial(routes.generate, ResponseExchange))
    app.router.add_post("/v1/messages", partial(routes.generate, messages.MessageExchange))
    app.router.add_post("/v1/messages/count_tokens", routes.count_tokens)
    return app


def make_loading_app() -> web.Application:
    """Holds the port while the model loads, so that no client waits on it in silence."""

    async def loading(http: web.Request) -> web.Response:
        response = _fault_response(http, Fault(503, "the model is loading"))
        response.force_close()
        return response

    app = web.Application()
    add_page(app)
    app.router.add_route("*", "/{path:.*}", loading)
    return app


def _fault_response(http: web.Request, fault: Fault) -> web.Response:
    shape = messages.error_body if http.path.startswith("/v1/messages") else error_body
    return json_response(shape(fault), fault.status)


class _Routes:
    def __init__(self, core: Core, door: Door, traffic: Traffic) -> None:
        self._core = core
        self._door = door
        self._traffic = traffic
        self._started = int(time.time())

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
        arrived_at = time.monotonic()
        with self._door.enter():
            # Templating and tokenizing a long prompt here would stall every other stream.
            exchange = await asyncio.to_thread(adapter, self._core.model, await _read_body(http))
            deltas = self._traffic.watch(self._core.run(exchange.choices), arrived_at)
            return await answer(http, exchange, deltas, self._core.engine.config.settings.api_key)

    async def count_tokens(self, http: web.Request) -> web.Response:
        with self._door.enter():
            data = await _read_body(http)
            return json_response(await asyncio.to_thread(messages.count, self._core.model, data))

    def _check_engine(self) -> None:
        self._door.check_open()
        if failure := self._core.engine.failure:
            raise EngineError(failure)


async def _read_body(http: web.Request) -> bytes:
    if (size := http.content_length or 0) > MAX_BODY_BYTES:
        raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, size)
    return await http.read()
