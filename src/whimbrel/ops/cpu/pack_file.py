"""Keep packed weights in one mapped file, so that a second start skips packing and workers share one copy.

Each entry lies at a multiple of 64 bytes. A pack's name is a hash of the checkpoint's `content_id`, the layout version
and every entry's name, so one that is stale is never opened. `pack_store` tells whether one is damaged.
"""

import json
import logging
import os
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from whimbrel.core.errors import StartupError
from whimbrel.ops.cpu import pack_store
from whimbrel.ops.cpu.memory import HUGE_PAGE_BYTES, MappedFile, fresh_memory, touch_pages
from whimbrel.ops.cpu.numa import local_copies
from whimbrel.ops.cpu.pack_store import HEADER_BYTES
from whimbrel.ops.cpu.packing import LAYOUT_VERSION, Entry, as_bytes
from whimbrel.ops.interface import Origin
from whimbrel.system.cache_folder import chosen_cache_bytes
from whimbrel.system.machine import free_memory_bytes
from whimbrel.system.progress import byte_progress
from whimbrel.system.stamps import file_stamp

logger = logging.getLogger(__name__)

_LABEL_LENGTH = 300  # JSON may take 12 bytes a character
_MAX_WAITING_WRITES = 4
_NUMA_COPY_SHARE = 0.8  # of free memory; KV needs the rest
_MAX_BUFFERS = 1024  # that one writev takes


@dataclass(frozen=True)
class Pack:
    num_cached_bytes: int = 0  # what should stay in the system's file cache, which it counts as free
    offloaded: frozenset[Any] = frozenset()  # handles past the memory budget
    let_go: Callable[[], None] = lambda: None  # unmaps those


def attach_entries(entries: Sequence[Entry], origin: Origin | None, homes: Sequence[frozenset[int]] = ()) -> Pack:
    """Give every entry's handle its bytes. With several NUMA nodes, `homes` has the CPUs of each compute thread."""
    offsets = list(accumulate((_aligned(entry.handle.num_bytes) for entry in entries), initial=0))
    num_bytes, num_free = offsets[-1], free_memory_bytes()
    budget = num_bytes if origin is None or origin.max_resident_bytes is None else origin.max_resident_bytes
    file = _mapped_pack(entries, origin, num_bytes) if origin else None
    if file:
        memory = file.bytes[HEADER_BYTES:]
    elif num_bytes <= (available := min(num_free, budget)):
        memory = _packed_in_memory(entries, num_bytes)
    else:
        advice = "Use --quantization, or an --offload-dir that can hold them." if origin else "Use --quantization."
        raise StartupError(
            f"The model is too large for memory: its weights take {num_bytes / 2**30:.1f} GiB, and there is room for "
            f"{available / 2**30:.1f}. {advice}"
        )
    contents = [memory[start : start + entry.handle.num_bytes] for entry, start in zip(entries, offsets, strict=False)]
    # Tables stay in their file. Without one they are copied too, so that the first copy of everything can go.
    moved = [index for index, entry in enumerate(entries) if entry.is_streamed or not file]
    is_copied = bool(homes) and _spread_over_nodes(contents, moved, homes, num_bytes <= budget)
    for entry, content in zip(entries, contents, strict=True):
        entry.handle.attach(content)
    if not file or is_copied:
        return Pack()
    num_resident = bisect_right(offsets, budget) - 1
    resident_bytes = offsets[num_resident]
    if resident_bytes > num_free:
        logger.warning(
            f"The weights ({num_bytes / 2**30:.1f} GiB) exceed the free memory, so steps will wait for the disk."
        )
    else:
        # The start does not wait for this. It runs ahead of the first request, which then meets few page faults.
        streamed = [contents[index] for index in range(num_resident) if entries[index].is_streamed]
        threading.Thread(target=touch_pages, args=(streamed,), name="touch-pack", daemon=True).start()
    offloaded = frozenset(entry.handle for entry in entries[num_resident:])
    return Pack(resident_bytes, offloaded, partial(file.let_go, HEADER_BYTES + resident_bytes))


def _spread_over_nodes(
    contents: list[np.ndarray], moved: Sequence[int], homes: Sequence[frozenset[int]], is_within_budget: bool
) -> bool:
    """Replaces these contents by copies near the threads that read them, if memory allows."""
    weights = [contents[index] for index in moved]
    if not is_within_budget or sum(map(len, weights)) > _NUMA_COPY_SHARE * free_memory_bytes():
        logger.warning(
            "Memory is too short to copy the weights to the NUMA nodes that read them, so decoding is slower."
        )
        return False
    for index, copy in zip(moved, local_copies(weights, homes), strict=True):
        contents[index] = copy
    return True


def _packed_in_memory(entries: Sequence[Entry], num_bytes: int) -> np.ndarray:
    memory, end = fresh_memory(num_bytes), 0
    with closing(_pieces(entries, num_bytes)) as pieces:
        for piece in pieces:
            memory[end : end + len(piece)] = piece
            end += len(piece)
    return memory


