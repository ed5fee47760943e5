"""Whimbrel's folder on disk. Everything in it can be made again, so a damaged file is only a slower start."""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import xxhash


def cache_folder() -> Path:
    if chosen := os.environ.get("WHIMBREL_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "whimbrel"


def notes_folder() -> Path:
    return cache_folder() / "notes"


def disk_cached(question: str, answer: Callable[[], bytes]) -> bytes:
    """Keep a slow answer on disk. The question must name everything that the answer depends on."""
    note = notes_folder() / xxhash.xxh3_128_hexdigest(os.fsencode(question))
    with suppress(OSError):
        checksum, _, content = note.read_bytes().partition(b"\n")
        if checksum == xxhash.xxh3_128_hexdigest(content).encode():
            return content
    content = answer()
    with suppress(OSError):  # without the note, or with half of it, the next start asks again
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_bytes(xxhash.xxh3_128_hexdigest(content).encode() + b"\n" + content)
    return content


def content_digest(files: Sequence[Path]) -> str:
    """Name files by their bytes, wherever they lie."""
    return xxhash.xxh3_128_hexdigest(b"".join(_cached_digest(file.resolve()) for file in files))


def file_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


def _cached_digest(file: Path) -> bytes:
    """A file is hashed once, and again when its size or times change."""
    facts = file.stat()
    stamp = f"digest {file} {facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns}"
    return disk_cached(stamp, lambda: file_digest(file).encode())
