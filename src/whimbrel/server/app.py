"""The routes, put together."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from whimbrel.core.errors import RequestError, WhimbrelError
from whimbrel.server import admin, health, page, rerank, tokenize
from whimbrel.server.anthropic import messages
from whimbrel.server.encoding import JsonResponse
from whimbrel.server.endpoint import Endpoint, registry_of
from whimbrel.server.errors import error_response
from whimbrel.server.leases import LeaseKeeper
from whimbrel.server.middleware import KeyGuard, LoopbackGuard, Recorder
from whimbrel.server.ollama import embeddings as ollama_embeddings
from whimbrel.server.ollama import generation as ollama_generation
from whimbrel.server.ollama import models as ollama_models
from whimbrel.server.openai import audio, chat, completions, embeddings, models
from whimbrel.server.openai.responses import routes as responses
from whimbrel.server.openapi import document
from whimbrel.server.paths import PathMender
from whimbrel.serving.registry import ModelRegistry


async def _openapi(request: Request) -> Response:
    registry = registry_of(request)
    return JsonResponse(document(ENDPOINTS, registry.limits, has_key=bool(registry.settings.api_key)))


ENDPOINTS = [
    *chat.ENDPOINTS,
    *completions.ENDPOINTS,
    *embeddings.ENDPOINTS,
    *rerank.ENDPOINTS,
    *responses.ENDPOINTS,
    *messages.ENDPOINTS,
    *ollama_generation.ENDPOINTS,
    *ollama_embeddings.ENDPOINTS,
    *ollama_models.ENDPOINTS,
    *audio.ENDPOINTS,
    *models.ENDPOINTS,
    *tokenize.ENDPOINTS,
    *health.ENDPOINTS,
    *admin.ENDPOINTS,
    *page.ENDPOINTS,
    Endpoint("GET", "/openapi.json", _openapi),
]
ROUTES = [Route(each.path, each.handler, methods=[each.method]) for each in ENDPOINTS]


def create_app(registry: ModelRegistry, is_local: bool) -> ASGIApp:
    """`is_local`: whether it listens on loopback alone."""
    settings = registry.settings
    app: ASGIApp = LeaseKeeper(_routes(registry))
    if settings.api_key:
        app = KeyGuard(app, settings.api_key)
    if settings.allowed_origins:  # outside the key, which a browser's preflight request lacks
        app = CORSMiddleware(
            app,
            allow_origins=settings.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "x-whimbrel-worker", "x-whimbrel-ignored", "retry-after"],
        )
    if is_local:
        app = LoopbackGuard(app, settings)
    app = Recorder(app, registry.access_log)
    return PathMender(app, {each.path for each in ENDPOINTS}, settings.root_path)


def _routes(registry: ModelRegistry) -> Starlette:
    app = Starlette(routes=ROUTES)
    app.router.redirect_slashes = False  # behind a proxy, a redirect would name the wrong address
    app.state.registry = registry
    for kind in (WhimbrelError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    app.add_exception_handler(404, _on_unknown_route)
    app.add_exception_handler(405, _on_wrong_method)
    app.add_exception_handler(ClientDisconnect, _on_disconnect)
    return app


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, WhimbrelError):
        _let_go(error)
    return error_response(request.scope, error)


async def _on_wrong_method(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    methods = sorted(
        {each.method for each, route in zip(ENDPOINTS, ROUTES, strict=True) if route.path_regex.match(path)}
    )
    message = f"{path:.100} takes {' or '.join(methods)}, not {request.method:.20}."
    return error_response(request.scope, HTTPException(405, message, {"allow": ", ".join(methods)}))


async def _on_unknown_route(request: Request, error: Exception) -> Response:
    advice = "/openapi.json lists the routes, such as /v1/chat/completions and /v1/models"
    path = request.scope["path"]
    prefix, mark, rest = path.partition("/v1/")
    if prefix and any(each.path == mark + rest for each in ENDPOINTS):
        advice = f"leave out {prefix:.100} or, if a proxy adds that, give it to the server with --root-path"
    return error_response(request.scope, RequestError(f"There is no route {path:.100}; {advice}.", status=404))


async def _on_disconnect(request: Request, error: Exception) -> Response:
    _let_go(error)
    return Response(status_code=499)  # nobody reads it


def _let_go(error: Exception) -> None:
    """Its frames hold the request's body, in a cycle with a task that only a rare full collection would free."""
    error.__traceback__ = error.__context__ = None
