"""What the towers have put out, by digest. It never looks inside an entry."""

from collections import OrderedDict
from typing import Any

from whimbrel.core.events import CacheEvent, EncodingRemoved, EncodingStored


class EncoderCache:
    def __init__(self, capacity_bytes: int, events: list[CacheEvent]) -> None:
        self.capacity_bytes, self.events = capacity_bytes, events
        self.entries: OrderedDict[str, Any] = OrderedDict()  # least recently used first
        self.num_bytes = 0

    def __contains__(self, digest: str) -> bool:
        return digest in self.entries

    def get(self, digest: str) -> Any:
        self.entries.move_to_end(digest)
        return self.entries[digest]

    def put(self, digest: str, rows: Any) -> None:
        self.entries[digest] = rows
        self.num_bytes += rows.nbytes
        self.events.append(EncodingStored(digest))

    def trim(self, needed: set[str]) -> None:
        """What running requests still need stays, even past the capacity: their contexts bound its size."""
        unneeded = (digest for digest in self.entries if digest not in needed)
        evicted = []
        while self.num_bytes > self.capacity_bytes and (digest := next(unneeded, None)) is not None:
            self.num_bytes -= self.entries[digest].nbytes
            evicted.append(digest)
        for digest in evicted:
            del self.entries[digest]
            self.events.append(EncodingRemoved(digest))
