"""Dynamo's router routes, on a port of their own."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Annotated, Any, TypeVar

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from pydantic import BaseModel, Field, ValidationError

from whimbrel.cluster.dynamo.directory import Directory
from whimbrel.server.connection import Connection

_MAX_BODY_BYTES = 8 * 2**20  # the hashes of some ten million tokens
_NUM_SHOWN_BLOCKS = 20

Hash = Annotated[int, Field(ge=0, lt=2**64)]
Body = TypeVar("Body", bound=BaseModel)


class Query(BaseModel):
    local_hashes: Annotated[list[Hash], Field(fail_fast=True)]
    num_tokens: Annotated[int, Field(lt=2**63)]


class Injection(BaseModel):
    worker_id: int
    tokens_hash: Hash
    block_hash: Hash | None = None
    mm_extra_info: dict[str, Any] | None = None  # tokens_hash already covers the media


def create_app(directory: Directory) -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.post("/find_best_worker")
    async def find_best_worker(request: Request) -> dict[str, Any]:
        query = await _read(request, Query)
        if query.num_tokens <= 0:
            raise HTTPException(400, f"num_tokens must be positive, not {query.num_tokens}.")
        if (choice := directory.choose(query.local_hashes, query.num_tokens)) is None:
            raise HTTPException(503, "No worker is ready.", headers={"Retry-After": "1"})
        return choice._asdict()

    @app.get("/debug/tree_info")
    async def tree_info() -> dict[str, Any]:
        return {"num_blocks": directory.num_blocks, "events": directory.first_blocks(_NUM_SHOWN_BLOCKS)}

    @app.post("/debug/inject_event")
    async def inject_event(request: Request) -> dict[str, Any]:
        block = await _read(request, Injection)
        if not 0 <= block.worker_id < directory.num_workers:
            raise HTTPException(400, f"worker_id must be from 0 to {directory.num_workers - 1}.")
        block_id = block.tokens_hash if block.block_hash is None else block.block_hash
        directory.inject(block.worker_id, block.tokens_hash, block_id)
        return {"status": "ok", "tokens_hash": block.tokens_hash, "worker_id": block.worker_id}

    return app


async def _read(request: Request, kind: type[Body]) -> Body:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_BODY_BYTES:
            raise HTTPException(413, f"The body is larger than {_MAX_BODY_BYTES} bytes.")
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        raise HTTPException(422, f"{'.'.join(map(str, first['loc'])) or 'The body'}: {first['msg']}.") from None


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
