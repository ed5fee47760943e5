"""Hold every worker of a server to the weights that it started with, so that no answer comes from two models."""

from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.checkpoints.pooling import dense_files
from whimbrel.checkpoints.selection import split_parts
from whimbrel.checkpoints.weights import weight_files
from whimbrel.core.errors import StartupError
from whimbrel.core.request import AdapterInfo
from whimbrel.core.settings import EngineSettings
from whimbrel.system.cache_folder import content_digest
from whimbrel.system.stamps import file_stamp

_ADVICE = "put back what was there, or restart the server"


class Pin(Struct, frozen=True):
    """Stamps cost nothing, so they are taken at once. The digest, which comes later, lets a true copy pass too."""

    stamps: list[str]
    digest: str | None = None
    adapters: tuple[AdapterInfo, ...] | None = None  # as the first workers loaded them

    def check_weights(self, checkpoint: Checkpoint, settings: EngineSettings) -> None:
        if stamps_of(checkpoint, settings) == self.stamps:
            return
        if self.digest is None or digest_of(checkpoint, settings) != self.digest:
            raise StartupError(f"The files of {checkpoint.folder} are not those that the server began with; {_ADVICE}.")

    def check_adapters(self, loaded: tuple[AdapterInfo, ...]) -> None:
        for pinned, adapter in zip(self.adapters or (), loaded, strict=False):
            if adapter.digest != pinned.digest:
                raise StartupError(
                    f"The adapter in {adapter.path} is not the one that the server began with; {_ADVICE}."
                )


def stamps_of(checkpoint: Checkpoint, settings: EngineSettings) -> list[str]:
    """Empty if a file cannot be found, which loading explains better."""
    try:
        return [file_stamp(file) for file in files_read_by_workers(checkpoint, settings)]
    except (OSError, StartupError):
        return []


def digest_of(
    checkpoint: Checkpoint, settings: EngineSettings, before_read: Callable[[], None] = lambda: None
) -> str | None:
    """None if a file cannot be read."""
    try:
        return content_digest(files_read_by_workers(checkpoint, settings), before_read)
    except (OSError, StartupError):
        return None


def files_read_by_workers(checkpoint: Checkpoint, settings: EngineSettings) -> list[Path]:
    """All else that they need of a checkpoint is sent to them."""
    return [file for each in (checkpoint, checkpoint.draft) if each for file in _files_of(each, settings)]


def _files_of(checkpoint: Checkpoint, settings: EngineSettings) -> list[Path]:
    tokenizer = list(Path(checkpoint.tokenizer_folder or checkpoint.folder).glob("tokenizer.json"))
    if gguf := checkpoint.gguf:
        return [*map(Path, split_parts(gguf.model)), *map(Path, filter(None, [gguf.mmproj])), *tokenizer]
    if settings.load_format == "dummy":
        return tokenizer
    return [*weight_files(Path(checkpoint.folder)), *dense_files(checkpoint), *tokenizer]
