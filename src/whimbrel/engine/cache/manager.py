"""Which blocks each sequence holds in each cache group, and what it can take over from others."""

from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from whimbrel.core.events import BlockRemoved, BlockStored, CacheEvent
from whimbrel.core.hashing import block_hashes, hash_bytes, root_hash
from whimbrel.core.request import AdapterUse, MediaItem
from whimbrel.engine.cache.block_pool import BlockPool
from whimbrel.engine.cache.sizing import PoolSize
from whimbrel.engine.sequence import BlockTable, Sequence
from whimbrel.models.batch import CacheSpec


class MediaWrite(NamedTuple):
    """An item's rows must be written to these blocks before the step reads them."""

    group: int
    item: MediaItem
    block_ids: list[int]
    adapters: tuple[AdapterUse, ...]


class KVCacheManager:
    def __init__(self, sizes: list[PoolSize], block_size: int, shares_prefixes: bool, events: list[CacheEvent]) -> None:
        self.sizes, self.block_size, self.shares_prefixes, self.events = sizes, block_size, shares_prefixes, events
        self.token_groups = [index for index, size in enumerate(sizes) if size.kind.keeps != "media"]
        self.media_groups = [index for index, size in enumerate(sizes) if size.kind.keeps == "media"]
        self.pools = [BlockPool(size.num_blocks) for size in sizes]
        self.num_releases = 0  # while it stands still, no block comes free
        # Routers hear of one group: the one whose blocks last longest.
        self.announced_group = max(self.token_groups, key=lambda group: sizes[group].kind.keeps == "everything")
        self.pools[self.announced_group].on_evict = lambda name: events.append(BlockRemoved(name))

    @property
    def usage(self) -> float:
        return max(1 - pool.num_free / pool.num_blocks for pool in self.pools)

    def has_room_for(self, sequences: list[Sequence]) -> bool:
        """Whether all their present tokens and media would fit. Starting without that only invites a preemption."""
        return all(
            sum(self._num_lacking(sequence, group) for sequence in sequences) <= pool.num_free
            for group, pool in enumerate(self.pools)
        )

    def num_uncached_tokens(self, sequence: Sequence) -> int:
        """A quick estimate for a sequence that has not started, by one group alone."""
        hits = takewhile(self.pools[self.announced_group].block_of.__contains__, self._names(sequence))
        return len(sequence.token_ids) - min(len(list(hits)) * self.block_size, sequence.first_wanted_slot)

    def skip_cached(self, sequence: Sequence) -> int:
        """Move past the tokens that are cached in every group, as far as each looks back. Returns their number."""
        first, last = sequence.num_computed_tokens // self.block_size, sequence.first_wanted_slot // self.block_size
        if not self.shares_prefixes or first >= last:
            return 0
        names = self._names(sequence)
        end = self._longest_hit(names, first, last)
        if end == first:
            return 0
        for group in self.token_groups:
            table, pool = sequence.tables[group], self.pools[group]
            for block in table.ids[first:]:
                pool.release(block)
            del table.ids[first:]
            start = max(first, self._first_block(self.sizes[group].kind, end * self.block_size))
            if start > first:
                self._release(table, pool, first)
                table.ids.extend([0] * (start - first))
                table.first_held = start
            table.ids.extend(pool.share(name) for name in names[start:end])
        num_skipped = end * self.block_size - sequence.num_computed_tokens
        sequence.num_computed_tokens, sequence.num_published_blocks = end * self.block_size, end
        self.slide(sequence)
        return num_skipped

    def grow(self, sequence: Sequence, num_tokens: int) -> bool:
        """Make room for the first `num_tokens` tokens in every group, or in none."""
        needed = self._num_blocks(num_tokens)
        if any(needed - len(sequence.tables[g].ids) > self.pools[g].num_free for g in self.token_groups):
            return False
        for group in self.token_groups:
            ids = sequence.tables[group].ids
            ids.extend([self.pools[group].allocate() for _ in range(needed - len(ids))])
        return True

    def holds_media(self, sequence: Sequence, item: MediaItem) -> bool:
        """Whether cross-attention can see the item without its encoding."""
        return all(
            sequence.tables[group].item == item
            or all(name in self.pools[group].block_of for name in self._media_names(sequence, item))
            for group in self.media_groups
        )

    def hold_media(self, sequence: Sequence, item: MediaItem, writes: list[MediaWrite]) -> bool:
        """Hold the item's rows for cross-attention, in place of the item before. False if there is no room."""
        for group in self.media_groups:
            table, pool = sequence.tables[group], self.pools[group]
            if table.item == item:
                continue
            self._release(table, pool, len(table.ids))
            table = sequence.tables[group] = BlockTable()
            names = list(self._media_names(sequence, item))
            if all(name in pool.block_of for name in names):
                table.ids.extend(pool.share(name) for name in names)
            elif len(names) > pool.num_free:
                return False
            else:
                table.ids.extend([pool.allocate() for _ in names])
                writes.append(MediaWrite(group, item, list(table.ids), sequence.request.adapters))
                for block, name in zip(table.ids, names, strict=True) if self.shares_prefixes else ():
                    pool.publish(block, name)
            table.item = item
        return True

    def publish(self, sequence: Sequence, num_tokens: int) -> None:
        """Name the full blocks among the first `num_tokens`.

        This may run before the step that fills them: a layer writes all of a step's keys before it reads any.
        So requests that arrive together compute their common prefix once.
        """
        if not self.shares_prefixes:
            return
        for index in range(sequence.num_published_blocks, num_tokens // self.block_size):
            name = self._names(sequence)[index]
            for group in self.token_groups:
                if self.pools[group].publish(sequence.tables[group].ids[index], name) and group == self.announced_group:
                    self._announce(sequence, index)
            sequence.num_published_blocks = index + 1

    def slide(self, sequence: Sequence) -> None:
        """Let go of the blocks that no later token will see."""
        for group in self.token_groups:
            first_block = self._first_block(self.sizes[group].kind, sequence.num_computed_tokens)
            self._release(sequence.tables[group], self.pools[group], first_block)

    def free(self, sequence: Sequence) -> None:
        for table, pool in zip(sequence.tables, self.pools, strict=True):
            self._release(table, pool, len(table.ids))
        sequence.tables = [BlockTable() for _ in self.pools]
        sequence.num_computed_tokens = sequence.num_published_blocks = 0

    def _num_lacking(self, sequence: Sequence, group: int) -> int:
        table = sequence.tables[group]
        if group in self.media_groups:
            media = sequence.request.prompt.media
            rows = (item.num_rows for item in media if table.item is None or item.start > table.item.start)
            needed = self._num_blocks(max(rows, default=0))
        else:
            needed = min(self._num_blocks(len(sequence.token_ids)) - table.first_held, self.sizes[group].peak_blocks)
        return max(needed - (len(table.ids) - table.first_held), 0)

    def _longest_hit(self, names: list[bytes], first: int, last: int) -> int:
        best, latest_miss = first, dict.fromkeys(self.token_groups, -1)
        for index in range(first, last):
            for group in self.token_groups:
                if names[index] not in self.pools[group].block_of:
                    if self.sizes[group].kind.keeps == "everything":
                        return best
                    latest_miss[group] = index
            slot = (index + 1) * self.block_size
            if all(miss < self._first_block(self.sizes[group].kind, slot) for group, miss in latest_miss.items()):
                best = index + 1
        return best

    def _release(self, table: BlockTable, pool: BlockPool, end: int) -> None:
        # Last block first: it is evicted first, and a prefix is of use without its tail but not the other way round.
        for block in reversed(table.ids[table.first_held : end]):
            pool.release(block)
            self.num_releases += 1
        table.first_held = max(table.first_held, end)

    def _names(self, sequence: Sequence) -> list[bytes]:
        if len(sequence.block_hashes) < len(sequence.token_ids) // self.block_size:
            sequence.block_hashes += block_hashes(
                sequence.request, sequence.token_ids, self.block_size, sequence.block_hashes
            )
        return sequence.block_hashes

    def _media_names(self, sequence: Sequence, item: MediaItem) -> Iterator[bytes]:
        stem = root_hash(sequence.request) + item.digest.encode()
        return (hash_bytes(stem, index.to_bytes(4)) for index in range(self._num_blocks(item.num_rows)))

    def _num_blocks(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def _first_block(self, kind: CacheSpec, slot: int) -> int:
        return kind.first_seen(slot) // self.block_size

    def _announce(self, sequence: Sequence, index: int) -> None:
        start, end = index * self.block_size, (index + 1) * self.block_size
        name, parent = sequence.block_hashes[index], sequence.block_hashes[index - 1] if index else None
        media = sequence.request.prompt.media_in(start, end)
        self.events.append(BlockStored(name, parent, start, sequence.token_ids[start:end].tolist(), media))
