"""Run a plan's chunks through the model."""

import numpy as np

from whimbrel.engine import step_inputs
from whimbrel.engine.cache.encoder import EncoderCache
from whimbrel.engine.cache.manager import MediaWrite
from whimbrel.engine.cache.sizing import PoolSize
from whimbrel.engine.executor import LOGIT_ROWS, ModelExecutor
from whimbrel.engine.plan import Plan, Sampled
from whimbrel.engine.sampling.sampler import WantedRow, sample, wanted_slots


class Runner:
    def __init__(
        self, rank: ModelExecutor, sizes: list[PoolSize], block_size: int, encoder_cache: EncoderCache
    ) -> None:
        self.rank, self.ops, self.model = rank, rank.ops, rank.model
        self.block_size, self.encoder_cache = block_size, encoder_cache
        self.kinds = [size.kind for size in sizes]
        self.has_placeholders = all(kind.keeps != "media" for kind in self.kinds)
        rank.allocate([size.num_blocks for size in sizes], block_size)

    def run(self, plan: Plan) -> list[Sampled]:
        for write in plan.media_writes:
            self._store_media(write)
        chunks, results = plan.chunks, [Sampled() for _ in plan.chunks]
        if not chunks:
            return results
        wanted, wanted_rows, first_row = [], [], 0
        for chunk, result in zip(chunks, results, strict=True):
            for slot in wanted_slots(chunk):
                wanted.append(WantedRow(chunk, slot, result))
                wanted_rows.append(first_row + slot - chunk.start)
            first_row += chunk.num_rows
        scales = {}
        if self.rank.adapters.digests:
            scales = step_inputs.scales([c.sequence.request.adapters for c in chunks], [c.num_rows for c in chunks])
        arrays = [
            step_inputs.token_ids(chunks),
            step_inputs.positions(chunks, self.model.num_position_axes),
            step_inputs.column(wanted_rows),
            *step_inputs.media(chunks if self.has_placeholders else [], self.encoder_cache, self.model.hidden_size),
        ]
        for group, kind in enumerate(self.kinds):
            arrays += step_inputs.cache_access(chunks, group, kind, self.block_size)
        self.rank.run("forward", arrays, scales)
        for start in range(0, len(wanted), LOGIT_ROWS):
            rows = wanted[start : start + LOGIT_ROWS]
            own_scales = {digest: each[wanted_rows[start : start + LOGIT_ROWS]] for digest, each in scales.items()}
            logits = self.rank.run("logits", [step_inputs.column(range(start, start + len(rows)))], own_scales)
            sample(self.ops, logits, rows, self.model.vocab_size)
        return results

    def _store_media(self, write: MediaWrite) -> None:
        size, num_rows = self.block_size, write.item.num_rows
        slots = np.array(write.block_ids, np.int32)[:, None] * size + np.arange(size, dtype=np.int32)
        rows = self.encoder_cache.get(write.item.digest)
        arrays = [step_inputs.column([write.group]), slots.reshape(-1, 1)[:num_rows], rows]
        self.rank.run("store_media", arrays, step_inputs.scales([write.adapters], [num_rows]))
