"""The slots of recurrent state. Snapshots are large, so as they age they are thinned out, not dropped in order."""

from collections import OrderedDict, defaultdict

from whimbrel.engine.cache.block_pool import BlockPool


class SnapshotPool(BlockPool):
    """A snapshot of twice the weight is kept twice as long. Age is counted in the snapshots that were published."""

    def __init__(self, num_blocks: int) -> None:
        super().__init__(num_blocks)
        self.weight_of: dict[int, int] = {}  # of the published slots
        self._clock = 0
        # The evictable slots by weight, oldest first, each with the time at which it was released.
        self._released: defaultdict[int, OrderedDict[int, int]] = defaultdict(OrderedDict)

    @property
    def num_to_spare(self) -> int:
        """For what is merely nice to have: every empty slot, or else so many that the better half of snapshots stay."""
        return max(self.num_free - len(self.evictable), self.num_free // 2)

    def has_slot_for(self, weight: int) -> bool:
        """The last free slot is not taken from a heavier snapshot."""
        if self.num_free == 1 and self.evictable:
            return self.weight_of[next(iter(self.evictable))] <= weight
        return self.num_free > 0

    def acquire(self, block_hash: bytes) -> int:
        slot = super().acquire(block_hash)
        self._released[self.weight_of[slot]].pop(slot, None)
        return slot

    def release(self, block: int) -> None:
        super().release(block)
        if block in self.evictable:
            self._released[self.weight_of[block]][block] = self._clock

    def publish(self, block: int, block_hash: bytes, weight: int = 1) -> bool:
        if not super().publish(block, block_hash):
            self.refresh(block_hash, weight)
            return False
        self.weight_of[block] = weight
        self._clock += 1
        return True

    def refresh(self, block_hash: bytes, weight: int = 1) -> None:
        """Make a snapshot young again, and at least this heavy."""
        slot = self.acquire(block_hash)
        self.weight_of[slot] = max(self.weight_of[slot], weight)
        self.release(slot)

    def _next_to_evict(self) -> int:
        def weighted_age(weight: int) -> float:
            released_at = next(iter(self._released[weight].values()))
            return (self._clock + 1 - released_at) / weight

        weight = max((weight for weight, slots in self._released.items() if slots), key=weighted_age)
        slot, _ = self._released[weight].popitem(last=False)
        del self.weight_of[slot]
        return slot
