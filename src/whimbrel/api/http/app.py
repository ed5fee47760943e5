"""The routes, put together."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from whimbrel.api.http import admin, openai
from whimbrel.api.http.state import ServerState
from whimbrel.api.http.wire import error_response
from whimbrel.core.errors import RequestError, WhimbrelError


def create_app(state: ServerState) -> FastAPI:
    # Add only plain ASGI middleware: Starlette's BaseHTTPMiddleware hides disconnects from the routes.
    app = FastAPI(title="Whimbrel", openapi_url=None)
    app.state.server = state
    app.include_router(openai.router)
    app.include_router(admin.router)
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
