"""A model, or one rank's share of it, with its KV pages: arrays in, tensors out."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Literal, TypeAlias

import numpy as np

from whimbrel.checkpoints.adapters import Adapter
from whimbrel.engine.step_inputs import column
from whimbrel.models.batch import Batch, GroupBatch
from whimbrel.models.layers.lora import SURVEY_TOKENS, SURVEY_WANTED, Scales
from whimbrel.models.loader import LoadedModel
from whimbrel.ops.interface import Handle, Ops, Tensor

Task: TypeAlias = Literal["forward", "logits", "store_media", "survey"]

# Logits are made this many rows at a time: 512 rows of a large vocabulary would take half a gigabyte.
LOGIT_ROWS = 64
# A step is recorded for each set of adapters that meet in it, so it pays for those and not for all that are loaded.
_MAX_RECORDINGS = 64


class ModelExecutor:
    def __init__(self, ops: Ops, loaded: LoadedModel) -> None:
        self.ops, self.loaded, self.model, self.adapters = ops, loaded, loaded.model, loaded.adapters
        self.num_threads = ops.num_threads
        self.pages: list[list[Handle]] = []  # by cache group and layer
        self._hidden: Tensor = None
        self._recording = lru_cache(_MAX_RECORDINGS)(self._record)
        self._is_surveyed = False

    def free_memory_bytes(self, max_step_tokens: int) -> int:
        """For the KV pages of one rank."""
        rehearse = partial(
            ModelExecutor(self.ops, self.loaded)._rehearse, max_step_tokens
        )  # recordings keep their pages
        return self.ops.free_memory_bytes(rehearse)

    def allocate(self, num_blocks: Sequence[int], block_size: int) -> None:
        self.pages = self._new_pages(num_blocks, block_size)

    def attach(self, adapter: Adapter) -> None:
        """Raises StartupError if it does not fit the model."""
        if not self._is_surveyed:
            self.run("survey", [], {})
        self.adapters.attach(adapter)

    def run(self, task: Task, arrays: list[np.ndarray], scales: dict[str, np.ndarray]) -> Tensor:
        """Do what every rank must do at the same time. Only "logits" has a result, for the latest "forward".

        The arrays are the arguments of the method of that name. `scales` has a column for each adapter, by digest.
        """
        digests, arrays = tuple(scales), [*arrays, *scales.values()]
        match task:
            case "forward":
                self._hidden = self._recording(task, digests)(*arrays)
            case "logits":
                return self._recording(task, digests)(self._hidden, *arrays)
            case "store_media":
                self._store_media(digests, int(arrays[0].item()), *map(self.ops.upload, arrays[1:]))
            case "survey":
                self._survey()
        return None

    def close(self) -> None:
        """One rank alone holds nothing but memory."""

    def _record(self, task: Task, digests: tuple[str, ...]) -> Callable[..., Tensor]:
        return self.ops.record(partial(self._forward if task == "forward" else self._logits, digests))

    def _forward(
        self,
        digests: tuple[str, ...],
        token_ids: Tensor,
        positions: Tensor,
        wanted: Tensor,
        targets: Tensor,
        media: Tensor,
        *rest: Tensor,
    ) -> Tensor:
        groups = [GroupBatch(pages, *rest[3 * index : 3 * index + 3]) for index, pages in enumerate(self.pages)]
        scales = [Scales(each, self.ops.take_rows(each, wanted)) for each in rest[3 * len(groups) :]]
        with self.adapters.applied(dict(zip(digests, scales, strict=True))):
            return self.model.forward(Batch(token_ids, positions, wanted, targets, media, groups))

    def _logits(self, digests: tuple[str, ...], hidden: Tensor, rows: Tensor, *scales: Tensor) -> Tensor:
        with self.adapters.applied(_for_every_row(digests, scales)):
            return self.model.logits(self.ops.take_rows(hidden, rows))

    def _store_media(self, digests: tuple[str, ...], group: int, slots: Tensor, rows: Tensor, *scales: Tensor) -> None:
        with self.adapters.applied(_for_every_row(digests, scales)):
            self.model.store_media(rows, GroupBatch(self.pages[group], slots, None, None))

    def _survey(self) -> None:
        """Run a few made-up tokens op by op, on pages of their own, to learn which rows each linear layer is given."""
        upload, model = self.ops.upload, self.model
        slots, table = upload(column(range(SURVEY_TOKENS))), upload(column([0]))
        key_ranges = upload(column([0, 0, 1] * SURVEY_TOKENS, 3))
        own_pages = self._new_pages([1] * len(self.loaded.cache_groups), 16)
        groups = [GroupBatch(pages, slots, table, key_ranges) for pages in own_pages]
        rows = np.zeros((SURVEY_TOKENS, model.hidden_size), np.float32)
        token_ids, positions = (np.zeros((SURVEY_TOKENS, width), np.int32) for width in (1, model.num_position_axes))
        wanted, targets, media = map(upload, (column(range(SURVEY_WANTED)), column([]), rows[:0]))
        with self.adapters.applied({}, is_surveying=True):
            for declared, group in zip(self.loaded.cache_groups, groups, strict=True):
                if declared.kind.keeps == "media":
                    model.store_media(upload(rows), group)
            model.logits(model.forward(Batch(upload(token_ids), upload(positions), wanted, targets, media, groups)))
        self._is_surveyed = True

    def _rehearse(self, num_tokens: int) -> None:
        """Run the largest step on pools of one block, for a backend that measures what it takes."""
        self.allocate([1] * len(self.loaded.cache_groups), 16)
        zeros, rows = column([0] * num_tokens), range(min(num_tokens, LOGIT_ROWS))
        positions = zeros.repeat(self.model.num_position_axes, 1)
        media = np.zeros((num_tokens, self.model.hidden_size), np.float32)
        access = [zeros, zeros[:1], column([0, 0, 1] * num_tokens, 3)] * len(self.pages)
        self.run("forward", [zeros, positions, zeros, column(range(num_tokens)), media, *access], {})
        self.ops.score(self.run("logits", [column(rows)], {}), rows, [0] * len(rows), 1)

    def _new_pages(self, num_blocks: Sequence[int], block_size: int) -> list[list[Handle]]:
        return [
            [
                self.ops.allocate_kv(count, block_size, group.kind.num_heads, group.kind.head_dim)
                for _ in range(group.num_layers)
            ]
            for group, count in zip(self.loaded.cache_groups, num_blocks, strict=True)
        ]


def _for_every_row(digests: tuple[str, ...], scales: Sequence[Tensor]) -> dict[str, Scales]:
    return {digest: Scales(each, each) for digest, each in zip(digests, scales, strict=True)}
