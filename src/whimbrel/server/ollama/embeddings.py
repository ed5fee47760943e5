"""/api/embed, and the older /api/embeddings."""

import asyncio
import time
from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType
from starlette.requests import Request
from starlette.responses import Response

from whimbrel.server.encoding import MANY_ENTRIES, encode
from whimbrel.server.endpoint import Endpoint
from whimbrel.server.ollama.generation import nanoseconds
from whimbrel.server.ollama.models import served_name
from whimbrel.server.pooling import PoolingBody, TruncatedInputs, respond
from whimbrel.server.request_body import Json
from whimbrel.serving.pooling import EmbedRequest, PoolingJob
from whimbrel.serving.served_model import ServedModel


class OllamaEmbedBody(PoolingBody, kw_only=True):
    """Unlike Ollama's, `truncate` is false by default."""

    input: str | list[str] = ""
    dimensions: int | None = None


class OllamaEmbeddings(Struct):
    model: str
    embeddings: list[list[float]]  # each of length 1
    total_duration: int
    prompt_eval_count: int
    truncated: TruncatedInputs | UnsetType = UNSET


class OllamaEmbeddingBody(PoolingBody, kw_only=True):
    prompt: str = ""


class OllamaEmbedding(Struct):
    embedding: list[float]  # as it is pooled, of any length
    truncated: TruncatedInputs | UnsetType = UNSET


async def embed(request: Request) -> Response:
    return await respond(request, "embed", OllamaEmbedBody, _answer_many, served_name)


async def embed_one(request: Request) -> Response:
    return await respond(request, "embed", OllamaEmbeddingBody, _answer_one, served_name)


async def _answer_many(served: ServedModel, job: PoolingJob, content: Json) -> bytes:
    body = OllamaEmbedBody.read(content)
    inputs = [body.input] if isinstance(body.input, str) and body.input else list(body.input)
    vectors = await _vectors(served, job, body, inputs, dimensions=body.dimensions or None, normalize=True)
    duration = nanoseconds(time.monotonic() - job.started_at)

    def render() -> bytes:
        # One by one, since a single call of the encoder would hold the GIL from start to end.
        rows: Any = [msgspec.Raw(encode(row.tolist())) for row in vectors]
        name, num_tokens = served.reply_name(body.model), job.usage.num_prompt_tokens
        return encode(OllamaEmbeddings(name, rows, duration, num_tokens, TruncatedInputs.of(job)))

    return render() if sum(map(len, vectors)) <= 16 * MANY_ENTRIES else await asyncio.to_thread(render)


async def _answer_one(served: ServedModel, job: PoolingJob, content: Json) -> bytes:
    body = OllamaEmbeddingBody.read(content)
    vectors = await _vectors(served, job, body, [body.prompt] if body.prompt else [], normalize=False, param="prompt")
    return encode(OllamaEmbedding(vectors[0].tolist() if len(vectors) else [], TruncatedInputs.of(job)))


async def _vectors(served: ServedModel, job: PoolingJob, body: PoolingBody, inputs: list[str], **options: Any) -> Any:
    """A request without inputs only loads its model."""
    served.check_task("embed")
    if not inputs:
        return []
    request = EmbedRequest(inputs=inputs, truncate_prompt_tokens=body.cut, cache_salt=body.cache_salt, **options)
    return await job.embed(request)


ENDPOINTS = [
    Endpoint(
        "POST",
        "/api/embed",
        embed,
        "ollama_embed",
        "A vector for each text, as from Ollama",
        OllamaEmbedBody,
        OllamaEmbeddings,
    ),
    Endpoint(
        "POST",
        "/api/embeddings",
        embed_one,
        "ollama_embedding",
        "Its older form, for one text",
        OllamaEmbeddingBody,
        OllamaEmbedding,
    ),
]
