"""The folder of `--prompt-cache-dir`, which any number of processes may share.

    DIR/prompts-v1/usage                    the writers' lock, and in decimal the bytes that the entries take at most
    DIR/prompts-v1/FINGERPRINT/label        the model's name, for people
    DIR/prompts-v1/FINGERPRINT/NAME.entry   a checksum of the fingerprint, the name and the content; then the content

Readers take no lock, and nothing is synced: whatever a crash leaves fails its checksum. An entry's modification time
says when it was last used.
"""

import fcntl
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

FORMAT_VERSION = 1
SUFFIX = ".entry"
_CHECKSUM_BYTES = 16
_DISK_BLOCK_BYTES = 4096
_MOST_TRIMMED_BYTES = 2**29


class DamagedEntryError(OSError):
    pass


class Entry(NamedTuple):
    last_used_ns: int
    num_bytes: int
    path: str


def bytes_on_disk(num_content_bytes: int) -> int:
    return _rounded_up(_CHECKSUM_BYTES + num_content_bytes)


def write_entry(path: Path, parts: Sequence[Any]) -> None:
    """`parts` are buffers. Raises OSError, and then leaves nothing behind."""
    unfinished = path.with_suffix(".unfinished")
    try:
        with open(unfinished, "wb", opener=_open_privately) as stream:
            stream.write(_checksum(path, parts))
            stream.writelines(parts)
        unfinished.replace(path)
    except OSError:
        with suppress(OSError):
            unfinished.unlink()
        raise


def read_entry(path: Path) -> memoryview:
    """Raises OSError. An entry that is damaged is removed."""
    stored = memoryview(path.read_bytes())
    content = stored[_CHECKSUM_BYTES:]
    if stored[:_CHECKSUM_BYTES] != _checksum(path, [content]):
        path.unlink(missing_ok=True)
        raise DamagedEntryError(f"{path} was damaged, and has been removed")
    return content


class PromptFolder:
    """Its methods raise OSError."""

    def __init__(self, chosen: str) -> None:
        self.path = Path(chosen, f"prompts-v{FORMAT_VERSION}")

    def create(self) -> None:
        """A folder that the user made keeps its permissions. Ours, inside it, is private."""
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        facts = self.path.lstat()
        if not stat.S_ISDIR(facts.st_mode) or facts.st_uid != os.geteuid():
            raise PermissionError(f"{self.path} is a link, or belongs to another user")
        if stat.S_IMODE(facts.st_mode) & 0o077:
            self.path.chmod(0o700)

    def create_model(self, fingerprint: str, label: str) -> None:
        folder = self.path / fingerprint
        if not folder.is_dir():
            folder.mkdir(0o700)
            with open(folder / "label", "wb", opener=_open_privately) as stream:
                stream.write(os.fsencode(label))

    def models(self) -> list[Path]:
        return sorted(each for each in self.path.glob("*") if each.is_dir() and not each.is_symlink())

    @staticmethod
    def label(model: Path) -> str:
        with suppress(OSError):
            return "".join(filter(str.isprintable, (model / "label").read_text("utf-8", "replace")))
        return model.name

    @staticmethod
    def entries(model: Path) -> list[Entry]:
        found = []
        with os.scandir(model) as files:
            for file in files:
                if file.name.endswith(SUFFIX):
                    with suppress(FileNotFoundError):  # a reader has found it damaged
                        facts = file.stat()
                        found.append(Entry(facts.st_mtime_ns, _rounded_up(facts.st_size), file.path))
        return found

    @contextmanager
    def writing(self, num_bytes: int, cap_bytes: int, waits: bool = False) -> Iterator[None]:
        """Be the one writer, with space for this much under the cap. Raises BlockingIOError if there is another."""
        self.create()
        with open(_open_privately(self.path / "usage", os.O_RDWR | os.O_CREAT), "r+b", buffering=0) as usage:
            fcntl.flock(usage, fcntl.LOCK_EX if waits else fcntl.LOCK_EX | fcntl.LOCK_NB)
            counted = usage.read(20)
            if len(counted) == 20 and counted.isdigit() and int(counted) + num_bytes <= cap_bytes and cap_bytes:
                num_used = int(counted)
            else:
                # Counting reads every entry's size, so free enough that it is not due again soon.
                num_used = self._trim(cap_bytes - num_bytes, min(cap_bytes // 10, _MOST_TRIMMED_BYTES))
            os.pwrite(usage.fileno(), b"%020d" % (num_used + num_bytes), 0)
            yield

    def _trim(self, limit_bytes: int, margin_bytes: int) -> int:
        """Remove the least recently used entries, of any model. Returns the bytes that are left."""
        models = self.models()
        entries = sorted(entry for model in models for entry in self.entries(model))
        num_used = sum(entry.num_bytes for entry in entries)
        for entry in entries:
            if num_used <= limit_bytes - margin_bytes:
                break
            Path(entry.path).unlink(missing_ok=True)
            num_used -= entry.num_bytes
        for model in models:
            for unfinished in model.glob("*.unfinished"):  # their writer was killed
                unfinished.unlink()
            if not any(model.glob(f"*{SUFFIX}")):
                with suppress(OSError):
                    (model / "label").unlink(missing_ok=True)
                    model.rmdir()
        return num_used


def _checksum(path: Path, parts: Sequence[Any]) -> bytes:
    digest = xxhash.xxh3_128(os.fsencode(f"{path.parent.name}/{path.name}"))
    for part in parts:
        digest.update(part)
    return digest.digest()


def _rounded_up(num_bytes: int) -> int:
    return num_bytes + -num_bytes % _DISK_BLOCK_BYTES


def _open_privately(path: str | Path, flags: int) -> int:
    return os.open(path, flags, 0o600)
