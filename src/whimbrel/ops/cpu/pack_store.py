"""The packs on disk: which are known to be whole, and which go when the cache is full.

NAME.pack is a header of 4,096 bytes (JSON, padded with spaces) and then the entries. The header has a digest of the
rest. NAME.stamp has the stamp that the pack had when that digest was last known to be right, and its own modification
time is the pack's last use. Its writer holds NAME.lock, and whoever has it mapped holds a shared flock on it.
"""

import fcntl
import json
import logging
import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

import xxhash

from whimbrel.system.cache_folder import cache_folder, chosen_cache_bytes, notes_folder
from whimbrel.system.stamps import file_stamp

logger = logging.getLogger(__name__)

HEADER_BYTES = 4096
_STAMP_VERSION = 1
_READ_BYTES = 2**20
_FLUSH_AFTER_SECONDS = 60  # by then the kernel has written most of it; a process cannot end during an fsync
_DEFAULT_SHARE_OF_DISK = 0.25
_SPARE_DISK_BYTES = 2**28  # a cache should not be what fills a disk


@dataclass(frozen=True, order=True)
class StoredFile:
    last_used: float
    num_bytes: int
    path: Path


def pack_folder() -> Path:
    return cache_folder() / "packs"


def stored_packs() -> list[StoredFile]:
    """The least recently used first."""
    return _stored(pack_folder(), "*.pack")


def read_header(path: Path) -> dict[str, object]:
    """Empty if the file is missing or is no pack."""
    with suppress(OSError), path.open("rb") as stream:
        return _header_of(stream)
    return {}


def cap_bytes() -> int:
    chosen = chosen_cache_bytes()
    if chosen is not None:
        return chosen
    existing = next(folder for folder in (pack_folder(), *pack_folder().parents) if folder.exists())
    return int(shutil.disk_usage(existing).total * _DEFAULT_SHARE_OF_DISK)


@contextmanager
def writer_lock(path: Path, timeout_seconds: float = -1) -> Iterator[None]:
    """Raises TimeoutError."""
    from filelock import FileLock  # slow to import, and a second start has no use for it

    with FileLock(path.with_suffix(".lock"), timeout_seconds):
        yield


def hold(stream: BufferedReader) -> None:
    """Keep a pack from being evicted for as long as it is open or mapped."""
    with suppress(OSError):  # on a file system without locks; a mapping outlives the file's removal anyway
        fcntl.flock(stream, fcntl.LOCK_SH)


def is_whole(path: Path, stream: BufferedReader) -> bool:
    """Reads the pack only if it has changed since it was last found whole. Counts as a use."""
    stamp, record = file_stamp(stream.fileno()), path.with_suffix(".stamp")
    noted = ""
    with suppress(OSError, ValueError):
        noted = record.read_text()
    if noted == _stamp_record(stamp, "on disk"):
        with suppress(OSError):
            os.utime(record)
        return True
    if noted == _stamp_record(stamp, _boot_id()) or matches_digest(path, stream):
        note_whole(path, stamp)
        return True
    return False


def matches_digest(path: Path, stream: BufferedReader) -> bool:
    header = _header_of(stream)
    if header.get("name") != path.stem:
        return False
    digest = xxhash.xxh3_128()
    buffer = memoryview(bytearray(_READ_BYTES))
    while num_bytes := stream.readinto(buffer):
        digest.update(buffer[:num_bytes])
    return header.get("digest") == digest.hexdigest()


def note_whole(path: Path, stamp: str) -> None:
    """A power cut can lose a new file's content and keep its stamp.

    So the record holds only for this boot, until the pack has reached the disk, which no start waits for.
    """
    record = path.with_suffix(".stamp")

    def flush() -> None:
        with suppress(OSError), path.open("rb") as stream:
            os.fsync(stream)
            if file_stamp(stream.fileno()) == stamp:
                _replace_text(record, _stamp_record(stamp, "on disk"))

    with suppress(OSError):  # in a read-only folder, each start reads the pack
        _replace_text(record, _stamp_record(stamp, _boot_id()))
        timer = threading.Timer(path.stat().st_mtime + _FLUSH_AFTER_SECONDS - time.time(), flush)
        timer.daemon = True
        timer.start()


