"""What the towers have put out, by `Sequence.encoding_key`. It never looks inside an entry."""

from collections import OrderedDict
from typing import Any

from whimbrel.core.events import CacheEvent, EncodingRemoved, EncodingStored


class EncoderCache:
    def __init__(self, capacity_bytes: int, events: list[CacheEvent]) -> None:
        self.capacity_bytes, self.events = capacity_bytes, events
        self.entries: OrderedDict[str, Any] = OrderedDict()  # least recently used first
        self.num_bytes = 0

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def get(self, key: str) -> Any:
        self.entries.move_to_end(key)
        return self.entries[key]

    def put(self, key: str, rows: Any) -> None:
        self.entries[key] = rows
        self.num_bytes += rows.nbytes
        self.events.append(EncodingStored(key))

    def trim(self, needed: set[str]) -> None:
        """What running requests still need stays, even past the capacity: their contexts bound its size."""
        unneeded = (key for key in self.entries if key not in needed)
        evicted = []
        while self.num_bytes > self.capacity_bytes and (key := next(unneeded, None)) is not None:
            self.num_bytes -= self.entries[key].nbytes
            evicted.append(key)
        for key in evicted:
            del self.entries[key]
            self.events.append(EncodingRemoved(key))
