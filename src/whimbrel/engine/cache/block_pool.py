"""The blocks of one cache group: how many hold each, what its hash is, and which is evicted first."""

from collections import OrderedDict
from collections.abc import Callable


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.on_evict: Callable[[bytes], None] = lambda block_hash: None
        self.ref_counts: dict[int, int] = {}  # of the blocks that someone holds
        self.block_of: dict[bytes, int] = {}
        self.hash_of: dict[int, bytes] = {}
        self.evictable: OrderedDict[int, None] = OrderedDict()  # published, held by nobody; least recently used first
        self.blank: list[int] = []
        self.num_touched = 0  # blocks past this have never been written, and so cost no memory
        self.num_releases = 0

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self.ref_counts)

    def allocate(self) -> int:
        if self.blank:
            block = self.blank.pop()
        elif self.num_touched < self.num_blocks:
            block = self.num_touched
            self.num_touched += 1
        else:
            block = self._next_to_evict()
            del self.evictable[block]
            block_hash = self.hash_of.pop(block)
            del self.block_of[block_hash]
            self.on_evict(block_hash)
        self.ref_counts[block] = 1
        return block

    def acquire(self, block_hash: bytes) -> int:
        """Hold a block that has been published."""
        block = self.block_of[block_hash]
        self.evictable.pop(block, None)
        self.ref_counts[block] = self.ref_counts.get(block, 0) + 1
        return block

    def release(self, block: int) -> None:
        self.num_releases += 1
        self.ref_counts[block] -= 1
        if not self.ref_counts[block]:
            del self.ref_counts[block]
            if block in self.hash_of:
                self.evictable[block] = None
            else:
                self.blank.append(block)

    def publish(self, block: int, block_hash: bytes) -> bool:
        """Let others find a full block. False if a block with the same content can be found already."""
        if block_hash in self.block_of:
            return False
        self.block_of[block_hash] = block
        self.hash_of[block] = block_hash
        return True

    def replace_unheld(self, block: int, block_hash: bytes) -> None:
        """Let `block` stand for one with its content that nobody holds, and that would be evicted before the blocks
        that follow this one."""
        old = self.block_of[block_hash]
        if old in self.evictable:
            del self.evictable[old], self.hash_of[old]
            self.blank.append(old)
            self.block_of[block_hash] = block
            self.hash_of[block] = block_hash

    def _next_to_evict(self) -> int:
        return next(iter(self.evictable))
