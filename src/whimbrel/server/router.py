"""Serve Dynamo's router routes, on a port of their own."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn

from whimbrel.cluster.dynamo.directory import Directory
from whimbrel.compat.dynamo_router import create_app
from whimbrel.server.connection import Connection


class _Guest(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to whoever runs the event loop."""
        yield


@asynccontextmanager
async def serving_routes(directory: Directory, listener: socket.socket) -> AsyncIterator[None]:
    config = uvicorn.Config(
        create_app(directory),
        http=Connection,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=1,
    )
    server = _Guest(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await serving


def run_beside(main: Awaitable[None], directory: Directory, listener: socket.socket) -> None:
    """Run `main` to its end, and serve the routes meanwhile on the same event loop."""

    async def both() -> None:
        async with serving_routes(directory, listener):
            await main

    asyncio.run(both())
