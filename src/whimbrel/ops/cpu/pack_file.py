"""Keep packed weights in one mapped file, so that a second start skips packing and workers share one copy.

A file is a header of 4,096 bytes (JSON, padded with spaces) and then the entries, each at a multiple of 64 bytes.
Its name is a hash of the checkpoint's content, the layout version and every entry's name, so a file that is stale
is never opened. The header has a digest of the rest, which each start checks.
"""

import json
import logging
import mmap
import shutil
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock, Timeout

from whimbrel.core.errors import StartupError
from whimbrel.ops.cpu.memory import MappedFile, fresh_memory
from whimbrel.ops.cpu.packing import LAYOUT_VERSION, Entry, as_bytes
from whimbrel.ops.interface import Origin
from whimbrel.system.cache_folder import cache_folder
from whimbrel.system.machine import free_memory_bytes

logger = logging.getLogger(__name__)

_HEADER_BYTES = 4096
_LABEL_LENGTH = 300  # JSON may take 12 bytes a character
_SPARE_DISK_BYTES = 2**28  # a cache should not be what fills a disk
_WRITE_BYTES = 2**21  # whole huge pages, which lets the file's cache be made of them


def pack_folder() -> Path:
    return cache_folder() / "packs"


def read_header(path: Path) -> dict[str, object]:
    """Empty if the file is missing or is no pack."""
    with suppress(OSError, ValueError), path.open("rb") as stream:
        if isinstance(header := json.loads(stream.read(_HEADER_BYTES)), dict):
            return header
    return {}


def remove_packs() -> int:
    """Returns the bytes freed. A server that has a pack mapped keeps running, and one being written is left."""
    num_bytes = 0
    for path in [*pack_folder().glob("*.pack"), *pack_folder().glob("*.partial")]:
        with suppress(Timeout, FileNotFoundError), FileLock(path.with_suffix(".lock"), timeout=0):
            num_bytes += path.stat().st_size
            path.unlink()
    return num_bytes


@dataclass(frozen=True)
class Pack:
    num_cached_bytes: int = 0  # what should stay in the system's file cache, which it counts as free
    offloaded: frozenset[Any] = frozenset()  # handles past the memory budget
    let_go: Callable[[], None] = lambda: None  # unmaps those


def attach_entries(entries: Sequence[Entry], origin: Origin | None) -> Pack:
    """Give every entry's handle its bytes."""
    offsets = list(accumulate((_aligned(entry.handle.num_bytes) for entry in entries), initial=0))
    num_bytes, num_free = offsets[-1], free_memory_bytes()
    budget = num_bytes if origin is None or origin.max_resident_bytes is None else origin.max_resident_bytes
    file = _mapped_pack(entries, origin, num_bytes) if origin else None
    if file:
        memory = file.bytes[_HEADER_BYTES:]
    elif num_bytes <= (room := min(num_free, budget)):
        memory, end = fresh_memory(num_bytes), 0
        for piece in _pieces(entries):
            memory[end : end + len(piece)] = piece
            end += len(piece)
    else:
        raise StartupError(
            f"The model is too large for memory: its weights take {num_bytes / 2**30:.1f} GiB, and there is room for "
            f"{room / 2**30:.1f}. Use --quantization" + (", or an --offload-dir that can hold them." if origin else ".")
        )
    num_resident = bisect_right(offsets, budget) - 1
    resident_bytes = offsets[num_resident]
    if resident_bytes > num_free:
        logger.warning(
            f"The weights ({num_bytes / 2**30:.1f} GiB) exceed the free memory, so steps will wait for the disk."
        )
    for entry, (start, end) in zip(entries, pairwise(offsets), strict=True):
        entry.handle.attach(memory[start : start + entry.handle.num_bytes])
        if entry.is_streamed and end <= resident_bytes <= num_free:
            memory[start : end : mmap.PAGESIZE].max()  # so that the first request meets no page faults
    if not file:
        return Pack()
    offloaded = frozenset(entry.handle for entry in entries[num_resident:])
    return Pack(resident_bytes, offloaded, partial(file.let_go, _HEADER_BYTES + resident_bytes))


def _mapped_pack(entries: Sequence[Entry], origin: Origin, num_bytes: int) -> MappedFile | None:
    path = _pack_path(entries, origin)
    try:
        _ensure(path, entries, origin, num_bytes)
        return MappedFile(path)
    except OSError as error:
        logger.warning(
            f"Packed weights cannot be kept in {path.parent} ({error}), so each start packs them again. "
            f"{'--offload-dir' if origin.folder else 'WHIMBREL_CACHE_DIR'} chooses another folder."
        )
        return None


def _aligned(num_bytes: int) -> int:
    return -(-num_bytes // 64) * 64


def _pieces(entries: Sequence[Entry]) -> Iterator[np.ndarray]:
    for entry in entries:
        yield from map(as_bytes, entry.pieces())
        yield np.zeros(_aligned(entry.handle.num_bytes) - entry.handle.num_bytes, np.uint8)


def _pack_path(entries: Sequence[Entry], origin: Origin) -> Path:
    facts = "\n".join([origin.content_digest(), str(LAYOUT_VERSION), *(entry.name for entry in entries)])
    return Path(origin.folder or pack_folder(), f"{xxhash.xxh3_128_hexdigest(facts.encode())}.pack")


def _is_whole(path: Path, num_bytes: int) -> bool:
    header = read_header(path)
    if header.get("name") != path.stem or path.stat().st_size != _HEADER_BYTES + num_bytes:
        return False
    digest = xxhash.xxh3_128()
    for piece in MappedFile(path).pieces(_HEADER_BYTES):
        digest.update(piece.data)
    return header.get("digest") == digest.hexdigest()


def _ensure(path: Path, entries: Sequence[Entry], origin: Origin, num_bytes: int) -> None:
    if _is_whole(path, num_bytes):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):  # of workers that start together, one packs and the others wait
        if _is_whole(path, num_bytes):
            return
        if path.exists():
            logger.warning(f"The packed weights in {path} are damaged, and are made again.")
            path.unlink()
        draft = path.with_suffix(".partial")
        draft.unlink(missing_ok=True)
        if (free := shutil.disk_usage(path.parent).free) < (needed := num_bytes + _SPARE_DISK_BYTES):
            raise OSError(f"its disk has {free / 2**20:,.0f} MiB free, and should have {needed / 2**20:,.0f}")
        try:
            _write(
                draft,
                entries,
                {"name": path.stem, "model": origin.label[-_LABEL_LENGTH:], "precision": origin.precision},
            )
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _write(path: Path, entries: Sequence[Entry], header: dict[str, object]) -> None:
    """Not through a mapping, where a full disk would be a SIGBUS in place of an error."""
    digest, pending = xxhash.xxh3_128(), bytearray(_HEADER_BYTES)
    with path.open("wb") as stream:
        for piece in _pieces(entries):
            digest.update(piece.data)
            pending += piece.data
            whole = len(pending) // _WRITE_BYTES * _WRITE_BYTES
            stream.write(memoryview(pending)[:whole])
            del pending[:whole]
        stream.write(pending)
        stream.seek(0)
        stream.write(
            json.dumps(header | {"layout": LAYOUT_VERSION, "digest": digest.hexdigest()}).encode().ljust(_HEADER_BYTES)
        )
