"""A model, or one rank's shard of it, with its cache pages: arrays in, tensors out."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Literal, TypeAlias

import numpy as np

from whimbrel.checkpoints.adapters import Adapter
from whimbrel.engine.cache.transfer import Transfer, run_transfer
from whimbrel.engine.step_inputs import StepInputs
from whimbrel.models.batch import Batch, GroupBatch, StateBatch
from whimbrel.models.caches import CrossSpec
from whimbrel.models.layers.lora import RowScales
from whimbrel.models.loader import LoadedModel
from whimbrel.ops.interface import Handle, Ops, Tensor

Task: TypeAlias = Literal["step", "forward", "logits", "store_media"]
Scales: TypeAlias = dict[str, Tensor]

# A step is recorded for each set of adapters that meet in it, so it pays for those and not for all that are loaded.
_MAX_RECORDINGS = 64


class ModelExecutor:
    def __init__(self, ops: Ops, loaded: LoadedModel) -> None:
        self.ops, self.loaded, self.model, self.adapters = ops, loaded, loaded.model, loaded.adapters
        self.num_threads = ops.num_threads
        self.specs = [group.spec for group in loaded.cache_groups]
        self.pages: list[list[Handle]] = []  # by cache group and layer
        self.hidden: Tensor = None  # of the wanted rows of the latest "forward"
        self._base_recording = lru_cache(None)(self._record)  # apart, so that no number of adapters evicts these
        self._adapted_recording = lru_cache(_MAX_RECORDINGS)(self._record)

    def free_memory_bytes(self, max_step_tokens: int) -> int:
        """For the cache pages of one rank."""
        stand_in = ModelExecutor(self.ops, self.loaded)  # since a recording keeps the pages that it was made with
        return self.ops.free_memory_bytes(partial(stand_in._rehearse, max_step_tokens))

    def allocate(self, num_blocks: Sequence[int], block_size: int) -> None:
        self.pages = [
            [group.spec.allocate(self.ops, count, block_size) for _ in range(group.num_layers)]
            for group, count in zip(self.loaded.cache_groups, num_blocks, strict=True)
        ]

    def attach(self, adapter: Adapter) -> None:
        """Raises StartupError if it does not fit the model."""
        self.adapters.attach(adapter)

    def run(self, task: Task, arrays: list[np.ndarray], scales: dict[str, np.ndarray]) -> Tensor:
        """Do what every rank must do at the same time. `scales` has a column for each adapter, by digest.

        | Task | Arrays | Result |
        | step | flattened `StepInputs` | the logits of the wanted rows |
        | forward | the same | none: it stops before the head |
        | logits | some of the wanted rows of the latest "forward" | their logits |
        | store_media | slots, and an item's rows | none |
        """
        if task == "store_media":
            columns = {digest: self.ops.upload(each) for digest, each in scales.items()}
            self._store_media(columns, *map(self.ops.upload, arrays))
            return None
        recording = (self._adapted_recording if scales else self._base_recording)(task, tuple(scales))
        if task == "logits":
            return recording(*scales.values(), self.hidden, *arrays)
        result = recording(*scales.values(), *arrays)
        self.hidden = result if task == "forward" else None
        return result if task == "step" else None

    def transfer(self, transfer: Transfer, rank: int = 0) -> list[str | None]:
        """Save blocks to their files, or load them. Gives for each what went wrong."""
        pools = [spec.pools(pages) for spec, pages in zip(self.specs, self.pages, strict=True)]
        return run_transfer(transfer, self.ops, pools, rank)

    def close(self) -> None:
        """One rank alone holds nothing but memory."""

    def _record(self, task: Task, digests: tuple[str, ...]) -> Callable[..., Tensor]:
        def traced(*tensors: Tensor) -> Tensor:
            scales, rest = dict(zip(digests, tensors, strict=False)), tensors[len(digests) :]
            if task == "logits":
                return self._logits(scales, *rest)
            return self._forward(scales, StepInputs.unflatten(rest, self.specs), with_head=task == "step")

        return self.ops.record(traced)

    def _forward(self, scales: Scales, inputs: StepInputs, with_head: bool) -> Tensor:
        groups = [
            spec.batch(pages, own) for spec, pages, own in zip(self.specs, self.pages, inputs.groups, strict=True)
        ]
        state = groups.pop() if groups and isinstance(groups[-1], StateBatch) else None
        media = inputs.media_targets, inputs.media_rows
        batch = Batch(inputs.token_ids, inputs.positions, inputs.wanted_rows, *media, groups, state)
        of_wanted = {digest: self.ops.take_rows(each, batch.wanted_rows) for digest, each in scales.items()}
        with self.adapters.applied(RowScales(batch.token_ids, scales), RowScales(batch.wanted_rows, of_wanted)):
            hidden = self.model.forward(batch)
            return self.model.logits(hidden) if with_head else hidden

    def _logits(self, scales: Scales, hidden: Tensor, rows: Tensor) -> Tensor:
        with self.adapters.applied(RowScales(rows, scales)):
            return self.model.logits(self.ops.take_rows(hidden, rows))

    def _store_media(self, scales: Scales, slots: Tensor, rows: Tensor) -> None:
        (pages,) = (pages for spec, pages in zip(self.specs, self.pages, strict=True) if isinstance(spec, CrossSpec))
        with self.adapters.applied(RowScales(rows, scales)):
            self.model.store_media(rows, GroupBatch(pages, slots, None, None))

    def _rehearse(self, num_tokens: int) -> None:
        """Run the largest step on pools of one block, for a backend that measures what it takes."""
        self.allocate([1] * len(self.specs), 16)
        rows = range(min(num_tokens, self.ops.max_logit_rows))
        inputs = StepInputs.dummy(num_tokens, len(rows), self.model, self.specs)
        logits = self.run("step", inputs.flatten(self.specs), {})
        self.ops.score(logits, rows, [0] * len(rows), 1)
