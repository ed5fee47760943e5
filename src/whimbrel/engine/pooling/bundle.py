"""A request of several texts, inside an engine."""

from itertools import accumulate

import numpy as np

from whimbrel.checkpoints.pooling import Pooling
from whimbrel.core.errors import RequestError, StartupError
from whimbrel.core.request import EngineInfo, NewTokens, Request
from whimbrel.core.settings import EngineSettings

NOT_FINITE = "The model gave a value that is not a finite number."


class Bundle:
    def __init__(self, request: Request, info: EngineInfo, width: int) -> None:
        """Raises RequestError if it can never run."""
        texts, token_ids = request.texts, request.prompt.token_ids
        if not texts:
            raise RequestError("This model makes embeddings or scores, and cannot generate text.")
        self.request = request
        self.texts = texts
        self.starts = [0, *accumulate(text.num_tokens for text in texts)]  # in the prompt
        assert self.starts[-1] == len(token_ids) and all(text.first_pooled < text.num_tokens for text in texts)
        if max(text.num_tokens for text in texts) > info.context_tokens:
            raise RequestError(f"A text has more than the {info.context_tokens} tokens that this worker takes.")
        if not 0 <= min(token_ids) <= max(token_ids) < info.vocab_size:
            raise RequestError(f"A text has a token id that is not from 0 to {info.vocab_size - 1}.")
        self.vectors = np.empty((len(texts), width), np.float32)
        self.num_done = 0
        self.num_cached_tokens = 0

    @property
    def is_done(self) -> bool:
        return self.num_done == len(self.texts)

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.vectors).all())

    def token_ids(self, index: int) -> list[int]:
        return self.request.prompt.token_ids[self.starts[index] : self.starts[index + 1]]

    def result(self) -> NewTokens:
        pooled = self.vectors.astype("<f4").tobytes()
        return NewTokens(self.request.request_id, 0, [], None, "stop", self.num_cached_tokens, pooled=pooled)


def longest_text(settings: EngineSettings, pooling: Pooling, max_positions: int) -> int:
    """The checkpoint's own limit, unless --max-model-len sets another."""
    if settings.max_model_len and settings.max_model_len > max_positions:
        raise StartupError(f"--max-model-len is {settings.max_model_len}, but the model has {max_positions} positions.")
    return settings.max_model_len or min(pooling.max_tokens or max_positions, max_positions)


def refuse_adapters(settings: EngineSettings) -> None:
    if settings.adapter_paths:
        raise StartupError("Adapters are for models that generate; merge this one into its embedder or reranker.")
