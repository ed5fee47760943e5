"""The front end's end of a worker's socket."""

import asyncio
from collections.abc import Callable
from typing import Any

import zmq

from whimbrel.cluster import messages
from whimbrel.cluster.messages import Reply

_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)


class Link:
    """Sends never block, and replies reach a callback in order, with no task or future a message."""

    def __init__(self, address: str, on_reply: Callable[[Reply], None]) -> None:
        self._on_reply = on_reply
        self._loop = asyncio.get_running_loop()
        self._socket = zmq.Context.instance().socket(zmq.DEALER)
        self._socket.sndhwm = self._socket.rcvhwm = self._socket.linger = 0
        self._socket.reconnect_ivl = 10  # milliseconds; the worker may not have bound its socket yet
        self._socket.connect(address)
        self._descriptor = self._socket.fileno()
        self._loop.add_reader(self._descriptor, self.drain)

    def send(self, *frames: Any) -> None:
        self._socket.send_multipart(frames, zmq.NOBLOCK, copy=False)
        # The descriptor signals edges, and a send may swallow one.
        if self._has_reply():
            self._loop.call_soon(self.drain)

    def drain(self) -> None:
        while not self._socket.closed and self._has_reply():
            self._on_reply(messages.decode_reply(self._socket.recv()))

    def close(self) -> None:
        if not self._socket.closed:
            self._loop.remove_reader(self._descriptor)
            self._socket.close()

    def _has_reply(self) -> bool:
        return bool(self._socket.get(_EVENTS) & _POLLIN)  # type: ignore[operator]
