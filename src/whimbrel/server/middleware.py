"""What stands before the routes: who may ask, and the record of who did.

All are plain ASGI middleware: Starlette's BaseHTTPMiddleware hides disconnects from the routes.
"""

import hmac
import time
import uuid
from collections.abc import Awaitable
from urllib.parse import quote, urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from whimbrel.core.errors import RequestError
from whimbrel.server.errors import error_response
from whimbrel.server.sse import EVENTS, JSON_LINES
from whimbrel.serving.access_log import AccessLog
from whimbrel.serving.settings import ServerSettings, is_loopback

_HEALTH_PATHS = ("/health", "/v1/health")
_POLLED_PATHS = (*_HEALTH_PATHS, "/metrics", "/page/markdown")
# Containers reach their host by the last two. No page can have such a name: .internal is never given out.
_NAMES_OF_THIS_MACHINE = ("0.0.0.0", "host.docker.internal", "host.containers.internal")


class Recorder:
    """Gives each request an id, a log line and its place in the metrics, once its reply has gone out."""

    def __init__(self, app: ASGIApp, access_log: AccessLog) -> None:
        self._app = app
        self._access_log = access_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in _POLLED_PATHS or scope["path"].startswith("/static/"):
            return await self._app(scope, receive, send)
        received_at, notes = time.monotonic(), scope.setdefault("state", {})
        status, request_id, is_streamed = 499, None, False

        def watch(message: Message) -> Awaitable[None]:
            nonlocal status, request_id, is_streamed
            if message["type"] == "http.response.start":
                status, headers = message["status"], dict(message["headers"])
                is_streamed = headers.get(b"content-type", b"").decode().startswith((EVENTS, JSON_LINES))
                if b"x-request-id" not in headers:
                    request_id = notes["completion"].id if "completion" in notes else uuid.uuid4().hex
                    message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            return send(message)

        try:
            return await self._app(scope, receive, watch)
        finally:
            route = f"{scope['method']} {quote(scope['path'][:100])}"
            completion, cause = notes.get("completion"), notes.get("cause")
            self._access_log.record(route, status, received_at, completion, is_streamed, request_id, cause)


class LoopbackGuard:
    """Keeps the pages in a user's browser away from a server that only this machine should reach.

    A page's own requests name it in `Origin`. If it has pointed its domain at this machine, they name it in `Host`.
    """

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._origins = settings.allowed_origins
        self._hosts = settings.allowed_hosts
        self._own_host = settings.host.lower()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        if not self._allows_host(_host_name(f"//{host}")):
            advice = f"The host {host!r:.100} is not this server's; if it should be, add it to --allowed-hosts."
        elif origin is not None and not self._allows_origin(origin.lower(), host):
            advice = f"Pages of {origin!r:.100} may not use this server; if they should, add it to --allowed-origins."
        else:
            return await self._app(scope, receive, send)
        return await error_response(scope, RequestError(advice, status=403))(scope, receive, send)

    def _allows_host(self, name: str) -> bool:
        return (
            name in (self._own_host, *_NAMES_OF_THIS_MACHINE, *self._hosts) or "*" in self._hosts or is_loopback(name)
        )

    def _allows_origin(self, origin: str, host: str) -> bool:
        is_own = origin in (f"http://{host}", f"https://{host}") or _host_name(origin) in self._hosts
        return is_own or origin in self._origins or "*" in self._origins


class KeyGuard:
    """Lets through, without a key, the chat page's own files and a /health that says no more than its status."""

    def __init__(self, app: ASGIApp, keys: tuple[str, ...]) -> None:
        self._app = app
        self._keys = [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [
            token.strip() if scheme.lower() == "bearer" else "",
            headers.get("x-api-key", ""),
            headers.get("api-key", ""),
        ]
        has_key = any(hmac.compare_digest(each.encode("latin-1"), key) for each in offered for key in self._keys)
        scope.setdefault("state", {})["is_stranger"] = not has_key
        is_open = scope["method"] in ("GET", "HEAD") and (path in ("/", *_HEALTH_PATHS) or path.startswith("/static/"))
        if has_key or is_open:
            return await self._app(scope, receive, send)
        fault = "The API key is wrong" if any(offered) else "This server needs an API key"
        refusal = RequestError(f"{fault}; send it as `Authorization: Bearer KEY`.", status=401)
        return await error_response(scope, refusal)(scope, receive, send)


def _host_name(url: str) -> str:
    try:
        parts = urlsplit(url)
        return (parts.hostname or "") if parts.username is None else ""
    except ValueError:
        return ""
