"""Large mappings, whose pages cost nothing until they are touched."""

import mmap
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from whimbrel.core.errors import StartupError

_PIECE_BYTES = 2**26
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def fresh_memory(num_bytes: int) -> np.ndarray:
    try:
        if sys.platform == "win32":
            return _with_huge_pages(mmap.mmap(-1, num_bytes))
        return _with_huge_pages(mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE))
    except (OSError, OverflowError) as error:
        raise StartupError(
            f"{num_bytes / 2**30:.1f} GiB cannot be reserved ({error}); lower --kv-cache-memory."
        ) from None


class MappedFile:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as stream:
            self._mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        self.bytes = _with_huge_pages(self._mapping)

    def pieces(self, start: int) -> Iterator[np.ndarray]:
        """Read through the mapping, which lets the kernel use huge pages if it has any. Nothing stays mapped."""
        for first in range(start, len(self.bytes), _PIECE_BYTES):
            yield self.bytes[first : first + _PIECE_BYTES]
            self.let_go(0)

    def let_go(self, start: int) -> None:
        """Unmap the pages from `start` on. The next read fetches them from the system's cache, or from the disk."""
        if sys.platform != "win32":
            self._mapping.madvise(mmap.MADV_DONTNEED, start - start % mmap.PAGESIZE)


def _with_huge_pages(mapping: mmap.mmap) -> np.ndarray:
    with suppress(AttributeError, OSError):  # advice that only some kernels take
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)
