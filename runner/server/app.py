"""The routes, the API key, and OpenAI's shape for every error."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import AsyncExitStack
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from runner.errors import RunnerError
from runner.server import audio, text
from runner.server.origins import for_browsers
from runner.server.protocol import ApiError, json_response, shutting_down
from runner.server.service import Service


def make_app(service: Service, api_key: str | None, origins: Collection[str] = ()) -> ASGIApp:
    common = {"object": "model", "created": int(time.time()), "owned_by": "runner"}
    cards = {
        kind: {"id": served.name, **common, "kind": kind}
        | {"backend": served.model.backend.name, "precision": served.model.backend.precision}
        for kind, served in service.models.items()
    }

    async def models(request: Request) -> Response:
        if (name := request.path_params.get("name")) is None:
            return json_response({"object": "list", "data": list(cards.values())})
        for kind, card in cards.items():
            if name in service.names(kind):
                return json_response(card)
        raise ApiError(404, f"the model {name!r:.80} is not served", "model", "model_not_found")

    posts: dict[str, Callable[[Request], Awaitable[Response]]] = {
        "/v1/completions": partial(text.complete, service),
        "/v1/chat/completions": partial(text.chat, service),
        "/tokenize": partial(text.tokenize, service),
        "/detokenize": partial(text.detokenize, service),
        "/v1/audio/transcriptions": partial(audio.respond, service, "transcribe"),
        "/v1/audio/translations": partial(audio.respond, service, "translate"),
    }
    routes = [
        Route("/health", service.monitor.health),
        Route("/metrics", service.monitor.metrics),
        Route("/tokenizer_info", partial(text.tokenizer_info, service)),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        *(Route(path, respond, methods=["POST"]) for path, respond in posts.items()),
    ]
    # Starlette also passes on an error that only `Exception` matches, for uvicorn to log.
    handled = (
        ApiError,
        RunnerError,
        HTTPException,
        ClientDisconnect,
        OSError,
        MemoryError,
        Exception,
    )
    inner = Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, _explain))

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if api_key and scope["path"] != "/health" and not _authorised(Request(scope), api_key):
            message = "the API key is missing or wrong; send `Authorization: Bearer KEY`"
            await ApiError(401, message, code="invalid_api_key").response()(scope, receive, send)
            return
        started = False

        async def noting(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        try:
            async with AsyncExitStack() as scope["runner.cleanup"]:
                await inner(scope, receive, noting)
        except asyncio.CancelledError:  # by uvicorn, which would log a traceback and answer 500
            scope["runner.status"] = 503
            if not started:
                await shutting_down().response()(scope, receive, send)

    guarded = for_browsers(app, origins, keyed=bool(api_key))
    return service.monitor.watching(guarded, {route.path for route in routes})


def _authorised(request: Request, api_key: str) -> bool:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    same = secrets.compare_digest(key.strip().encode("latin-1"), api_key.encode())
    return same and scheme.lower() == "bearer"


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        path = request.url.path
        known = any(route.path == f"/v1{path}" for route in request.app.routes)
        message = f"{request.method} {path}: {error.detail}" + f"; try /v1{path}" * known
        error = ApiError(error.status_code, message)
    elif isinstance(error, ClientDisconnect):
        error = ApiError(499, "the client closed the connection")
    return ApiError.of(error).response()
