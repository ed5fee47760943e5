"""What `LLM.embed` and `LLM.score` do and return. The names are vLLM's."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from whimbrel.core.errors import RequestError
from whimbrel.serving.pooling import EmbedRequest, PoolingJob, ScoreRequest
from whimbrel.serving.served_model import ServedModel


@dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(frozen=True)
class EmbeddingRequestOutput:
    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    finished: bool = True


@dataclass(frozen=True)
class ScoringOutput:
    score: float


@dataclass(frozen=True)
class ScoringRequestOutput:
    request_id: str
    outputs: ScoringOutput
    prompt_token_ids: list[int]
    finished: bool = True


async def embed(served: ServedModel, request: EmbedRequest, show_progress: bool) -> list[EmbeddingRequestOutput]:
    with tqdm(total=len(request.inputs), desc="Embedding", unit="text", disable=not show_progress) as bar:
        job = PoolingJob(served, bar.update)
        vectors = await job.embed(request)
    return [
        EmbeddingRequestOutput(f"{job.id}-{index}", EmbeddingOutput(vector.tolist()), encoded.token_ids)
        for index, (vector, encoded) in enumerate(zip(vectors, job.inputs, strict=True))
    ]


async def score(served: ServedModel, request: ScoreRequest, show_progress: bool) -> list[ScoringRequestOutput]:
    with tqdm(total=len(request.pairs), desc="Scoring", unit="pair", disable=not show_progress) as bar:
        job = PoolingJob(served, bar.update)
        scores = await job.score(request)
    return [
        ScoringRequestOutput(f"{job.id}-{index}", ScoringOutput(value), encoded.token_ids)
        for index, (value, encoded) in enumerate(zip(scores, job.inputs, strict=True))
    ]


def paired(queries: Any, documents: Any) -> list[tuple[str, str]]:
    """One query with each document, or each query with its own."""
    queries, documents = (list(each) if _is_many(each) else [each] for each in (queries, documents))
    if len(queries) == 1:
        queries *= len(documents)
    if len(queries) != len(documents):
        raise RequestError(f"There are {len(queries)} queries and {len(documents)} documents; give one, or one each.")
    return list(zip(queries, documents, strict=True))


def _is_many(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | dict)
