"""One class for each kind of cache: which blocks a sequence holds, and what it can take over from others.

A new kind is a `CacheSpec`, a `Group` and a row of the manager's `GROUP_CLASSES`.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Container, Iterable
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from whimbrel.core.hashing import hash_bytes, root_hash
from whimbrel.core.request import MediaItem
from whimbrel.engine.cache.block_pool import BlockPool
from whimbrel.engine.cache.sizing import PoolSize
from whimbrel.engine.sequence import BlockTable, Sequence
from whimbrel.engine.step_inputs import Rows, column
from whimbrel.models.caches import FullSpec, WindowSpec


class Group(ABC):
    """The pool of the layers that have one spec. A sequence's blocks in it are `sequence.tables[index]`."""

    def __init__(self, index: int, size: PoolSize, block_size: int, shares_prefixes: bool) -> None:
        self.index = index
        self.spec = size.spec
        self.peak_blocks = size.peak_blocks
        self.block_size = block_size
        self.shares_prefixes = shares_prefixes
        self.pool = BlockPool(size.num_blocks)

    @abstractmethod
    def longest_hit(self, hashes: list[bytes], first: int, last: int, cached: Container[bytes]) -> int:
        """The most blocks, from `first` to `last`, after which a sequence that has `first` of them could go on."""

    @abstractmethod
    def adopt(self, sequence: Sequence, first: int, end: int) -> None:
        """Take over a hit that ends at block `end`."""

    @abstractmethod
    def num_lacking(self, sequence: Sequence) -> int:
        """The most blocks that its present tokens will need beyond those that it holds."""

    @abstractmethod
    def can_grow(self, sequence: Sequence, num_tokens: int) -> bool: ...

    @abstractmethod
    def grow(self, sequence: Sequence, num_tokens: int) -> None:
        """Hold what a step needs that computes up to `num_tokens`. A decode asks only once a block."""

    @abstractmethod
    def publish_planned(self, sequence: Sequence, num_tokens: int) -> None:
        """The step that is being planned computes up to `num_tokens`. Others in it may read what is published now."""

    @abstractmethod
    def publish_computed(self, sequence: Sequence) -> None:
        """A step has taken `num_computed_tokens` past the end of a block, and no guess is left in what it covers."""

    @abstractmethod
    def step_inputs(self, rows: Rows) -> dict[str, np.ndarray]:
        """By the spec's `input_names`."""

    @abstractmethod
    def blocks_for_hit(self, sequence: Sequence, first: int, end: int) -> Iterable[tuple[int, bytes]]:
        """The places and hashes of what a sequence that has `first` blocks would read, to go on from block `end`."""

    @abstractmethod
    def blocks_to_save(self, sequence: Sequence, first: int, end: int) -> Iterable[tuple[int, bytes]]:
        """Likewise, of what its blocks from `first` to `end` have put here that is worth keeping on disk."""

    def publish_loaded(self, sequence: Sequence, index: int, block: int, block_hash: bytes) -> None:
        """One of `blocks_for_hit` has been read into `block`."""
        self.pool.publish(block, block_hash)

    def can_hold(self, sequences: list[Sequence]) -> bool:
        """Of one that is to be admitted, and the prompts that are under way."""
        return sum(map(self.num_lacking, sequences)) <= self.pool.num_free

    def free(self, sequence: Sequence) -> None:
        table = sequence.tables[self.index]
        self._release(table, len(table.ids))
        sequence.tables[self.index] = BlockTable()

    def _tables(self, rows: Rows) -> tuple[list["array[int]"], np.ndarray, list[int]]:
        """Each sequence's block ids, all of them end to end, and for each row where its own begin."""
        index = self.index
        tables = [sequence.tables[index].ids for sequence in rows.sequences]
        offsets = list(accumulate(map(len, tables[:-1]), initial=0))
        table = np.frombuffer(bytearray().join(tables), np.int32).reshape(-1, 1)
        return tables, table, rows.per_row(offsets)

    def _release(self, table: BlockTable, end: int) -> None:
        # Last block first: it is evicted first, and a prefix is of use without its tail but not the other way round.
        for block in reversed(table.ids[table.first_held : end]):
            self.pool.release(block)
        table.first_held = max(table.first_held, end)

    def _num_blocks(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)


def common_hit(sequence: Sequence, groups: list[tuple[Group, Container[bytes]]]) -> int:
    """In blocks, if each group has these hashes. One may lower the end to where another cannot go on from, so they are
    asked until all agree."""
    if not groups:
        return 0
    block_size = groups[0][0].block_size
    first, end = sequence.num_computed_tokens // block_size, sequence.first_wanted_slot // block_size
    while end > first:
        offered = end
        for group, cached in groups:
            end = group.longest_hit(sequence.block_hashes, first, end, cached)
        if end == offered:
            return end
    return first


