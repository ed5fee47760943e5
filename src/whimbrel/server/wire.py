"""Bytes in and out: JSON bodies, errors, server-sent events, and clients that go away."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from whimbrel.core.errors import RequestError, WorkerError
from whimbrel.server.encoding import Json, Large, encode, encode_large
from whimbrel.serving.json_input import parse_json
from whimbrel.serving.settings import ServerSettings

T = TypeVar("T")

_logger = logging.getLogger("whimbrel")
# A stream with a backlog never has to wait, so it must give way. asyncio warns of five writes to a lost connection.
_WRITES_IN_A_ROW = 4
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "unavailable_error",
}


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return encode(content)


async def json_response(content: Json, headers: Mapping[str, str] | None = None) -> Response:
    body = await encode_large(content) if isinstance(content, Large) else encode(content)
    return Response(body, headers=headers, media_type=JsonResponse.media_type)


async def read_json(request: Request, settings: ServerSettings) -> Json:
    content = await read_json_value(request, settings)
    if not isinstance(content, dict):
        raise RequestError("The body must be a JSON object.")
    return content


async def read_json_value(request: Request, settings: ServerSettings) -> Any:
    """The body is JSON whatever its Content-Type says."""
    max_bytes = settings.max_body_size
    too_large = RequestError(f"The body is larger than {max_bytes} bytes (--max-body-size).", status=413)
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise too_large
    return await parse_json(body, settings, "body")


def describe_error(error: Exception) -> Json:
    param = None
    if isinstance(error, RequestError):
        status, message, param = error.status, str(error), error.param
    elif isinstance(error, WorkerError):
        status, message = 503, str(error)
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        status, message = 500, f"The server failed with {type(error).__name__}; its log has the cause."
    kind = _ERROR_TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def error_response(error: Exception, **more: object) -> Response:
    content = describe_error(error)
    status = content["error"]["code"]
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    if status in (429, 503):
        headers["retry-after"] = "1"
    return JsonResponse(content | more, status, headers)


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Cancel `work` and raise ClientDisconnect as soon as the client leaves. The body must have been read."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        working.cancel()

    working = asyncio.create_task(work)
    watching = asyncio.create_task(watch())
    try:
        return await working
    except asyncio.CancelledError:
        if watching.done():
            raise ClientDisconnect from None
        raise
    finally:
        watching.cancel()


class EventStream(Response):
    """Server-sent events. Each list of them is one write, and `on_close` runs however the stream ends."""

    media_type = "text/event-stream"

    def __init__(
        self, events: AsyncGenerator[list[Json], None], headers: Mapping[str, str], on_close: Callable[[], None]
    ) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no", **headers})
        self._events = events
        self._on_close = on_close

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with suppress(ClientDisconnect):
                await while_connected(receive, self._write(send))
        finally:
            self._on_close()

    async def _write(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        ending, num_writes = b"data: [DONE]\n\n", 0
        try:
            async with aclosing(self._events) as batches:
                async for events in batches:
                    body = await _large_frames(events) if isinstance(events[0], Large) else _frames(events)
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                    if (num_writes := num_writes + 1) % _WRITES_IN_A_ROW == 0:
                        await asyncio.sleep(0)
        except Exception as error:  # the status has gone out, so the error travels as an event
            if not isinstance(error, RequestError | WorkerError):
                _logger.exception("A stream failed.")
            ending = _frames([describe_error(error)]) + ending
        await send({"type": "http.response.body", "body": ending})


def _frames(events: list[Json]) -> bytes:
    return b"".join(b"data: %s\n\n" % encode(event) for event in events)


async def _large_frames(events: list[Json]) -> bytes:
    return b"".join([b"data: %s\n\n" % await encode_large(event) for event in events])
