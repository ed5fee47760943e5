"""The front end's end of a worker's socket."""

import asyncio
import resource
from collections.abc import Callable
from typing import Any

import zmq

from whimbrel.cluster import messages
from whimbrel.cluster.messages import Endpoint, WorkerMessage

_SPARE_SOCKETS = 500
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)


def raise_socket_limits(context: zmq.Context[Any], num_sockets: int) -> None:
    """By default ZeroMQ allows 1,023 sockets, and a process about as many descriptors, of which a socket takes two."""
    context.set(zmq.MAX_SOCKETS, max(int(context.get(zmq.MAX_SOCKETS)), num_sockets + _SPARE_SOCKETS))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * (num_sockets + _SPARE_SOCKETS)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


class Link:
    """Sends never block, and messages reach a callback in order, with no task or future a message."""

    def __init__(self, endpoint: Endpoint, on_message: Callable[[WorkerMessage], None]) -> None:
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
        self._socket = context.socket(zmq.DEALER)
        self._socket.sndhwm = self._socket.rcvhwm = self._socket.linger = 0
        self._socket.reconnect_ivl = 10  # milliseconds; the worker may not have bound its socket yet
        self._socket.ipv6 = endpoint.address.startswith("tcp://[")
        if endpoint.public_key:
            self._socket.curve_serverkey = endpoint.public_key
            self._socket.curve_publickey, self._socket.curve_secretkey = zmq.curve_keypair()
        # ZeroMQ would reconnect in silence, but messages may have been lost by then.
        self.broken = asyncio.Event()
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._loop.add_reader(self._monitor.fileno(), self._check_connection)
        self._check_connection()  # which arms the descriptor
        self._socket.connect(endpoint.address)
        self._descriptor = self._socket.fileno()
        self._loop.add_reader(self._descriptor, self.drain)

    def send(self, *frames: Any) -> None:
        self._socket.send_multipart(frames, zmq.NOBLOCK, copy=False)
        # The descriptor signals edges, and a send may swallow one.
        if self._has_message():
            self._loop.call_soon(self.drain)

    def drain(self) -> None:
        while not self._socket.closed and self._has_message():
            self._on_message(messages.decode_worker_message(self._socket.recv()))

    def close(self) -> None:
        if not self._socket.closed:
            self._loop.remove_reader(self._descriptor)
            self._loop.remove_reader(self._monitor.fileno())
            self._socket.disable_monitor()
            self._monitor.close()
            self._socket.close()

    def _check_connection(self) -> None:
        if self._monitor.poll(0):
            self.broken.set()

    def _has_message(self) -> bool:
        return bool(self._socket.get(_EVENTS) & _POLLIN)  # type: ignore[operator]