def make_space(num_bytes: int) -> None:
    """Evict the least recently used, until a new pack fits under the cap and on the disk. Raises OSError.

    The default cap gives way to the packs that are in use. A cap that the user has set does not.
    """
    for draft in pack_folder().glob("*.partial"):  # of a start that was killed
        remove_unless_written(draft)
    files = sorted([*stored_packs(), *_stored(notes_folder(), "*")])
    num_stored = sum(file.num_bytes for file in [*files, *_stored(pack_folder(), "*.partial")])
    unused = [file for file in files if not is_held(file.path)]
    num_removable = sum(file.num_bytes for file in unused)
    over_cap = num_stored + num_bytes - cap_bytes()
    if over_cap > num_removable and chosen_cache_bytes() is not None:
        raise OSError(f"its {_mib(num_bytes)} do not fit under WHIMBREL_CACHE_SIZE, which is {_mib(cap_bytes())}")
    check_disk(pack_folder(), num_bytes, num_removable)
    excess = max(over_cap, num_bytes + _SPARE_DISK_BYTES - shutil.disk_usage(pack_folder()).free)
    for file in sorted(unused, key=lambda file: file.path.suffix != ".pack"):  # notes are small, and name the packs
        if excess <= 0:
            break
        if file.path.suffix == ".pack":
            logger.info(f"The packed weights of {read_header(file.path).get('model')} make way for these.")
        _remove(file.path)
        excess -= file.num_bytes


def check_disk(folder: Path, num_bytes: int, num_removable_bytes: int = 0) -> None:
    free, needed = shutil.disk_usage(folder).free, num_bytes + _SPARE_DISK_BYTES
    if free + num_removable_bytes < needed:
        raise OSError(f"its disk has {_mib(free)} free, and should have {_mib(needed)}")


def remove_packs() -> int:
    """Returns the bytes freed. A server that has a pack mapped keeps running, and one being written is left."""
    return sum(map(remove_unless_written, [*pack_folder().glob("*.pack"), *pack_folder().glob("*.partial")]))


def remove_if_damaged(path: Path) -> bool:
    """Reads all of the pack, whatever its stamp says."""
    with path.open("rb") as stream:
        is_damaged = not matches_digest(path, stream)
    if is_damaged:
        _remove(path)
    return is_damaged


def _stored(folder: Path, pattern: str) -> list[StoredFile]:
    files = []
    for path in folder.glob(pattern):
        with suppress(FileNotFoundError):
            facts, record = path.stat(), path.with_suffix(".stamp")
            last_used = record.stat().st_mtime if record.exists() else facts.st_mtime
            files.append(StoredFile(last_used, facts.st_size, path))
    return sorted(files)


def _header_of(stream: BufferedReader) -> dict[str, object]:
    stream.seek(0)
    with suppress(ValueError, RecursionError):
        if isinstance(header := json.loads(stream.read(HEADER_BYTES)), dict):
            return header
    return {}


def is_held(path: Path) -> bool:
    try:
        with path.open("rb") as stream:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    path.with_suffix(".stamp").unlink(missing_ok=True)


def remove_unless_written(path: Path) -> int:
    with suppress(TimeoutError, FileNotFoundError), writer_lock(path, timeout_seconds=0):
        num_bytes = path.stat().st_size
        _remove(path)
        return num_bytes
    return 0


def _stamp_record(stamp: str, holds_for: str) -> str:
    return f"{_STAMP_VERSION}\n{stamp}\n{holds_for}\n"


def _replace_text(path: Path, text: str) -> None:
    """Workers that start together must not read half a record, which would cost each a reading of the pack."""
    draft = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
    try:
        draft.write_text(text)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _boot_id() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"process {os.getpid()}"


def _mib(num_bytes: int) -> str:
    return f"{num_bytes / 2**20:,.0f} MiB"
