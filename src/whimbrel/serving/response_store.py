"""Finished replies that later requests may read or go on from. They are kept in memory alone."""

from dataclasses import dataclass

_ENTRY_BYTES = 512  # its key and its objects


@dataclass(frozen=True)
class StoredResponse:
    reply: bytes  # as JSON
    # The conversation that it ends, as JSON lists. It shares them with earlier entries, and outlives those.
    history: tuple[bytes, ...]

    @property
    def num_bytes(self) -> int:
        return _ENTRY_BYTES + len(self.reply) + sum(map(len, self.history))


class ResponseStore:
    """The oldest entries give way. Any thread may `get`; the rest is for the event loop."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: dict[str, StoredResponse] = {}
        self._num_bytes = 0

    def add(self, response_id: str, entry: StoredResponse) -> bool:
        """False if it is larger than the whole store."""
        if entry.num_bytes > self._max_bytes:
            return False
        self._entries[response_id] = entry
        self._num_bytes += entry.num_bytes
        while self._num_bytes > self._max_bytes:
            self.remove(next(iter(self._entries)))
        return True

    def get(self, response_id: str) -> StoredResponse | None:
        return self._entries.get(response_id)

    def remove(self, response_id: str) -> None:
        self._num_bytes -= self._entries.pop(response_id).num_bytes
