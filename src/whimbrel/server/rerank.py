"""/v1/rerank, in the shape of Jina and of Cohere, which vLLM and llama.cpp take too."""

from typing import Any

from msgspec import UNSET, Struct, UnsetType
from starlette.requests import Request
from starlette.responses import Response

from whimbrel.core.errors import RequestError
from whimbrel.server.encoding import encode
from whimbrel.server.endpoint import Endpoint
from whimbrel.server.pooling import PoolingBody, PoolingUsage, TruncatedInputs, respond
from whimbrel.server.request_body import Json
from whimbrel.serving.pooling import PoolingJob, ScoreRequest
from whimbrel.serving.served_model import ServedModel


class RerankBody(PoolingBody, kw_only=True):
    """A document is a string, or an object with one under `text`."""

    query: str
    documents: list[Any] | None = None
    top_n: int | None = None  # 0 is all, as in vLLM
    return_documents: bool = True
    max_tokens_per_doc: int | None = None
    instruction: str | None = None
    use_activation: bool = True
    # Text Embeddings Inference's names. With `texts` the reply is a bare list, as there and in llama.cpp.
    texts: list[Any] | None = None
    return_text: bool = False
    raw_scores: bool = False


class RankedText(Struct):
    text: str


class Ranked(Struct, omit_defaults=True):
    index: int
    relevance_score: float
    document: RankedText | None = None


class Ranking(Struct, tag_field="object", tag="list"):
    id: str
    model: str
    results: list[Ranked]
    usage: PoolingUsage
    truncated: TruncatedInputs | UnsetType = UNSET


class _BareRanked(Struct, omit_defaults=True):
    index: int
    score: float
    text: str | None = None


async def answer_rerank(served: ServedModel, job: PoolingJob, content: Json) -> bytes:
    """The reply to a body, as JSON."""
    served.check_task("score")
    body = RerankBody.read(content)
    if (body.documents is None) == (body.texts is None):
        raise RequestError("Give documents, a list of the texts to rank.", "documents")
    if body.top_n is not None and body.top_n < 0:
        raise RequestError("top_n must be a whole number from 0, which is all.", "top_n")
    param = "documents" if body.texts is None else "texts"
    given = body.documents or body.texts or []
    texts: list[Any] = [each.get("text") if isinstance(each, dict) else each for each in given]
    request = ScoreRequest(
        pairs=[(body.query, text) for text in texts],
        instruction=body.instruction,
        max_document_tokens=body.max_tokens_per_doc or None,
        use_activation=body.use_activation and not body.raw_scores,
        truncate_prompt_tokens=body.cut,
        cache_salt=body.cache_salt,
        param=param,
    )
    scores = await job.score(request)
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]
    if body.texts is not None:
        return encode([_BareRanked(at, scores[at], texts[at] if body.return_text else None) for at in best])
    results = [Ranked(at, scores[at], RankedText(texts[at]) if body.return_documents else None) for at in best]
    name = served.reply_name(body.model)
    return encode(Ranking(f"rerank-{job.id}", name, results, PoolingUsage.of(job), TruncatedInputs.of(job)))


async def rerank(request: Request) -> Response:
    return await respond(request, "score", RerankBody, answer_rerank)


ENDPOINTS = [
    Endpoint("POST", "/v1/rerank", rerank, "rerank", "Documents in order of their relevance", RerankBody, Ranking),
    *(Endpoint("POST", path, rerank) for path in ("/rerank", "/v2/rerank", "/reranking", "/v1/reranking")),
]
