"""Whimbrel's folder on disk. Everything in it can be made again, so a damaged file is only a slower start."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import xxhash

from whimbrel.core.errors import StartupError
from whimbrel.core.settings import byte_size
from whimbrel.system.stamps import file_stamp

_READ_BYTES = 2**20


def cache_folder() -> Path:
    if chosen := os.environ.get("WHIMBREL_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "whimbrel"


def chosen_cache_bytes() -> int | None:
    """The cap that the user has set. With 0 the folder is neither read nor written."""
    text = os.environ.get("WHIMBREL_CACHE_SIZE", "").strip()
    if not text:
        return None
    try:
        return 0 if text.lower() == "off" else byte_size(text)
    except ValueError as error:
        raise StartupError(f"WHIMBREL_CACHE_SIZE {error}, or off, not {text!r}.") from None


def notes_folder() -> Path:
    return cache_folder() / "notes"


def read_note(question: str) -> bytes | None:
    if chosen_cache_bytes() != 0:
        with suppress(OSError):
            checksum, _, content = _note_path(question).read_bytes().partition(b"\n")
            if checksum == xxhash.xxh3_128_hexdigest(content).encode():
                return content
    return None


def write_note(question: str, content: bytes) -> None:
    if chosen_cache_bytes() != 0:
        with suppress(OSError):  # without the note, or with half of it, the next start asks again
            notes_folder().mkdir(parents=True, exist_ok=True)
            _note_path(question).write_bytes(xxhash.xxh3_128_hexdigest(content).encode() + b"\n" + content)


def disk_cached(question: str, answer: Callable[[], bytes]) -> bytes:
    """Keep a slow answer on disk. The question must name everything that the answer depends on."""
    content = read_note(question)
    if content is None:
        content = answer()
        write_note(question, content)
    return content


def content_digest(files: Sequence[Path], before_read: Callable[[], None] = lambda: None) -> str:
    """Name files by their bytes, wherever they lie. Each is read once, and again when its stamp changes."""
    return xxhash.xxh3_128_hexdigest(b"".join(_cached_digest(file, before_read) for file in files))


def content_id(files: Sequence[Path]) -> str:
    """Like `content_digest`, but new files are not read. Equal ids mean equal bytes; equal bytes may have two ids."""
    return xxhash.xxh3_128_hexdigest(b"\n".join(map(_file_id, files)))


def file_digest(file: Path, before_read: Callable[[], None] = lambda: None) -> str:
    digest = xxhash.xxh3_128()
    buffer = memoryview(bytearray(_READ_BYTES))
    with file.open("rb", buffering=0) as stream:
        while num_bytes := stream.readinto(buffer):
            digest.update(buffer[:num_bytes])
            before_read()
    return digest.hexdigest()


def _note_path(question: str) -> Path:
    return notes_folder() / xxhash.xxh3_128_hexdigest(os.fsencode(question))


def _place_and_stamp(file: Path) -> bytes:
    return os.fsencode(f"{file.resolve()} {file_stamp(file)}")


def _file_id(file: Path) -> bytes:
    """The place and stamp under which these bytes were first met.

    A file with the size of one that has been hashed may be a copy of it. Reading it may then save a pack.
    """
    own = _place_and_stamp(file)

    def first_met() -> bytes:
        if read_note(f"hashed a file of {file.stat().st_size} bytes") is None:
            return own
        return read_note(f"id of digest {_cached_digest(file, lambda: None)!r}") or own

    return disk_cached(f"id {own!r}", first_met)


def _cached_digest(file: Path, before_read: Callable[[], None]) -> bytes:
    own = _place_and_stamp(file)
    digest = read_note(f"digest {own!r}")
    if digest is None:
        digest = file_digest(file, before_read).encode()
        if _place_and_stamp(file) == own:
            write_note(f"digest {own!r}", digest)
            disk_cached(f"id of digest {digest!r}", lambda: read_note(f"id {own!r}") or own)
            write_note(f"hashed a file of {file.stat().st_size} bytes", b"")
    return digest
