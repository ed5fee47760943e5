"""Run a plan's chunks through the model, and choose their tokens."""

from typing import NamedTuple, cast

import numpy as np

from whimbrel.engine import step_inputs
from whimbrel.engine.cache.groups import MediaWrite
from whimbrel.engine.cache.manager import KVCacheManager
from whimbrel.engine.executor import ModelExecutor, Task
from whimbrel.engine.media import MediaPlanner
from whimbrel.engine.plan import Chunk, Plan, Sampled
from whimbrel.engine.sampling.sampler import WantedRow, draws_for, needs_scores, sample, wanted_rows
from whimbrel.engine.step_inputs import StepInputs, column
from whimbrel.ops.interface import AsynchronousOps, QueuedTokens, Tensor


class Forward(NamedTuple):
    """A step that has gone through the model, or is queued to. Its results are still empty."""

    plan: Plan
    results: list[Sampled]  # by chunk
    wanted: list[WantedRow]
    scales: dict[str, np.ndarray]
    logits: Tensor | None  # None if there are too many rows for one pass through the head


class InFlight(NamedTuple):
    """A step whose tokens the device has been asked to choose."""

    plan: Plan
    results: list[Sampled]
    rows: list[WantedRow]
    tokens: QueuedTokens  # one for each row

    def wait(self) -> list[Sampled]:
        for row, token_id in zip(self.rows, self.tokens.wait(), strict=True):
            row.result.token_ids.append(token_id)
        return self.results


class Runner:
    def __init__(self, executor: ModelExecutor, kv_cache: KVCacheManager, media: MediaPlanner) -> None:
        self.executor, self.ops, self.model = executor, executor.ops, executor.model
        self.groups, self.block_size, self.media = kv_cache.groups, kv_cache.block_size, media
        executor.allocate([group.pool.num_blocks for group in self.groups], self.block_size)

    def forward(self, plan: Plan, before: InFlight | None) -> Forward:
        """Run the model. Tokens that the step `before` has yet to give reach it on the device."""
        for write in self.media.take_writes():
            self._store_media(write)
        chunks = plan.chunks
        results = [Sampled() for _ in chunks]
        if not chunks:
            return Forward(plan, results, [], {}, None)
        wanted = wanted_rows(chunks, results)
        scales = {}
        if self.executor.adapters.digests:
            uses = [chunk.sequence.request.adapters for chunk in chunks]
            scales = step_inputs.scales(uses, [chunk.num_rows for chunk in chunks])
        inputs = self._inputs(chunks, wanted, before).flatten(self.executor.specs)
        task: Task = "step" if len(wanted) <= self.ops.max_logit_rows else "forward"
        return Forward(plan, results, wanted, scales, self.executor.run(task, inputs, scales))

    def sample(self, forward: Forward) -> list[Sampled]:
        """Choose and score the step's tokens, and wait for that."""
        size = self.ops.max_logit_rows
        for start in range(0, len(forward.wanted), size):
            rows, logits = forward.wanted[start : start + size], forward.logits
            if logits is None:
                scales = {digest: each[[row.row for row in rows]] for digest, each in forward.scales.items()}
                logits = self.executor.run("logits", [column(range(start, start + len(rows)))], scales)
            sample(self.ops, logits, rows, self.model.vocab_size)
        return forward.results

    def queue_sample(self, forward: Forward) -> InFlight | None:
        """Ask an asynchronous backend for the step's tokens. None if the step needs more than that, or no token."""
        if forward.logits is None or needs_scores(forward.wanted):
            return None
        places, draws = draws_for(forward.wanted)
        if not places:
            return None
        tokens = cast(AsynchronousOps, self.ops).queue_sample(forward.logits, places, draws)
        rows = [forward.wanted[place] for place in places]
        for index, row in enumerate(rows):
            row.chunk.sequence.awaited_row = index
        return InFlight(forward.plan, forward.results, rows, tokens)

    def _inputs(self, chunks: list[Chunk], wanted: list[WantedRow], before: InFlight | None) -> StepInputs:
        with_placeholders = chunks if self.media.has_placeholders else []
        targets, rows = step_inputs.media(with_placeholders, self.media.encoder_cache, self.model.hidden_size)
        return StepInputs(
            token_ids=self._token_ids(chunks, before),
            positions=step_inputs.positions(chunks, self.model.num_position_axes),
            wanted_rows=column([row.row for row in wanted]),
            media_targets=targets,
            media_rows=rows,
            groups=[group.step_inputs(chunks) for group in self.groups],
        )

    def _token_ids(self, chunks: list[Chunk], before: InFlight | None) -> Tensor:
        known = step_inputs.token_ids(chunks)
        if before is None:
            return known
        targets, sources = step_inputs.awaited_tokens(chunks)
        if not len(targets):
            return known
        ops = self.ops
        chosen = ops.take_rows(before.tokens.ids, ops.upload(sources))
        return ops.put_rows(ops.upload(known), ops.upload(targets), chosen)

    def _store_media(self, write: MediaWrite) -> None:
        size, num_rows = self.block_size, write.item.num_rows
        slots = np.array(write.block_ids, np.int32)[:, None] * size + np.arange(size, dtype=np.int32)
        rows = self.media.encoder_cache.get(write.sequence.encoding_key(write.item))
        scales = step_inputs.scales([write.sequence.request.adapters], [num_rows])
        self.executor.run("store_media", [slots.reshape(-1, 1)[:num_rows], rows], scales)
