"""What stands behind `/find_best_worker`: blocks by Dynamo's hashes, and Dynamo's choice among workers."""

import logging
import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from whimbrel.cluster.dynamo.hashes import SEED, local_hash, sequence_hash
from whimbrel.cluster.dynamo.wire import BlockId, Cleared, Event, Load, Stored
from whimbrel.cluster.index import BlockIndex

logger = logging.getLogger("whimbrel.cluster")


class Choice(NamedTuple):
    worker_id: int
    overlap: float
    matched_blocks: int


class _Block(NamedTuple):
    parent_id: BlockId | None
    local_hash: int
    sequence_hash: int
    seed: int


class Directory:
    """It never learns when a request ends, so it goes by reported load, where the cluster's router counts."""

    def __init__(self, num_workers: int, block_size: int, assumes_up: bool = False) -> None:
        """With `assumes_up`, all workers count as up until one has been heard from."""
        self.num_workers = num_workers
        self._block_size = block_size
        self._assumes_up = assumes_up
        self._index = BlockIndex(num_workers)
        self._blocks: list[dict[BlockId, _Block]] = [{} for _ in range(num_workers)]
        self._is_up = np.zeros(num_workers, bool)
        self._num_waiting = np.zeros(num_workers)
        self._usage = np.zeros(num_workers)
        self._has_warned = False

    def note_state(self, worker_id: int, is_up: bool) -> None:
        self._is_up[worker_id] = is_up
        self._assumes_up &= not is_up

    def note_load(self, worker_id: int, load: Load) -> None:
        self._num_waiting[worker_id], self._usage[worker_id] = load.num_waiting_reqs, load.kv_cache_usage

    def note_events(self, worker_id: int, events: Iterable[Event]) -> None:
        blocks = self._blocks[worker_id]
        for event in events:
            if isinstance(event, Cleared):
                blocks.clear()
                self._index.clear(worker_id)
            elif event.medium not in (None, "GPU") or event.group_idx:
                continue  # another tier, or another group of layers
            elif isinstance(event, Stored):
                self._store(worker_id, event)
            else:
                for block_id in event.block_hashes:
                    if block := blocks.pop(_unsigned(block_id), None):
                        self._index.remove(worker_id, block.sequence_hash)

    def inject(self, worker_id: int, tokens_hash: int, block_id: int) -> None:
        """Store one first block under a given local hash."""
        self._add(worker_id, block_id, _Block(None, tokens_hash, tokens_hash, SEED))

    def choose(self, local_hashes: Sequence[int], num_tokens: int) -> Choice | None:
        """None if no worker is up."""
        candidates = np.flatnonzero(self._is_up | self._assumes_up)
        if not candidates.size:
            return None
        matched = self._index.prefix_lengths(_chain(local_hashes))[candidates]
        overlap, waiting = matched * (self._block_size / num_tokens), self._num_waiting[candidates]
        scores = 2 * overlap - self._usage[candidates] - waiting / max(waiting.max(), 1)
        best = random.choice(np.flatnonzero(scores == scores.max()).tolist())
        self._num_waiting[candidates[best]] += 1  # until its next report
        return Choice(int(candidates[best]), int(matched[best]) * self._block_size / num_tokens, int(matched[best]))

    @property
    def num_blocks(self) -> int:
        return sum(map(len, self._blocks))

    def first_blocks(self, count: int) -> list[dict[str, Any]]:
        described = (
            {
                "worker_id": worker_id,
                "block_hash": _printable(block_id),
                "parent_hash": _printable(block.parent_id),
                "tokens_hash": block.local_hash,
            }
            for worker_id, blocks in enumerate(self._blocks)
            for block_id, block in blocks.items()
        )
        return list(islice(described, count))

    def _store(self, worker_id: int, event: Stored) -> None:
        size = self._block_size
        if event.block_size != size:
            if not self._has_warned:
                logger.warning("Worker %d has blocks of %d tokens; give --block-size.", worker_id, event.block_size)
            self._has_warned = True
            return
        parent_id = None if event.parent_block_hash is None else _unsigned(event.parent_block_hash)
        parent = None if parent_id is None else self._blocks[worker_id].get(parent_id)
        if parent_id is not None and parent is None:
            return  # its prefix is unknown, so no prompt can be matched with it
        seed = parent.seed if parent else event.root_seed()
        for index, block_id in enumerate(event.block_hashes):
            local = local_hash(event.token_ids[index * size : (index + 1) * size], event.media_hashes(index), seed)
            block = _Block(parent_id, local, sequence_hash(parent.sequence_hash if parent else None, local), seed)
            parent_id, parent = _unsigned(block_id), block
            self._add(worker_id, parent_id, block)

    def _add(self, worker_id: int, block_id: BlockId, block: _Block) -> None:
        if replaced := self._blocks[worker_id].get(block_id):
            self._index.remove(worker_id, replaced.sequence_hash)
        self._blocks[worker_id][block_id] = block
        self._index.add(worker_id, block.sequence_hash)


def _chain(local_hashes: Sequence[int]) -> Iterator[int]:
    parent = None
    for local in local_hashes:
        yield (parent := sequence_hash(parent, local))


def _unsigned(block_id: BlockId) -> BlockId:
    return block_id % 2**64 if isinstance(block_id, int) else block_id


def _printable(block_id: BlockId | None) -> int | str | None:
    return block_id.hex() if isinstance(block_id, bytes) else block_id
