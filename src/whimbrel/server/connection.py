"""uvicorn's HTTP connection, with the two limits that it lacks: on a request's head, and on a client that stalls."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 2**20  # of the request line and headers; proxies pass on some 64 KiB at most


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
        self._num_moves = 0
        self._last_seen: tuple[int, int] | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.check_progress()

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._num_moves += 1
        self._num_head_bytes += len(data)
        super().data_received(data)
        if self._num_head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's URL and headers are larger than {MAX_HEAD_BYTES} bytes.")

    def resume_writing(self) -> None:
        self._num_moves += 1
        super().resume_writing()

    def on_message_begin(self) -> None:
        self._awaits_request = True
        super().on_message_begin()

    def on_body(self, body: bytes) -> None:
        self._num_head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._awaits_request, self._num_head_bytes = False, 0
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
