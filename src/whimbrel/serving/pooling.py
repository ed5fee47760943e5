"""Embeddings and rerankers' scores, as every entry point gets them."""

import math
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from whimbrel.checkpoints.pooling import Pooling
from whimbrel.cluster.cluster import Generation
from whimbrel.core.errors import RequestError
from whimbrel.core.request import Prompt, Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.prompts.pooled_texts import Encoded, Fit, PooledTexts
from whimbrel.serving.completion import Completion, Usage
from whimbrel.serving.served_model import ServedModel, check_salt

# Texts travel in bundles of about this many tokens, which is also what a lost worker costs. While a worker computes
# one, the next is already there.
_BUNDLE_TOKENS = {"cpu": 2048, "cuda": 32768}
_BUNDLES_A_WORKER = 2
_NO_SAMPLING = SamplingParams()
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")


@dataclass(frozen=True, kw_only=True)
class PoolingRequest:
    # None refuses an input that is too long. -1 cuts its end at the model's limit, and a number at that many tokens.
    truncate_prompt_tokens: int | None = None
    cache_salt: str | None = None
    param: str = "input"  # the field that errors blame


@dataclass(frozen=True, kw_only=True)
class EmbedRequest(PoolingRequest):
    inputs: Sequence[Any]  # each a string, or token ids that are taken as they are
    dimensions: int | None = None
    normalize: bool | None = None  # None does as the checkpoint does
    prompt_name: str | None = None  # of the checkpoint's own prompts
    add_special_tokens: bool = True


@dataclass(frozen=True, kw_only=True)
class ScoreRequest(PoolingRequest):
    pairs: Sequence[tuple[str, str]]  # query and document
    instruction: str | None = None
    max_document_tokens: int | None = None  # a longer document is cut
    use_activation: bool = True  # False gives logits, even where the checkpoint asks for a sigmoid


