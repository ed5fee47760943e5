"""A server's life: answer 503 while the model loads, serve, and drain."""

import asyncio
import gc
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn

from whimbrel.compat.socket.server import SocketServer
from whimbrel.server.app import create_app
from whimbrel.server.connection import Connection
from whimbrel.server.health import clear_state_file, write_state_file
from whimbrel.serving.registry import ModelRegistry
from whimbrel.serving.settings import is_loopback

_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep theirs, so it is never we who close one in use
_LAST_WORDS_SECONDS = 2  # for requests that are cut off to send their error


class Server(uvicorn.Server):
    """uvicorn, without its ten wake-ups a second and with our own reading of signals."""

    def __init__(
        self,
        registry: ModelRegistry,
        http_listener: socket.socket | None,
        socket_listener: socket.socket | None,
        on_ready: Callable[[], None],
    ) -> None:
        self._registry = registry
        self._http_listener = http_listener
        self._socket_listener = socket_listener
        self._socket_server = SocketServer(registry)
        self._on_ready = on_ready
        self._stop_soon = asyncio.Event()
        self._stop_now = asyncio.Event()
        config = uvicorn.Config(
            create_app(registry, is_local=http_listener is None or is_loopback(http_listener.getsockname()[0])),
            http=Connection.with_patience(registry.settings.client_timeout),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_LAST_WORDS_SECONDS,
        )
        super().__init__(config)

    async def live(self) -> None:
        """Serve until a signal comes. Raises StartupError."""
        clear_state_file(self._registry)
        await self.serve([self._http_listener] if self._http_listener else [])

    async def main_loop(self) -> None:
        loading = asyncio.create_task(self._load())
        stopping = asyncio.create_task(self._stop_soon.wait())
        try:
            await asyncio.wait([loading, stopping], return_when=asyncio.FIRST_COMPLETED)
            if loading.done():
                loading.result()
                self._on_ready()
                await stopping
                await self._drain()
        finally:
            loading.cancel()
            self._registry.residency.on_change = lambda: None
            await self._registry.stop_workers()
            await self._socket_server.close(_LAST_WORDS_SECONDS)
            write_state_file(self._registry, "stopped")
            await self._registry.close()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """SIGTERM drains. Ctrl-C, or a second signal, stops at once."""
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self._stop, number == signal.SIGINT)
        yield

    def _stop(self, at_once: bool) -> None:
        if at_once or self._stop_soon.is_set():
            self._stop_now.set()
        self._stop_soon.set()

    async def _load(self) -> None:
        # The imports made millions of objects that live for ever; a collection that walked them would stall streams.
        # A model that may be unloaded must not be frozen with them, or its memory would never be freed.
        may_unload = any(model.is_on_demand for model in self._registry.models)
        if may_unload:
            gc.freeze()
        await self._registry.start()
        self._registry.residency.on_change = self._note_change
        write_state_file(self._registry)
        if self._socket_listener:
            await self._socket_server.open(self._socket_listener)
        if not may_unload:
            gc.freeze()
        gc.enable()

    def _note_change(self) -> None:
        write_state_file(self._registry, "draining" if self._registry.is_draining else "ok")

    async def _drain(self) -> None:
        """New requests get 503 while those under way finish."""
        self._registry.is_draining = True
        write_state_file(self._registry, "draining")
        if requests := self.server_state.tasks | self._socket_server.answers:
            ends = [asyncio.wait(requests), self._stop_now.wait()]
            waits = [asyncio.ensure_future(end) for end in ends]
            await asyncio.wait(
                waits, timeout=self._registry.settings.shutdown_timeout, return_when=asyncio.FIRST_COMPLETED
            )