class FullGroup(Group):
    """Keys and values of every token."""

    spec: FullSpec | WindowSpec
    on_publish: Callable[[Sequence, int], None] | None = None  # is given the block's place in the sequence

    def longest_hit(self, hashes: list[bytes], first: int, last: int, cached: Container[bytes]) -> int:
        return next((index for index in range(first, last) if hashes[index] not in cached), last)

    def adopt(self, sequence: Sequence, first: int, end: int) -> None:
        table = sequence.tables[self.index]
        for block in table.ids[first:]:
            self.pool.release(block)
        del table.ids[first:]
        first_seen = self._first_block_seen(end * self.block_size)
        self._release(table, min(first_seen, first))
        if first_seen > first:
            table.ids.extend([0] * (first_seen - first))
            table.first_held = first_seen
        table.ids.extend(map(self.pool.acquire, sequence.block_hashes[len(table.ids) : end]))
        table.num_published = end

    def num_lacking(self, sequence: Sequence) -> int:
        table = sequence.tables[self.index]
        needed = min(self._num_blocks(len(sequence.token_ids)), table.first_held + self.peak_blocks)
        return max(needed - len(table.ids), 0)

    def can_grow(self, sequence: Sequence, num_tokens: int) -> bool:
        return self._num_blocks(num_tokens) - len(sequence.tables[self.index].ids) <= self.pool.num_free

    def grow(self, sequence: Sequence, num_tokens: int) -> None:
        ids = sequence.tables[self.index].ids
        ids.extend([self.pool.allocate() for _ in range(self._num_blocks(num_tokens) - len(ids))])

    def publish_planned(self, sequence: Sequence, num_tokens: int) -> None:
        """A layer writes all of a step's keys before it reads any, so requests that arrive together compute their
        common prefix once."""
        if not self.shares_prefixes:
            return
        table = sequence.tables[self.index]
        for index in range(table.num_published, num_tokens // self.block_size):
            self._publish(sequence, index, table.ids[index])
            table.num_published = index + 1

    def publish_computed(self, sequence: Sequence) -> None:
        self.publish_planned(sequence, sequence.num_computed_tokens)

    def step_inputs(self, rows: Rows) -> dict[str, np.ndarray]:
        tables, table, offsets = self._tables(rows)
        size = self.block_size
        pairs = zip(rows.per_row(tables), rows.slots, strict=True)
        slots = [ids[slot // size] * size + slot % size for ids, slot in pairs]
        return {"slots": column(slots), "table": table, "key_ranges": _key_ranges(offsets, *self._seen_by(rows))}

    def blocks_for_hit(self, sequence: Sequence, first: int, end: int) -> Iterable[tuple[int, bytes]]:
        return self.blocks_to_save(sequence, max(first, self._first_block_seen(end * self.block_size)), end)

    def blocks_to_save(self, sequence: Sequence, first: int, end: int) -> Iterable[tuple[int, bytes]]:
        return enumerate(sequence.block_hashes[first:end], first)

    def publish_loaded(self, sequence: Sequence, index: int, block: int, block_hash: bytes) -> None:
        self._publish(sequence, index, block)

    def _publish(self, sequence: Sequence, index: int, block: int) -> None:
        block_hash = sequence.block_hashes[index]
        if not self.pool.publish(block, block_hash):
            self.pool.replace_unheld(block, block_hash)
        elif self.on_publish:
            self.on_publish(sequence, index)

    def _seen_by(self, rows: Rows) -> tuple[list[int], list[int]]:
        """For each row, the first token that it sees and the one after the last."""
        ends = [slot + 1 for slot in rows.slots]
        for first_row, chunk in rows.placed_chunks() if self.spec.sees_spans else ():
            for start, end in chunk.sequence.request.prompt.spans_in(chunk.start, chunk.end):
                for slot in range(max(start, chunk.start), end):
                    ends[first_row + slot - chunk.start] = end
        return [0] * len(rows.slots), ends

    def _first_block_seen(self, slot: int) -> int:
        return 0


class WindowGroup(FullGroup):
    """Keys and values of the tokens that are still in sight."""

    spec: WindowSpec

    def longest_hit(self, hashes: list[bytes], first: int, last: int, cached: Container[bytes]) -> int:
        end = index = last
        while index > max(first, self._first_block_seen(end * self.block_size)):
            index -= 1
            if hashes[index] not in cached:
                end = index  # any end between would see this block too
        return end

    def can_grow(self, sequence: Sequence, num_tokens: int) -> bool:
        self._slide(sequence)
        return super().can_grow(sequence, num_tokens)

    def publish_computed(self, sequence: Sequence) -> None:
        super().publish_computed(sequence)
        self._slide(sequence)

    def _slide(self, sequence: Sequence) -> None:
        """Let go of the blocks that no later token will see."""
        self._release(sequence.tables[self.index], self._first_block_seen(sequence.num_computed_tokens))

    def _seen_by(self, rows: Rows) -> tuple[list[int], list[int]]:
        _, ends = super()._seen_by(rows)
        return list(map(self.spec.first_seen, rows.slots)), ends

    def _first_block_seen(self, slot: int) -> int:
        return self.spec.first_seen(slot) // self.block_size


class MediaWrite(NamedTuple):
    """An item's rows must be written to these blocks before the step reads them."""

    sequence: Sequence
    item: MediaItem
    block_ids: list[int]


class CrossGroup(Group):
    """Keys and values of the one media item that a sequence's next tokens attend to."""

    def __init__(self, index: int, size: PoolSize, block_size: int, shares_prefixes: bool) -> None:
        super().__init__(index, size, block_size, shares_prefixes)
        self.writes: list[MediaWrite] = []  # that the planned step must begin with

    @staticmethod
    def attended_item(sequence: Sequence) -> MediaItem | None:
        begun = sequence.request.prompt.media_in(0, sequence.num_computed_tokens + 1)
        return begun[-1] if begun else None

    def holds(self, sequence: Sequence, item: MediaItem) -> bool:
        """Whether the sequence can attend to the item without its encoding."""
        if sequence.tables[self.index].item == item:
            return True
        return all(block_hash in self.pool.block_of for block_hash in self._hashes(sequence, item))

    def longest_hit(self, hashes: list[bytes], first: int, last: int, cached: Container[bytes]) -> int:
        return last  # an item's rows can be written again from its encoding

    def adopt(self, sequence: Sequence, first: int, end: int) -> None:
        """`grow` turns to the item that it then attends to."""

    def num_lacking(self, sequence: Sequence) -> int:
        table = sequence.tables[self.index]
        coming = (item for item in sequence.request.prompt.media if not table.item or item.start > table.item.start)
        needed = self._num_blocks(max((item.num_rows for item in coming), default=0))
        return max(needed - len(table.ids), 0)

    def can_grow(self, sequence: Sequence, num_tokens: int) -> bool:
        item = self.attended_item(sequence)
        if item is None or self.holds(sequence, item):
            return True
        num_own = sum(self.pool.ref_counts[block] == 1 for block in sequence.tables[self.index].ids)
        return self._num_blocks(item.num_rows) <= self.pool.num_free + num_own

    def grow(self, sequence: Sequence, num_tokens: int) -> None:
        item = self.attended_item(sequence)
        if item is None or sequence.tables[self.index].item == item:
            return
        self.free(sequence)
        table, hashes = sequence.tables[self.index], self._hashes(sequence, item)
        if self.holds(sequence, item):
            table.ids.extend(map(self.pool.acquire, hashes))
        else:
            table.ids.extend([self.pool.allocate() for _ in hashes])
            self.writes.append(MediaWrite(sequence, item, list(table.ids)))
            if self.shares_prefixes:
                for block, block_hash in zip(table.ids, hashes, strict=True):
                    self.pool.publish(block, block_hash)
        table.item = item

    def publish_planned(self, sequence: Sequence, num_tokens: int) -> None:
        """An item's blocks were published by `grow`."""

    def publish_computed(self, sequence: Sequence) -> None:
        """Tokens add nothing to this group."""

    def step_inputs(self, rows: Rows) -> dict[str, np.ndarray]:
        _, table, offsets = self._tables(rows)
        items = [sequence.tables[self.index].item for sequence in rows.sequences]
        ends = rows.per_row([item.num_rows if item else 0 for item in items])
        return {"slots": column([]), "table": table, "key_ranges": _key_ranges(offsets, [0] * len(ends), ends)}

    def blocks_for_hit(self, sequence: Sequence, first: int, end: int) -> Iterable[tuple[int, bytes]]:
        """They spare the tower."""
        prompt = sequence.request.prompt
        attended = prompt.media_in(0, end * self.block_size + 1)[-1:]
        items = prompt.media_in(attended[0].start if attended else 0, len(sequence.token_ids))
        return self._placed_hashes(sequence, items)

    def blocks_to_save(self, sequence: Sequence, first: int, end: int) -> Iterable[tuple[int, bytes]]:
        items = sequence.request.prompt.media_in(first * self.block_size, end * self.block_size)
        return self._placed_hashes(sequence, items)

    def _placed_hashes(self, sequence: Sequence, items: Iterable[MediaItem]) -> Iterable[tuple[int, bytes]]:
        return [(item.start // self.block_size, each) for item in items for each in self._hashes(sequence, item)]

    def _hashes(self, sequence: Sequence, item: MediaItem) -> list[bytes]:
        stem = root_hash(sequence.request) + item.digest.encode()
        return [hash_bytes(stem, index.to_bytes(4)) for index in range(self._num_blocks(item.num_rows))]


def _key_ranges(offsets: list[int], firsts: list[int], ends: list[int]) -> np.ndarray:
    values = [0] * (3 * len(offsets))
    values[0::3], values[1::3], values[2::3] = offsets, firsts, ends
    return column(values, 3)
