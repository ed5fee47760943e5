"""A decoder that embeds or reranks. Each text is a prompt whose last row is kept, in place of a token.

So long texts go in chunks, and a reranker computes its instruction and its query once for all documents.
"""

from dataclasses import replace

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.checkpoints.pooling import Pooling
from whimbrel.core.errors import StartupError
from whimbrel.core.request import NewTokens, PooledText, Prompt, Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import EngineSettings
from whimbrel.engine.engine import Engine
from whimbrel.engine.plan import Sampled
from whimbrel.engine.pooling.bundle import NOT_FINITE, Bundle, longest_text, refuse_adapters
from whimbrel.engine.runner import Forward
from whimbrel.engine.sequence import Sequence
from whimbrel.models.pooling import DenseLayers

_MAX_TEXTS = 64  # in a step: no backend gives fewer rows in one pass
_ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1)


class DecoderEngine(Engine):
    def __init__(self, checkpoint: Checkpoint, pooling: Pooling, settings: EngineSettings) -> None:
        refuse_adapters(settings)
        self._pooling = pooling
        self._places: dict[str, tuple[Bundle, int]] = {}  # by the id of a text's sequence
        settings = replace(
            settings,
            max_model_len=longest_text(settings, pooling, checkpoint.text_config.max_position_embeddings),
            max_num_seqs=min(settings.max_num_seqs, _MAX_TEXTS),
            speculation="off",
            # Passages share no start, so a cache of them would only fill the memory.
            enable_prefix_caching=settings.enable_prefix_caching and pooling.task == "score",
        )
        super().__init__(checkpoint, settings, warm_up=False)
        self._plans_ahead = False  # no token is chosen on the device
        try:
            self._dense = DenseLayers(self.executor.ops, checkpoint, pooling, settings.load_format == "dummy")
            self._warm_up()
        except BaseException:
            self.close()
            raise

    def add(self, request: Request) -> None:
        bundle = Bundle(request, self.info, self._pooling.width)
        for place in range(len(bundle.texts)):
            text = Request(
                f"{request.request_id}/{place}",
                Prompt(bundle.token_ids(place)),
                _ONE_TOKEN,
                cache_salt=request.cache_salt,
                is_watched=False,
                parent_id=request.parent_id,
            )
            self._places[text.request_id] = bundle, place
            # The token after a text takes no place in the context, since nothing reads it.
            self.scheduler.add(Sequence(text, self.info.context_tokens + 1, (), len(self.kv_cache.groups)))

    def abort(self, request_id: str) -> None:
        for text_id, (bundle, _) in list(self._places.items()):
            if bundle.request.request_id == request_id:
                del self._places[text_id]
                super().abort(text_id)

    def step(self) -> list[NewTokens]:
        news = []
        for new in super().step():
            bundle, _ = self._places.pop(new.request_id)
            bundle.num_done += 1
            bundle.num_cached_tokens += new.num_cached_tokens
            if bundle.is_done and bundle.is_finite:
                news.append(bundle.result())
            elif bundle.is_done:
                self._failures.append((bundle.request.request_id, NOT_FINITE))
        self.scheduler.totals["output_tokens"] = 0
        return news

    def _sample(self, forward: Forward) -> Sampled:
        rows = forward.wanted.chunk_rows
        if rows:
            vectors = self.executor.ops.download(self._dense(forward.logits))
            for row, vector in zip(rows, vectors, strict=True):
                bundle, place = self._places[row.chunk.sequence.request.request_id]
                bundle.vectors[place] = vector
                row.result.token_ids.append(0)  # any token ends the sequence
        return Sampled([], forward.results)

    def _warm_up(self) -> None:
        self.add(Request("warm-up", Prompt([0]), _ONE_TOKEN, texts=(PooledText(1, 1, 0),)))
        while self.has_work:
            self.step()
        if self.take_failures():
            raise StartupError(f"{NOT_FINITE} Its weights may be damaged; download them again.")
        self.scheduler.totals.clear()
