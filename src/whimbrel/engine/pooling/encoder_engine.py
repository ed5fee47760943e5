"""An encoder's engine. A text passes through in one step, so nothing is cached and nothing is preempted."""

from collections import deque
from typing import NamedTuple, cast

import numpy as np

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.checkpoints.pooling import Pooling
from whimbrel.core.errors import RequestError, StartupError
from whimbrel.core.events import CacheEvent, EngineLoad, PrefillProgress
from whimbrel.core.request import AdapterInfo, EngineInfo, MediaTensors, NewTokens, PooledText, Prompt, Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import EngineSettings
from whimbrel.engine.pooling.bundle import NOT_FINITE, Bundle, longest_text, refuse_adapters
from whimbrel.models.loader import load_model
from whimbrel.models.pooling import POOLERS, DenseLayers
from whimbrel.models.text_encoder import EncoderBatch, TextEncoder
from whimbrel.ops.backends import open_backend, step_tokens
from whimbrel.ops.interface import Tensor

_BLOCK_SIZE = 16  # the least, since each text starts a block


class _Planned(NamedTuple):
    bundle: Bundle
    place: int  # in the bundle
    text: PooledText


class EncoderEngine:
    """To a worker it is an `Engine`."""

    def __init__(self, checkpoint: Checkpoint, pooling: Pooling, settings: EngineSettings) -> None:
        """Load the model. Raises StartupError."""
        refuse_adapters(settings)
        if settings.tensor_parallel_size > 1:
            raise StartupError("An encoder is not split over ranks; use --num-workers in place of -tp.")
        self._pooling = pooling
        self._ops = ops = open_backend(settings)
        loaded = load_model(checkpoint, settings, ops)
        self._model = model = cast(TextEncoder, loaded.model)
        dense = DenseLayers(ops, checkpoint, pooling, settings.load_format == "dummy")
        self._head = ops.record(model.classify) if pooling.task == "score" else dense
        max_model_len = longest_text(settings, pooling, model.max_positions)
        self.info = EngineInfo(
            device=ops.device,
            instruction_set=ops.instruction_set,
            num_threads=ops.num_threads,
            precision=loaded.precision,
            vocab_size=model.vocab_size,
            eos_token_ids=(),
            max_model_len=max_model_len,
            max_num_seqs=settings.max_num_seqs,
            block_size=_BLOCK_SIZE,
            kv_capacity_tokens=max_model_len,
        )
        self._step_tokens = step_tokens(settings)
        max_texts = min(settings.max_num_seqs, self._step_tokens)
        num_blocks = max(self._step_tokens, max_model_len) // _BLOCK_SIZE + max_texts  # each has one partly filled
        pages = ops.allocate_kv(num_blocks, _BLOCK_SIZE, model.num_heads, model.head_dim)
        self._table = np.arange(num_blocks, dtype=np.int32)[:, None]
        self._forward = ops.record(lambda *inputs: model.forward(EncoderBatch(pages, *inputs)))
        self._queue: deque[Bundle] = deque()
        self._failures: list[tuple[str, str]] = []
        self._num_prompt_tokens = 0
        self._warm_up()

    def close(self) -> None:
        """It holds nothing but memory."""

    def add(self, request: Request) -> None:
        """Queue a request. Raises RequestError if it can never run."""
        self._queue.append(Bundle(request, self.info, self._pooling.width))
        self._num_prompt_tokens += len(request.prompt.token_ids)

    def abort(self, request_id: str) -> None:
        self._queue = deque(bundle for bundle in self._queue if bundle.request.request_id != request_id)

    @property
    def has_work(self) -> bool:
        return bool(self._queue)

    def step(self) -> list[NewTokens]:
        planned = self._plan()
        for (bundle, place, _), vector in zip(planned, self._run(planned), strict=True):
            bundle.vectors[place] = vector
        news = []
        for bundle in dict.fromkeys(each.bundle for each in planned):
            if not bundle.is_done:
                self._queue.append(bundle)  # bundles take turns, so that a query does not wait for a corpus
            elif bundle.is_finite:
                news.append(bundle.result())
            else:
                self._failures.append((bundle.request.request_id, NOT_FINITE))
        return news

    def take_failures(self) -> list[tuple[str, str]]:
        failures, self._failures = self._failures, []
        return failures

    def load(self) -> EngineLoad:
        num_running = sum(bundle.num_done > 0 for bundle in self._queue)
        return EngineLoad(
            num_running=num_running,
            num_waiting=len(self._queue) - num_running,
            num_pending_tokens=sum(bundle.starts[-1] - bundle.starts[bundle.num_done] for bundle in self._queue),
            kv_cache_usage=0.0,
            num_prompt_tokens=self._num_prompt_tokens,
            num_cached_tokens=0,
            num_output_tokens=0,
            num_preemptions=0,
            num_encoder_hits=0,
            num_encoder_misses=0,
        )

    # It has no adapters, no media, no cache and no prompt that is half computed.

    def load_adapter(self, adapter: AdapterInfo) -> None:
        raise RequestError("An encoder takes no adapters.", "lora")

    def take_wanted_media(self) -> list[str]:
        return []

    def supply_media(self, digest: str, tensors: MediaTensors) -> None:
        raise AssertionError("no media was asked for")

    def prefills(self) -> list[PrefillProgress]:
        return []

    def take_events(self) -> list[CacheEvent]:
        return []

    def _plan(self) -> list[_Planned]:
        """Take whole texts from the head of the queue. One that is longer than the budget has a step to itself."""
        planned: list[_Planned] = []
        budget = self._step_tokens
        while self._queue:
            bundle = self._queue[0]
            text = bundle.texts[bundle.num_done]
            if planned and (text.num_tokens > budget or len(planned) == self.info.max_num_seqs):
                if planned[-1].bundle is bundle:
                    self._queue.popleft()
                break
            planned.append(_Planned(bundle, bundle.num_done, text))
            budget -= text.num_tokens
            bundle.num_done += 1
            if bundle.is_done:
                self._queue.popleft()
        return planned

    def _run(self, planned: list[_Planned]) -> np.ndarray:
        """A row for each text."""
        ops, modes = self._ops, self._pooling.modes
        inputs, num_wanted = self._inputs(planned)
        hidden = ops.download(self._forward(*inputs))
        pooled = [
            np.concatenate([POOLERS[mode](rows, each.text.first_pooled) for mode in modes])
            for each, rows in zip(planned, np.split(hidden, np.cumsum(num_wanted[:-1])), strict=True)
        ]
        return ops.download(self._head(ops.upload(np.stack(pooled))))

    def _inputs(self, planned: list[_Planned]) -> tuple[list[Tensor], np.ndarray]:
        """Those of `EncoderBatch`, and the number of wanted rows of each text."""
        model = self._model
        texts = [(each.text.num_tokens, each.text.first_of_second, each.text.first_pooled) for each in planned]
        lengths, firsts_of_second, firsts_pooled = np.array(texts).T
        token_ids = np.array([token_id for each in planned for token_id in each.bundle.token_ids(each.place)])
        text_of = np.repeat(np.arange(len(planned)), lengths)  # this and the rest have an entry for each token
        positions = np.arange(len(token_ids)) - _starts(lengths)[text_of]
        type_ids = (positions >= firsts_of_second[text_of]) & (model.num_token_types > 1)
        first_blocks, ends = _starts(-(-lengths // _BLOCK_SIZE))[text_of], lengths[text_of]
        if self._pooling.modes == ("cls",):
            is_wanted = positions == firsts_pooled[text_of]
        else:
            is_wanted = positions >= firsts_pooled[text_of]
        inputs = [
            _columns(token_ids),
            _columns(type_ids),
            _columns(positions),
            _columns(np.flatnonzero(is_wanted)),
            _columns(first_blocks * _BLOCK_SIZE + positions),
            self._table,
            _columns(first_blocks, np.zeros_like(ends), ends),
            _columns(
                first_blocks, np.maximum(positions - model.reach, 0), np.minimum(positions + model.reach + 1, ends)
            ),
        ]
        return inputs, np.bincount(text_of[is_wanted])

    def _warm_up(self) -> None:
        """Record the step and touch the weights now, so that the first user waits for neither."""
        self.add(Request("warm-up", Prompt([0]), SamplingParams(), texts=(PooledText(1, 1, 0),)))
        self.step()
        if self.take_failures():
            raise StartupError(f"{NOT_FINITE} Its weights may be damaged; download them again.")
        self._num_prompt_tokens = 0


def _starts(sizes: np.ndarray) -> np.ndarray:
    return np.cumsum(sizes) - sizes


def _columns(*columns: np.ndarray) -> np.ndarray:
    return np.stack(columns, axis=1).astype(np.int32)