def _mapped_pack(entries: Sequence[Entry], origin: Origin, num_bytes: int) -> MappedFile | None:
    if origin.folder is None and chosen_cache_bytes() == 0:
        return None
    path = _pack_path(entries, origin)
    try:
        if file := _open_if_whole(path, num_bytes):
            return file
        path.parent.mkdir(parents=True, exist_ok=True)
        with pack_store.writer_lock(path):  # of workers that start together, one packs and the others wait
            return _open_if_whole(path, num_bytes) or _create(path, entries, origin, num_bytes)
    except OSError as error:
        logger.warning(
            f"Packed weights cannot be kept in {path.parent} ({error}), so each start packs them again. "
            f"{'--offload-dir' if origin.folder else 'WHIMBREL_CACHE_DIR'} chooses another folder."
        )
        return None


def _pack_path(entries: Sequence[Entry], origin: Origin) -> Path:
    facts = "\n".join([origin.content_id(), str(LAYOUT_VERSION), *(entry.name for entry in entries)])
    return Path(origin.folder or pack_store.pack_folder(), f"{xxhash.xxh3_128_hexdigest(facts.encode())}.pack")


def _open_if_whole(path: Path, num_bytes: int) -> MappedFile | None:
    """What is checked is the open file, so the path may be replaced or removed meanwhile."""
    with suppress(FileNotFoundError), path.open("rb") as stream:
        pack_store.hold(stream)
        if os.fstat(stream.fileno()).st_size == HEADER_BYTES + num_bytes and pack_store.is_whole(path, stream):
            return MappedFile(stream)
    return None


def _create(path: Path, entries: Sequence[Entry], origin: Origin, num_bytes: int) -> MappedFile:
    if path.exists():
        logger.warning(f"The packed weights in {path} are damaged, and are made again.")
        path.unlink()
    draft = path.with_suffix(".partial")
    draft.unlink(missing_ok=True)
    if origin.folder is None:
        pack_store.make_space(HEADER_BYTES + num_bytes)
    else:
        pack_store.check_disk(path.parent, HEADER_BYTES + num_bytes)
    try:
        header = {"name": path.stem, "model": origin.label[-_LABEL_LENGTH:], "precision": origin.precision}
        _write(draft, entries, num_bytes, header)
        if _pack_path(entries, origin) != path:
            raise StartupError(f"The weights of {origin.label} changed while they were being read; start again.")
        with draft.open("rb") as stream:
            pack_store.hold(stream)
            draft.replace(path)
            pack_store.note_whole(path, file_stamp(stream.fileno()))
            return MappedFile(stream)
    finally:
        draft.unlink(missing_ok=True)


def _write(path: Path, entries: Sequence[Entry], num_bytes: int, header: dict[str, str]) -> None:
    """Not through a mapping, where a full disk would be a SIGBUS in place of an error.

    One thread hashes and writes the pieces, without a copy, while this one makes the next.
    """
    digest = xxhash.xxh3_128()
    with path.open("wb", buffering=0) as stream, ThreadPoolExecutor(1) as thread:
        writer = _HugePageWriter(stream.fileno())
        writer.write(memoryview(bytes(HEADER_BYTES)))

        def store(piece: np.ndarray) -> None:
            digest.update(piece.data)
            writer.write(piece.data)

        writes: deque[Future[None]] = deque()
        with closing(_pieces(entries, num_bytes)) as pieces:
            for piece in pieces:
                writes.append(thread.submit(store, piece))
                if len(writes) > _MAX_WAITING_WRITES:
                    writes.popleft().result()
        for write in writes:
            write.result()
        writer.flush()
        facts = {**header, "layout": LAYOUT_VERSION, "digest": digest.hexdigest()}
        os.pwrite(stream.fileno(), json.dumps(facts).encode().ljust(HEADER_BYTES), 0)


class _HugePageWriter:
    """Writes whole huge pages, which lets the file's cache be made of them."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._waiting: list[memoryview] = []
        self._num_waiting_bytes = 0

    def write(self, content: memoryview) -> None:
        self._num_waiting_bytes += len(content)
        if self._num_waiting_bytes < HUGE_PAGE_BYTES:
            self._waiting.append(content)
            return
        self._num_waiting_bytes %= HUGE_PAGE_BYTES
        cut = len(content) - self._num_waiting_bytes
        self._waiting.append(content[:cut])
        self.flush()
        self._waiting.append(content[cut:])

    def flush(self) -> None:
        while self._waiting:
            num_written = os.writev(self._descriptor, self._waiting[:_MAX_BUFFERS])
            while self._waiting and num_written >= len(self._waiting[0]):
                num_written -= len(self._waiting.pop(0))
            if num_written:
                self._waiting[0] = self._waiting[0][num_written:]


def _pieces(entries: Sequence[Entry], num_bytes: int) -> Generator[np.ndarray, None, None]:
    with byte_progress("Packing weights", num_bytes) as advance:
        for entry in entries:
            for piece in map(as_bytes, entry.pieces()):
                yield piece
                advance(len(piece))
            if num_padding := _aligned(entry.handle.num_bytes) - entry.handle.num_bytes:
                yield np.zeros(num_padding, np.uint8)
                advance(num_padding)


def _aligned(num_bytes: int) -> int:
    return -(-num_bytes // 64) * 64
