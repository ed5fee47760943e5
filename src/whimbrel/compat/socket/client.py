"""A client for the socket protocol. It needs nothing but the standard library."""

import itertools
import json
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Self, TypeAlias

from whimbrel.compat.socket.frames import END, LengthFraming
from whimbrel.core.errors import RequestError, WhimbrelError

_RETRY_SECONDS = 0.1

Inbox: TypeAlias = SimpleQueue[str | Exception | None]  # None ends an answer


class ConnectionLostError(WhimbrelError, ConnectionError):
    """The server could not be reached, or went away before the answer was complete."""


class SocketClient:
    """Talks to `whimbrel socket`. All requests, from any number of threads, share one connection.

    It waits up to `connect_timeout` seconds for the server's port to open. After a lost connection, the next
    request makes a new one.
    """

    def __init__(self, host: str = "localhost", port: int = 16666, *, connect_timeout: float = 600.0) -> None:
        self.host, self.port = host, port
        self._connect_timeout = connect_timeout
        self._ids = itertools.count()
        self._lock = threading.Lock()
        self._link: _Link | None = None

    def submit(self, data: Mapping[str, Any]) -> Iterator[str]:
        """Send {"conversation": ..., "generation_config": ...} and return at once.

        The iterator gives the answer's text piece by piece, and raises WhimbrelError if the request fails.
        """
        inbox: Inbox = SimpleQueue()
        with self._lock:
            request_id = next(self._ids) % 2**32
            frame = LengthFraming.encode({"id": request_id, "data": dict(data)})
            if self._link is None or not self._link.send(request_id, frame, inbox):
                self._link = _Link((self.host, self.port), self._connect_timeout)
                self._link.send(request_id, frame, inbox)
                self._link.start()
        return _pieces(inbox)

    def close(self) -> None:
        """Disconnect, which aborts the requests that are still open."""
        with self._lock:
            if self._link:
                self._link.end("The client was closed before the answer was complete.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _pieces(inbox: Inbox) -> Iterator[str]:
    while (arrival := inbox.get()) is not None:
        if isinstance(arrival, Exception):
            raise arrival
        yield arrival


class _Link:
    """One connection, with a thread that writes and one that reads."""

    def __init__(self, address: tuple[str, int], connect_timeout: float) -> None:
        self._address = address
        self._name = f"{address[0]}:{address[1]}"
        self._deadline = time.monotonic() + connect_timeout
        self._lock = threading.Lock()
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._inboxes: dict[int, Inbox] = {}
        self._socket: socket.socket | None = None
        self._has_ended = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="whimbrel-socket", daemon=True).start()

    def send(self, request_id: int, frame: bytes, inbox: Inbox) -> bool:
        with self._lock:
            if self._has_ended.is_set():
                return False
            self._inboxes[request_id] = inbox
            self._outbox.put(frame)
            return True

    def end(self, cause: str) -> None:
        with self._lock:
            self._has_ended.set()
            inboxes, self._inboxes = self._inboxes, {}
        self._outbox.put(None)
        for inbox in inboxes.values():
            inbox.put(ConnectionLostError(cause))
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _run(self) -> None:
        try:
            self._socket = connection = self._connect()
        except Exception as error:  # whatever it is, those who wait must hear of it
            self.end(f"No server answers at {self._name} ({error}); start one with `whimbrel socket`.")
            return
        with connection:
            reader = threading.Thread(target=self._read, args=(connection,), name="whimbrel-socket", daemon=True)
            reader.start()
            with suppress(OSError):  # the reader meets the same fault
                while frame := self._outbox.get():
                    connection.sendall(frame)
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            reader.join()

    def _connect(self) -> socket.socket:
        while True:
            try:
                connection = socket.create_connection(self._address, max(self._deadline - time.monotonic(), 1))
            except ConnectionRefusedError:
                if time.monotonic() >= self._deadline or self._has_ended.wait(_RETRY_SECONDS):
                    raise
            else:
                connection.settimeout(None)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                return connection

    def _read(self, connection: socket.socket) -> None:
        framing = LengthFraming(max_bytes=2**24)
        cause = f"The connection to {self._name} was lost before the answer was complete."
        try:
            while data := connection.recv(2**16):
                for frame in framing.feed(data):
                    self._deliver(json.loads(frame.content))
        except (ValueError, TypeError, KeyError):
            cause = f"{self._name} does not speak the socket protocol; check the port."
        except OSError:
            pass
        finally:
            self.end(cause)

    def _deliver(self, message: dict[str, Any]) -> None:
        request_id, text, error = message["id"], message["data"], message.get("error")
        with self._lock:
            if (inbox := self._inboxes.get(request_id)) is None:
                return
            if error or text == END:
                del self._inboxes[request_id]
                inbox.put(RequestError(str(error)) if error else None)
            elif text:
                inbox.put(text)
