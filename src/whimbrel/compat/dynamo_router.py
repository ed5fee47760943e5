"""Dynamo's router routes."""

import json
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from whimbrel.cluster.dynamo.directory import Directory

_MAX_BODY_BYTES = 8 * 2**20  # the hashes of some ten million tokens
_NUM_SHOWN_BLOCKS = 20

Hash = Annotated[int, Meta(ge=0)]
Body = TypeVar("Body", bound=Struct)


class Query(Struct):
    local_hashes: list[Hash]
    num_tokens: Annotated[int, Meta(le=2**63 - 1)]

    def __post_init__(self) -> None:
        _check_hash("local_hashes", max(self.local_hashes, default=0))


class Injection(Struct):
    worker_id: int
    tokens_hash: Hash
    block_hash: Hash | None = None
    mm_extra_info: dict[str, Any] | None = None  # tokens_hash already covers the media

    def __post_init__(self) -> None:
        _check_hash("tokens_hash", self.tokens_hash)
        _check_hash("block_hash", self.block_hash or 0)


def create_app(directory: Directory) -> Starlette:
    async def find_best_worker(request: Request) -> Response:
        query = await _read(request, Query)
        if query.num_tokens <= 0:
            raise HTTPException(400, f"num_tokens must be positive, not {query.num_tokens}.")
        if (choice := directory.choose(query.local_hashes, query.num_tokens)) is None:
            raise HTTPException(503, "No worker is ready.", headers={"Retry-After": "1"})
        return JSONResponse(choice._asdict())

    async def tree_info(request: Request) -> Response:
        return JSONResponse({"num_blocks": directory.num_blocks, "events": directory.first_blocks(_NUM_SHOWN_BLOCKS)})

    async def inject_event(request: Request) -> Response:
        block = await _read(request, Injection)
        if not 0 <= block.worker_id < directory.num_workers:
            raise HTTPException(400, f"worker_id must be from 0 to {directory.num_workers - 1}.")
        block_id = block.tokens_hash if block.block_hash is None else block.block_hash
        directory.inject(block.worker_id, block.tokens_hash, block_id)
        return JSONResponse({"status": "ok", "tokens_hash": block.tokens_hash, "worker_id": block.worker_id})

    routes = [
        Route("/find_best_worker", find_best_worker, methods=["POST"]),
        Route("/debug/tree_info", tree_info),
        Route("/debug/inject_event", inject_event, methods=["POST"]),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _on_error})


async def _read(request: Request, kind: type[Body]) -> Body:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_BODY_BYTES:
            raise HTTPException(413, f"The body is larger than {_MAX_BODY_BYTES} bytes.")
    try:
        return msgspec.convert(json.loads(body), kind, strict=False)
    except msgspec.ValidationError as error:
        raise HTTPException(422, f"{error}.") from None
    except (ValueError, RecursionError) as error:
        raise HTTPException(422, f"The body is not valid JSON ({error}).") from None


def _check_hash(name: str, value: int) -> None:
    if value >= 2**64:
        raise ValueError(f"{name} must fit in 64 bits")


async def _on_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return JSONResponse({"detail": error.detail}, error.status_code, error.headers)
