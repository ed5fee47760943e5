"""Streamed replies: server-sent events, or lines of JSON."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from whimbrel.core.errors import WhimbrelError
from whimbrel.server.disconnect import while_connected

EVENTS = "text/event-stream"
JSON_LINES = "application/x-ndjson"
HEARTBEAT_SECONDS = 3.0
COMMENT = b": keep-alive\n\n"
# A stream with a backlog never has to wait, so it must give way. asyncio warns of five writes to a lost connection.
_WRITES_IN_A_ROW = 4


def frame(data: bytes, event: str | None = None) -> bytes:
    """`data` must be one line, as encoded JSON is."""
    return b"event: %s\ndata: %s\n\n" % (event.encode(), data) if event else b"data: %s\n\n" % data


class EventStream(Response):
    """Each item of `frames` is one write. A stream that has had none for a while gets a `heartbeat`.

    The status goes out first, so an error travels as the last write, made by `on_error`. `on_close` runs however the
    stream ends.
    """

    def __init__(
        self,
        frames: AsyncGenerator[bytes, None],
        headers: Mapping[str, str],
        *,
        heartbeat: Callable[[], bytes],
        on_error: Callable[[Exception], bytes],
        on_close: Callable[[], None],
        media_type: str = EVENTS,
    ) -> None:
        self.status_code = 200
        self.media_type = media_type
        self.background = None
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no", **headers})
        self._frames = frames
        self._heartbeat = heartbeat
        self._on_error = on_error
        self._on_close = on_close
        self._written_at = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with suppress(ClientDisconnect):
                await while_connected(receive, self._write(send))
        finally:
            self._on_close()

    async def _write(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        beating = asyncio.create_task(self._beat(send))
        ending, num_writes = b"", 0
        try:
            async with aclosing(self._frames) as frames:
                async for body in frames:
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                    self._written_at = time.monotonic()
                    num_writes += 1
                    if num_writes % _WRITES_IN_A_ROW == 0:
                        await asyncio.sleep(0)
        except Exception as error:
            if not isinstance(error, WhimbrelError):
                logging.getLogger("whimbrel").exception("A stream failed.")
            ending = self._on_error(error)
        finally:
            beating.cancel()
        await send({"type": "http.response.body", "body": ending})

    async def _beat(self, send: Send) -> None:
        """One timer a stream, so that a token costs none."""
        while True:
            await asyncio.sleep(self._written_at + HEARTBEAT_SECONDS - time.monotonic())
            if time.monotonic() >= self._written_at + HEARTBEAT_SECONDS:
                await send({"type": "http.response.body", "body": self._heartbeat(), "more_body": True})
                self._written_at = time.monotonic()
