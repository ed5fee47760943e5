"""uvicorn's HTTP connection, with what it lacks.

That is a limit on a request's head and on a client that stalls, the body of a request that offers an upgrade, and the
news of a disconnect for a request that has others pipelined behind it.
"""

import asyncio
import logging
from collections import deque
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

MAX_HEAD_BYTES = 2**20  # of the request line and headers; proxies pass on some 64 KiB at most
# Only a connection that is read shows that its client has left, so this much is read behind a running request.
_MAX_PIPELINED_REQUESTS = 256
_MAX_PIPELINED_BYTES = 16 * 2**20
_OTHER_PROTOCOLS = {
    b"\x16\x03": "A client began with TLS, but this server speaks plain HTTP; use http:// in its URL.",
    b"PRI * HTTP/2": "A client began with HTTP/2, but this server speaks HTTP/1.1; turn off its prior knowledge.",
}


class Connection(HttpToolsProtocol):
    """A client may be as slow as it likes, but one that we wait for must move a byte in each `patience_seconds`."""

    patience_seconds = 300.0

    @classmethod
    def with_patience(cls, seconds: float) -> type["Connection"]:
        """uvicorn takes a class, and gives it no arguments of ours."""
        return type(cls.__name__, (cls,), {"patience_seconds": seconds})

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._awaits_request = True
        self._num_head_bytes = 0  # since the parser last got to a body or to the end of a request
        self._num_pipelined_bytes = 0
        self._open_cycles: deque[RequestResponseCycle] = deque()
        self._num_moves = 0
        self._last_seen: tuple[int, int] | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.check_progress()

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        for cycle in self._open_cycles:  # uvicorn tells only the last
            cycle.disconnected = not cycle.response_complete
            cycle.message_event.set()
        self._open_cycles.clear()
        self.pipeline.clear()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._num_moves += 1
        self._num_head_bytes += len(data)
        self._unset_keepalive_if_required()
        self._parse(data)
        self._num_pipelined_bytes = self._num_pipelined_bytes + len(data) if self.pipeline else 0
        if 0 < len(self.pipeline) <= _MAX_PIPELINED_REQUESTS and self._num_pipelined_bytes <= _MAX_PIPELINED_BYTES:
            self.flow.resume_reading()
        if self._num_head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's URL and headers are larger than {MAX_HEAD_BYTES} bytes.")

    def resume_writing(self) -> None:
        self._num_moves += 1
        super().resume_writing()

    def on_message_begin(self) -> None:
        self._awaits_request = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            while self._open_cycles and self._open_cycles[0].response_complete:
                self._open_cycles.popleft()
            self._open_cycles.append(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._num_head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._awaits_request = False
            self._num_head_bytes = 0
            super().on_message_complete()

    def check_progress(self) -> None:
        """One timer a connection, so that a token costs none."""
        num_unsent_bytes = self.transport.get_write_buffer_size()
        is_waiting = num_unsent_bytes or (self._awaits_request and not self.flow.read_paused)
        seen = (self._num_moves, num_unsent_bytes) if is_waiting else None
        if seen and seen == self._last_seen:
            self.transport.abort()
        self._last_seen = seen
        self._next_check: asyncio.TimerHandle = self.loop.call_later(self.patience_seconds, self.check_progress)

    def _parse(self, data: bytes) -> None:
        """An upgrade, such as Java's and curl's to HTTP/2, is declined by reading the request again without it."""
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    return self._refuse("A client took this server for a proxy; check its proxy settings.")
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own
            except httptools.HttpParserError as error:
                causes = [cause for start, cause in _OTHER_PROTOCOLS.items() if data.startswith(start)]
                return self._refuse(causes[0] if causes else f"A request is not valid HTTP/1.1 ({error!s:.100}).")

    def _head_without_upgrade(self) -> bytes:
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())]
        lines += [b"%s: %s" % (name, value) for name, value in self.headers if name != b"upgrade"]
        return b"\r\n".join(lines) + b"\r\n\r\n"

    def _refuse(self, cause: str) -> None:
        """The log has it too, since a client of another protocol cannot read the reply."""
        logging.getLogger("whimbrel").warning(cause)
        self.send_400_response(cause.encode("ascii", "replace").decode())
