"""The routes, put together."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from whimbrel.core.errors import RequestError, WhimbrelError
from whimbrel.server import admin, page
from whimbrel.server import tokenize as tokens
from whimbrel.server.middleware import KeyGuard, LoopbackGuard, Recorder
from whimbrel.server.openai import routes as openai
from whimbrel.server.state import ServerState
from whimbrel.server.wire import error_response


def create_app(state: ServerState, is_local: bool) -> ASGIApp:
    """`is_local`: whether it listens on loopback alone."""
    settings = state.settings
    app: ASGIApp = _routes(state)
    if settings.api_key:
        app = KeyGuard(app, settings.api_key)
    if settings.allowed_origins:  # outside the key, which a browser's preflight request lacks
        app = CORSMiddleware(
            app,
            allow_origins=settings.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "x-whimbrel-worker", "retry-after"],
        )
    if is_local:
        app = LoopbackGuard(app, settings)
    return Recorder(app, state)


def _routes(state: ServerState) -> FastAPI:
    app = FastAPI(title="Whimbrel", openapi_url=None)
    app.state.server = state
    for module in (openai, admin, tokens, page):
        app.include_router(module.router)
    for kind in (WhimbrelError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    app.add_exception_handler(404, _on_unknown_route)
    app.add_exception_handler(ClientDisconnect, _on_disconnect)
    return app


async def _on_error(request: Request, error: Exception) -> Response:
    return error_response(error)


async def _on_unknown_route(request: Request, error: Exception) -> Response:
    advice = "use /v1/chat/completions, /v1/completions, /v1/models or /health"
    return error_response(RequestError(f"There is no route {request.scope['path']:.100}; {advice}.", status=404))


async def _on_disconnect(request: Request, error: Exception) -> Response:
    return Response(status_code=499)  # nobody reads it
