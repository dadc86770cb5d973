"""The front's routes, and what every request passes through."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from enginesmith.serving.front.backend import ApiError
from enginesmith.serving.front.choices import Choices, Delta
from enginesmith.serving.front.metrics import Metrics
from enginesmith.serving.front.release import Release
from enginesmith.serving.front.replies import Reply
from enginesmith.serving.front.requests import ChatBody, CompletionBody

MAX_REQUEST_BYTES = 4 << 20
RELEASE_HEADER = "X-Enginesmith-Release"
_WITHOUT_KEY = ("/health", "/metrics")
_CLIENT_GONE = 499  # nginx's status for a request whose client left; only the metrics see it


class Front:
    """An ASGI application that serves a release. With `api_key`, clients must send that key."""

    def __init__(self, release: Release, api_key: str | None = None) -> None:
        self._release, self._api_key = release, api_key
        self._metrics = Metrics(release.reference)
        self._answering: dict[asyncio.Task[None], Choices] = {}
        routes = [
            Route("/v1/chat/completions", partial(self._answer, ChatBody), methods=["POST"]),
            Route("/v1/completions", partial(self._answer, CompletionBody), methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{model:path}", self._model),
            Route("/health", self._health),
            Route("/metrics", self._report_metrics),
        ]
        self._paths = {route.path for route in routes}
        errors = (ApiError, HTTPException, ClientDisconnect, Exception)
        self._routed: ASGIApp = Starlette(
            routes=routes,
            exception_handlers=dict.fromkeys(errors, _error_response),
            lifespan=self._lifespan,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)[RELEASE_HEADER] = self._release.reference
                route = scope["path"] if scope["path"] in self._paths else "other"
                self._metrics.requests.labels(route, message["status"]).inc()
            await send(message)

        app = self._routed
        if scope["type"] == "http" and not self._is_allowed(scope):
            refusal = ApiError("The API key is wrong or missing.", code="invalid_api_key")
            app = JSONResponse(refusal.body, 401, {"WWW-Authenticate": "Bearer"})
        await app(scope, receive, send_marked)

    def break_off(self) -> None:
        """End the answers under way with an error. Any thread may call this."""
        for watcher, choices in self._answering.copy().items():
            error = ApiError("The server is stopping. Send the request again.", status=503)
            watcher.get_loop().call_soon_threadsafe(choices.cancel, error)

    def _is_allowed(self, scope: Scope) -> bool:
        if self._api_key is None or scope["path"] in _WITHOUT_KEY:
            return True
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(key.strip().encode(), self._api_key.encode())
        return scheme.lower() == "bearer" and is_right

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        yield
        await self._release.backend.close()

    async def _answer(self, kind: type[ChatBody | CompletionBody], request: Request) -> Response:
        body = kind.parse(await _read_body(request))
        generations = await run_in_threadpool(self._release.generations, body)
        choices = Choices(self._release, self._metrics, body, generations)
        watcher = asyncio.create_task(_cancel_when_over(request, choices))
        self._answering[watcher] = choices
        watcher.add_done_callback(self._answering.pop)
        reply = Reply(self._release, body, generations)
        if not body.stream:
            return JSONResponse(reply.whole([delta async for delta in choices]))
        # Until the first token, a refusal by the engine can still be the response's status.
        events = _events(reply, await anext(choices), choices, body.stream_options.include_usage)
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(events, headers=headers, media_type="text/event-stream")

    async def _models(self, _: Request) -> Response:
        names = [self._release.base_model, *self._release.adapters]
        return JSONResponse({"object": "list", "data": [self._card(name) for name in names]})

    async def _model(self, request: Request) -> Response:
        return JSONResponse(self._card(request.path_params["model"]))

    def _card(self, model: str) -> dict[str, Any]:
        release = self._release
        return {
            "id": model,
            "object": "model",
            "created": release.created,
            "owned_by": "enginesmith",
            "parent": release.base_model if release.adapter_of(model) else None,
            "max_model_len": release.backend.max_seq_len,
            "release": release.reference,
        }

    async def _health(self, _: Request) -> Response:
        if failure := await run_in_threadpool(self._release.backend.failure):
            raise ApiError(failure, status=503)
        return JSONResponse({"status": "ok", "release": self._release.reference})

    async def _report_metrics(self, _: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _read_body(request: Request) -> bytes:
    data, declared = bytearray(), int(request.headers.get("content-length", 0))
    if declared <= MAX_REQUEST_BYTES:
        async for piece in request.stream():
            data += piece
            if len(data) > MAX_REQUEST_BYTES:
                break
        else:
            return bytes(data)
    message = f"The request is over this server's limit of {MAX_REQUEST_BYTES >> 20} MiB."
    raise ApiError(message, status=413, code="request_too_large")


async def _cancel_when_over(request: Request, choices: Choices) -> None:
    """ASGI reports a disconnect both when the client leaves and when the response is complete."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    choices.cancel(ClientDisconnect())


async def _events(
    reply: Reply, first: Delta, rest: Choices, with_usage: bool
) -> AsyncIterator[str]:
    def event(document: dict[str, Any]) -> str:
        return f"data: {json.dumps(document, separators=(',', ':'))}\n\n"

    try:
        yield event(reply.chunk(first))
        async for delta in rest:
            yield event(reply.chunk(delta))
        if with_usage:
            yield event(reply.usage_chunk())
    except (ApiError, ClientDisconnect) as error:
        yield event(_api_error(error).body)
    yield "data: [DONE]\n\n"


def _api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ClientDisconnect):
        return ApiError("The client has gone.", status=_CLIENT_GONE)
    if isinstance(error, HTTPException):
        routes = "GET /v1/models, POST /v1/chat/completions and POST /v1/completions"
        return ApiError(f"{error.detail}. This server has {routes}.", status=error.status_code)
    return ApiError("The server failed. Its log has the cause.", status=500)


async def _error_response(_: Request, error: Exception) -> Response:
    refusal = _api_error(error)
    return JSONResponse(refusal.body, refusal.status)
