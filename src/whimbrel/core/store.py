"""Whimbrel's folder on disk, and the names of checkpoints in it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import xxhash

_READ_BYTES = 2**20


def cache_folder() -> Path:
    if chosen := os.environ.get("WHIMBREL_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "whimbrel"


def content_digest(files: Sequence[Path]) -> str:
    """Name files by their bytes, wherever they lie."""
    return xxhash.xxh3_128_hexdigest("".join(_remembered_digest(file.resolve()) for file in files).encode())


def file_digest(file: Path, start: int = 0) -> str:
    digest, buffer = xxhash.xxh3_128(), memoryview(bytearray(_READ_BYTES))
    with file.open("rb", buffering=0) as stream:
        stream.seek(start)
        while count := stream.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()


def _remembered_digest(file: Path) -> str:
    """A file is hashed once, and again when its size or times change."""
    facts = file.stat()
    stamp = f"{facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns} "
    note = cache_folder() / "digests" / xxhash.xxh3_128_hexdigest(os.fsencode(file))
    with suppress(OSError, ValueError):
        if (text := note.read_text()).startswith(stamp) and len(text) == len(stamp) + 32:
            return text.removeprefix(stamp)
    digest = file_digest(file)
    with suppress(OSError):  # without the note, the next start hashes again
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(stamp + digest)
    return digest
