"""Large mappings, whose pages cost nothing until they are touched."""

import ctypes
import mmap
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import IO

import numpy as np

from whimbrel.core.errors import StartupError

HUGE_PAGE_BYTES = 2**21
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_MADV_POPULATE_WRITE = 23  # from Linux 5.14


def fresh_memory(num_bytes: int) -> np.ndarray:
    try:
        return _with_huge_pages(mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE))
    except (OSError, OverflowError) as error:
        raise StartupError(
            f"{num_bytes / 2**30:.1f} GiB cannot be reserved ({error}); lower --kv-cache-memory."
        ) from None


class MappedFile:
    def __init__(self, stream: IO[bytes]) -> None:
        """The mapping keeps the file open, and so keeps a flock that was taken on `stream`."""
        self._mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        self.bytes = _with_huge_pages(self._mapping)

    def let_go(self, start: int) -> None:
        """Unmap the pages from `start` on. The next read fetches them from the system's cache, or from the disk."""
        self._mapping.madvise(mmap.MADV_DONTNEED, start - start % mmap.PAGESIZE)


def touch_pages(regions: Iterable[np.ndarray]) -> None:
    """Read a byte of each page. numpy gives up the GIL meanwhile, which `mmap.madvise` would not."""
    for region in regions:
        region[:: mmap.PAGESIZE].max(initial=0)


def populate(region: np.ndarray) -> None:
    """Have the system back the start of `fresh_memory` with pages. No byte changes, so others may be writing there."""
    if sys.platform != "linux":
        return
    madvise = ctypes.CDLL(None).madvise  # which, unlike mmap's, gives up the GIL
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    for start in range(0, len(region), HUGE_PAGE_BYTES):  # in pieces, since each call holds up every mmap
        madvise(region.ctypes.data + start, min(HUGE_PAGE_BYTES, len(region) - start), _MADV_POPULATE_WRITE)


def _with_huge_pages(mapping: mmap.mmap) -> np.ndarray:
    with suppress(AttributeError, OSError):  # advice that only some kernels take
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)
