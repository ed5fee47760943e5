"""What `LLM.embed` and `LLM.score` do and return. The names are vLLM's."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tqdm import tqdm

from whimbrel.core.errors import RequestError, WhimbrelError
from whimbrel.serving.pooling import EmbedRequest, PoolingJob, ScoreRequest
from whimbrel.serving.served_model import ServedModel

_NUM_AT_ONCE = 128  # so that short texts fill a step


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


async def embed_each(served: ServedModel, request: EmbedRequest, show_progress: bool) -> list[Any]:
    """An input that fails has its error for a result."""
    served.check_task("embed")
    calls = [partial(embed, served, replace(request, inputs=[each]), False) for each in request.inputs]
    return await _apart(calls, tqdm(total=len(calls), desc="Embedding", unit="text", disable=not show_progress))


async def score_each(served: ServedModel, request: ScoreRequest, show_progress: bool) -> list[Any]:
    """A pair that fails has its error for a result."""
    served.check_task("score")
    calls = [partial(score, served, replace(request, pairs=[each]), False) for each in request.pairs]
    return await _apart(calls, tqdm(total=len(calls), desc="Scoring", unit="pair", disable=not show_progress))


async def _apart(calls: Sequence[Callable[[], Awaitable[Sequence[Any]]]], bar: tqdm) -> list[Any]:
    results: list[Any] = [None] * len(calls)
    pending = enumerate(calls)

    async def take_turns() -> None:
        for place, call in pending:
            try:
                (results[place],) = await call()
            except WhimbrelError as error:
                results[place] = copy.copy(error)
            bar.update()

    with bar:
        await asyncio.gather(*(take_turns() for _ in range(_NUM_AT_ONCE)))
    return results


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
