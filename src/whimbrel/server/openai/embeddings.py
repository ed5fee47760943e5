"""/v1/embeddings."""

import asyncio
import base64
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import UNSET, Struct, UnsetType
from starlette.requests import Request
from starlette.responses import Response

from whimbrel.core.errors import RequestError
from whimbrel.server.encoding import MANY_ENTRIES, encode
from whimbrel.server.endpoint import Endpoint
from whimbrel.server.pooling import PoolingBody, PoolingUsage, TruncatedInputs, respond
from whimbrel.server.request_body import Json
from whimbrel.serving.pooling import EmbedRequest, PoolingJob, listed_inputs
from whimbrel.serving.served_model import ServedModel


class EmbeddingsBody(PoolingBody, kw_only=True):
    """`input` is a string, a list of token ids, or a list of either."""

    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool | None = None
    prompt_name: str | None = None
    input_type: str | None = None  # Voyage's and Cohere's name for that
    add_special_tokens: bool = True
    embed_dtype: Literal["float32"] = "float32"
    user: str | None = None


class Embedding(Struct, tag_field="object", tag="embedding"):
    index: int
    embedding: list[float] | str  # as base64, little-endian float32


class Embeddings(Struct, tag_field="object", tag="list"):
    id: str
    model: str
    data: list[Embedding]
    usage: PoolingUsage
    truncated: TruncatedInputs | UnsetType = UNSET


async def answer_embeddings(served: ServedModel, job: PoolingJob, content: Json) -> bytes:
    """The reply to a body, as JSON."""
    served.check_task("embed")
    body = EmbeddingsBody.read(content)
    if not body.input and isinstance(body.input, list):
        raise RequestError("input is an empty list; send at least one text.", "input")
    request = EmbedRequest(
        inputs=listed_inputs(body.input),
        dimensions=body.dimensions,
        normalize=body.normalize,
        prompt_name=body.prompt_name or _prompt_for(served, body.input_type),
        add_special_tokens=body.add_special_tokens,
        truncate_prompt_tokens=body.cut,
        cache_salt=body.cache_salt,
    )
    vectors = await job.embed(request)

    def render() -> bytes:
        # One by one, since a single call of the encoder would hold the GIL from start to end.
        data: Any = [msgspec.Raw(encode(_embedding(index, row, body))) for index, row in enumerate(vectors)]
        name = served.reply_name(body.model)
        return encode(Embeddings(f"embd-{job.id}", name, data, PoolingUsage.of(job), TruncatedInputs.of(job)))

    return render() if vectors.size <= 16 * MANY_ENTRIES else await asyncio.to_thread(render)


def _prompt_for(served: ServedModel, input_type: str | None) -> str | None:
    pooling = served.checkpoint.pooling
    if pooling and input_type in pooling.prompts:
        return input_type
    usual = {"search_query": "query", "search_document": "document", "passage": "document"}
    return usual.get(input_type, input_type) if input_type else None


def _embedding(index: int, vector: np.ndarray, body: EmbeddingsBody) -> Embedding:
    if body.encoding_format == "base64":
        return Embedding(index, base64.b64encode(vector.astype("<f4").tobytes()).decode())
    return Embedding(index, vector.tolist())


async def embeddings(request: Request) -> Response:
    return await respond(request, "embed", EmbeddingsBody, answer_embeddings)


ENDPOINTS = [
    Endpoint(
        "POST", "/v1/embeddings", embeddings, "create_embedding", "A vector for each text", EmbeddingsBody, Embeddings
    )
]
