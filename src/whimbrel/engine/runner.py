"""Run a plan's chunks through the model."""

import numpy as np

from whimbrel.engine import inputs
from whimbrel.engine.encoder_cache import EncoderCache
from whimbrel.engine.kv_cache import MediaWrite
from whimbrel.engine.plan import Plan, Sampled
from whimbrel.engine.pool_sizes import PoolSize
from whimbrel.engine.sampler import WantedRow, sample, wanted_slots
from whimbrel.models.batch import Batch, GroupBatch
from whimbrel.models.loader import LoadedModel
from whimbrel.ops.interface import Ops, Tensor

# Logits are made this many rows at a time: 512 rows of a large vocabulary would take half a gigabyte.
_LOGIT_ROWS = 64


class Runner:
    def __init__(
        self, ops: Ops, loaded: LoadedModel, sizes: list[PoolSize], block_size: int, encoder_cache: EncoderCache
    ) -> None:
        self.ops, self.model, self.block_size, self.encoder_cache = ops, loaded.model, block_size, encoder_cache
        self.kinds = [group.kind for group in loaded.cache_groups]
        self.has_placeholders = all(kind.keeps != "media" for kind in self.kinds)
        self.pages = [
            [
                ops.allocate_kv(size.num_blocks, block_size, group.kind.num_heads, group.kind.head_dim)
                for _ in range(group.num_layers)
            ]
            for group, size in zip(loaded.cache_groups, sizes, strict=True)
        ]
        self.forward = ops.record(self._forward)
        self.logits = ops.record(lambda hidden, rows: loaded.model.logits(ops.take_rows(hidden, rows)))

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
        hidden = self.forward(
            inputs.token_ids(chunks),
            inputs.positions(chunks, self.model.num_position_axes),
            inputs.column(wanted_rows),
            *inputs.media(chunks if self.has_placeholders else [], self.encoder_cache, self.model.hidden_size),
            *[
                x
                for group, kind in enumerate(self.kinds)
                for x in inputs.cache_access(chunks, group, kind, self.block_size)
            ],
        )
        for start in range(0, len(wanted), _LOGIT_ROWS):
            rows = wanted[start : start + _LOGIT_ROWS]
            logits = self.logits(hidden, inputs.column(range(start, start + len(rows))))
            sample(self.ops, logits, rows, self.model.vocab_size)
        return results

    def _forward(
        self, token_ids: Tensor, positions: Tensor, wanted: Tensor, targets: Tensor, media: Tensor, *access: Tensor
    ) -> Tensor:
        groups = [GroupBatch(pages, *access[3 * index : 3 * index + 3]) for index, pages in enumerate(self.pages)]
        return self.model.forward(Batch(token_ids, positions, wanted, targets, media, groups))

    def _store_media(self, write: MediaWrite) -> None:
        slots = np.array(write.block_ids, np.int32)[:, None] * self.block_size + np.arange(
            self.block_size, dtype=np.int32
        )
        group = GroupBatch(
            self.pages[write.group], self.ops.upload(slots.reshape(-1, 1)[: write.item.num_rows]), None, None
        )
        self.model.store_media(self.ops.upload(self.encoder_cache.get(write.item.digest)), group)
