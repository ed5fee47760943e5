"""The blocks of one cache group: who holds them, what they are named, and which goes first."""

from collections import OrderedDict
from collections.abc import Callable


class BlockPool:
    def __init__(self, num_blocks: int, on_evict: Callable[[bytes], None] = lambda name: None) -> None:
        self.num_blocks = num_blocks
        self.on_evict = on_evict
        self.holders: dict[int, int] = {}
        self.block_of: dict[bytes, int] = {}
        self.name_of: dict[int, bytes] = {}
        self.evictable: OrderedDict[int, None] = OrderedDict()  # named, held by nobody; least recently used first
        self.blank: list[int] = []
        self.num_touched = 0  # blocks past this have never been written, and so cost no memory

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self.holders)

    def allocate(self) -> int:
        if self.blank:
            block = self.blank.pop()
        elif self.num_touched < self.num_blocks:
            block, self.num_touched = self.num_touched, self.num_touched + 1
        else:
            block, _ = self.evictable.popitem(last=False)
            name = self.name_of.pop(block)
            del self.block_of[name]
            self.on_evict(name)
        self.holders[block] = 1
        return block

    def share(self, name: bytes) -> int:
        block = self.block_of[name]
        self.evictable.pop(block, None)
        self.holders[block] = self.holders.get(block, 0) + 1
        return block

    def release(self, block: int) -> None:
        self.holders[block] -= 1
        if not self.holders[block]:
            del self.holders[block]
            if block in self.name_of:
                self.evictable[block] = None
            else:
                self.blank.append(block)

    def publish(self, block: int, name: bytes) -> bool:
        """Let others find a full block. False if another block already has the same content."""
        if name in self.block_of:
            return False
        self.block_of[name], self.name_of[block] = block, name
        return True
