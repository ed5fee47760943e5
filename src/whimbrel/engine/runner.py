"""Run a plan through the model, and choose its tokens."""

from typing import NamedTuple, Protocol, cast

import numpy as np

from whimbrel.engine import step_inputs
from whimbrel.engine.cache.groups import MediaWrite
from whimbrel.engine.cache.manager import KVCacheManager
from whimbrel.engine.executor import ModelExecutor
from whimbrel.engine.media import MediaPlanner
from whimbrel.engine.plan import ChunkResult, Plan, Sampled
from whimbrel.engine.sampling.sampler import Wanted, chunk_rows, sample
from whimbrel.engine.sequence import Sequence
from whimbrel.engine.step_inputs import Rows, StepInputs, column
from whimbrel.ops.interface import AsynchronousOps, QueuedTokens, Tensor


class Forward(NamedTuple):
    """A step that has gone through the model, or is queued to. Its results are still empty."""

    plan: Plan
    results: list[ChunkResult]
    wanted: Wanted
    scales: dict[str, np.ndarray]  # of the wanted rows
    logits: Tensor | None  # None if the head is yet to run, as for more rows than one pass takes


class InFlight(NamedTuple):
    """A step whose tokens the device has been asked to choose."""

    plan: Plan
    results: list[ChunkResult]
    wanted: Wanted
    tokens: QueuedTokens

    @property
    def sequences(self) -> list[Sequence]:
        """One for each token."""
        return self.wanted.decodes + [row.chunk.sequence for row in self.wanted.chunk_rows]

    def wait(self) -> Sampled:
        return Sampled(self.wanted.deal_out(self.tokens.wait()), self.results)


class HiddenReader(Protocol):
    """Is given the final hidden states of some of each step's rows."""

    def rows_to_read(self, rows: Rows) -> list[int]: ...

    def read(self, rows: Rows, hidden_of_row: dict[int, np.ndarray]) -> None: ...


class Runner:
    def __init__(self, executor: ModelExecutor, kv_cache: KVCacheManager, media: MediaPlanner) -> None:
        self.executor, self.ops, self.model = executor, executor.ops, executor.model
        self.groups, self.block_size, self.media = kv_cache.groups, kv_cache.block_size, media
        self.hidden_reader: HiddenReader | None = None
        executor.allocate([group.pool.num_blocks for group in self.groups], self.block_size)

    def forward(self, plan: Plan, before: InFlight | None) -> Forward:
        """Run the model. Tokens that the step `before` has yet to give reach it on the device."""
        for write in self.media.take_writes():
            self._store_media(write)
        rows = Rows(plan)
        results = [ChunkResult() for _ in plan.chunks]
        wanted = Wanted(plan.decodes, chunk_rows(rows.placed_chunks(), results))
        if not rows.slots:
            return Forward(plan, results, wanted, {}, None)
        inputs = self._inputs(rows, wanted, before)
        scales = step_inputs.scales(rows) if self.executor.adapters.digests else {}
        to_read = self.hidden_reader.rows_to_read(rows) if self.hidden_reader else []
        if wanted.num_rows <= self.ops.max_logit_rows and not to_read:
            logits = self.executor.run("step", inputs.flatten(self.executor.specs), scales)
            return Forward(plan, results, wanted, {}, logits)
        of_wanted = {digest: each[inputs.wanted_rows[:, 0]] for digest, each in scales.items()}
        kept_rows = dict.fromkeys([*inputs.wanted_rows[:, 0].tolist(), *to_read])
        inputs.wanted_rows = column(kept_rows)
        self.executor.run("forward", inputs.flatten(self.executor.specs), scales)
        if self.hidden_reader and to_read:
            hidden = self.ops.download(self.executor.hidden)
            self.hidden_reader.read(rows, dict(zip(kept_rows, hidden, strict=True)))
        return Forward(plan, results, wanted, of_wanted, None)

    def sample(self, forward: Forward) -> Sampled:
        """Choose and score the step's tokens, and wait for that."""
        wanted, size = forward.wanted, self.ops.max_logit_rows
        token_ids = []
        for start in range(0, wanted.num_rows, size):
            part, logits = wanted, forward.logits
            if logits is None:
                part = wanted.part(start, start + size)
                scales = {digest: each[start : start + size] for digest, each in forward.scales.items()}
                logits = self.executor.run("logits", [column(range(start, start + part.num_rows))], scales)
            token_ids += sample(self.ops, logits, part, self.model.vocab_size)
        return Sampled(token_ids, forward.results)

    def queue_sample(self, forward: Forward) -> InFlight | None:
        """Ask an asynchronous backend for the step's tokens. None if the step needs more than that, or no token."""
        wanted = forward.wanted
        if forward.logits is None or wanted.needs_scores or not wanted.num_rows:
            return None
        tokens = cast(AsynchronousOps, self.ops).queue_sample(forward.logits, *wanted.draws())
        return InFlight(forward.plan, forward.results, wanted, tokens)

    def _inputs(self, rows: Rows, wanted: Wanted, before: InFlight | None) -> StepInputs:
        with_placeholders = rows.placed_chunks() if self.media.has_placeholders else ()
        targets, embeddings = step_inputs.media(with_placeholders, self.media.encoder_cache, self.model.media_width)
        return StepInputs(
            token_ids=self._token_ids(rows, before),
            positions=step_inputs.positions(rows, self.model.num_position_axes),
            wanted_rows=column([*range(len(wanted.decodes)), *(each.row for each in wanted.chunk_rows)]),
            media_targets=targets,
            media_rows=embeddings,
            groups=[group.step_inputs(rows) for group in self.groups],
        )

    def _token_ids(self, rows: Rows, before: InFlight | None) -> Tensor:
        known = step_inputs.token_ids(rows)
        if before is None:
            return known
        targets, places = step_inputs.awaited_tokens(rows)
        if not len(targets):
            return known
        ops = self.ops
        chosen = ops.take_rows(before.tokens.ids, ops.upload(places))
        return ops.put_rows(ops.upload(known), ops.upload(targets), chosen)

    def _store_media(self, write: MediaWrite) -> None:
        size, num_rows = self.block_size, write.item.num_rows
        slots = np.array(write.block_ids, np.int32)[:, None] * size + np.arange(size, dtype=np.int32)
        rows = self.media.encoder_cache.get(write.sequence.encoding_key(write.item))
        uses = write.sequence.request.adapters
        scales = {use.digest: np.full((num_rows, 1), use.scale, np.float32) for use in uses}
        self.executor.run("store_media", [slots.reshape(-1, 1)[:num_rows], rows], scales)