class PoolingJob(Completion):
    """Await `embed` or `score`, once; cancelling that frees the work. Both raise RequestError and WorkerError.

    To the log and the metrics it is one answer without tokens.
    """

    def __init__(self, served: ServedModel, on_progress: Callable[[int], object] = lambda num_texts: None) -> None:
        super().__init__(uuid.uuid4().hex, [], _NO_SAMPLING, served.limits)
        self.model_name = served.names[0]
        self.inputs: list[Encoded] = []
        self._served = served
        self._on_progress = on_progress
        self._num_cached_tokens = 0
        self._worker_id: int | None = None

    @property
    def num_answers(self) -> int:
        return 1

    @property
    def worker_id(self) -> int | None:
        return self._worker_id

    @property
    def usage(self) -> Usage:
        return Usage(sum(len(each.token_ids) for each in self.inputs), self._num_cached_tokens, 0)

    @property
    def num_truncated(self) -> int:
        return sum(each.is_cut for each in self.inputs)

    async def embed(self, request: EmbedRequest) -> np.ndarray:
        """float32 [inputs, dimensions]"""
        self._served.check_task("embed")
        pooling, texts, fit = self._begin(request, len(request.inputs))
        if request.dimensions is not None and not _is_count(request.dimensions, pooling.width):
            raise RequestError(f"dimensions must be from 1 to this model's {pooling.width}.", "dimensions")
        prompt = _prompt_named(pooling, request.prompt_name)
        with self._served.preparing():
            self.inputs = await texts.encode_inputs(request.inputs, prompt, fit, request.add_special_tokens)
            vectors = await self._pool(request, pooling.width)
        vectors = np.ascontiguousarray(vectors[:, : request.dimensions])
        if pooling.normalizes if request.normalize is None else request.normalize:
            vectors /= np.maximum(np.sqrt(np.square(vectors).sum(axis=1, keepdims=True)), 1e-12)
        return vectors

    async def score(self, request: ScoreRequest) -> list[float]:
        self._served.check_task("score")
        pooling, texts, fit = self._begin(request, len(request.pairs))
        if request.max_document_tokens is not None and not _is_count(request.max_document_tokens):
            raise RequestError("max_tokens_per_doc must be a whole number from 1.", "max_tokens_per_doc")
        instruction = _prompt_named(pooling, None) if request.instruction is None else request.instruction
        with self._served.preparing():
            self.inputs = await texts.encode_pairs(request.pairs, instruction, fit, request.max_document_tokens)
            logits = (await self._pool(request, 1))[:, 0].tolist()
        return list(map(_sigmoid, logits)) if pooling.has_sigmoid and request.use_activation else logits

    def _begin(self, request: PoolingRequest, num_inputs: int) -> tuple[Pooling, PooledTexts, Fit]:
        served, cut = self._served, request.truncate_prompt_tokens
        check_salt(request.cache_salt)
        served.limits.check_inputs(num_inputs, request.param)
        if cut not in (None, -1) and not _is_count(cut):
            raise RequestError("truncate_prompt_tokens must be a whole number from 1, or -1.", "truncate_prompt_tokens")
        max_tokens = served.info.context_tokens if cut in (None, -1) else min(cut or 0, served.info.context_tokens)
        assert served.checkpoint.pooling and served.prompts.pooled_texts
        fit = Fit(max_tokens, cut is not None, served.info.vocab_size, request.param)
        return served.checkpoint.pooling, served.prompts.pooled_texts, fit

    async def _pool(self, request: PoolingRequest, width: int) -> np.ndarray:
        cluster = self._served.cluster
        self.arrivals.append([])
        under_way: deque[Generation] = deque()
        results: list[bytes] = []
        try:
            for index, bundle in enumerate(_bundles(self.inputs, _BUNDLE_TOKENS.get(self._served.info.device, 512))):
                if len(under_way) == _BUNDLES_A_WORKER * cluster.settings.num_workers:
                    results.append(await self._take_first(under_way))
                under_way.append(cluster.submit(self._request(index, bundle, request.cache_salt), {}))
            while under_way:
                results.append(await self._take_first(under_way))
        finally:
            for generation in under_way:
                generation.abort()
        self.arrivals[0].append(time.monotonic())
        self.finish_reasons.append("stop")
        return np.frombuffer(bytearray().join(results), "<f4").reshape(-1, width)

    def _request(self, index: int, bundle: Sequence[Encoded], cache_salt: str | None) -> Request:
        return Request(
            f"{self.id}-{index}",
            Prompt([token_id for each in bundle for token_id in each.token_ids]),
            _NO_SAMPLING,
            cache_salt=cache_salt,
            is_watched=False,
            parent_id=self.id,
            texts=tuple(each.layout for each in bundle),
        )

    async def _take_first(self, under_way: deque[Generation]) -> bytes:
        result = await anext(under_way[0])
        generation = under_way.popleft()
        self._worker_id = generation.worker_id
        self._num_cached_tokens += result.num_cached_tokens
        self._on_progress(len(generation.request.texts))
        return result.pooled


def listed_inputs(given: Any) -> list[Any]:
    """From one string or one list of token ids, or many of either."""
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        return [given]
    listed = list(given)
    return [listed] if listed and isinstance(listed[0], int | np.integer) else listed


def _bundles(inputs: Sequence[Encoded], max_tokens: int) -> Iterator[Sequence[Encoded]]:
    start = num_tokens = 0
    for end, each in enumerate(inputs, 1):
        num_tokens += len(each.token_ids)
        if num_tokens >= max_tokens or end == len(inputs):
            yield inputs[start:end]
            start, num_tokens = end, 0


def _prompt_named(pooling: Pooling, name: str | None) -> str:
    """As in sentence-transformers, every model has a prompt for a query and one for a document, which may be empty."""
    prompts = pooling.prompts
    if name is None:
        return prompts[pooling.default_prompt_name] if pooling.default_prompt_name else ""
    document = next((prompts[each] for each in _DOCUMENT_PROMPTS if prompts.get(each)), "")
    prompts = {"query": ""} | prompts | {"document": document}
    if not isinstance(name, str) or name not in prompts:
        raise RequestError(f"This model has no prompt {name!r:.60}; it has {', '.join(prompts)}.", "prompt_name")
    return prompts[name]


def _is_count(value: object, highest: float = math.inf) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and 1 <= int(value) <= highest


def _sigmoid(logit: float) -> float:
    """In doubles, so that two good documents do not both get 1."""
    return 1 / (1 + math.exp(min(-logit, 700)))
