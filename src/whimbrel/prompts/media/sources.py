"""Turn what names an item into its content, and name that content."""

import hashlib
import io
import os
import re
import threading
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

import numpy as np
from PIL import Image

from whimbrel.core.errors import RequestError
from whimbrel.core.request import Modality
from whimbrel.prompts.media.data_urls import is_data, read_data, too_large
from whimbrel.prompts.settings import PromptSettings

_SCHEME = re.compile(r"\s{0,256}([a-zA-Z][a-zA-Z0-9+.-]{1,15}):")  # one letter alone is a Windows drive
_MAX_PATH_CHARACTERS = 2**15
# A caller's open file, or an image that is still read from one, may stand in several prompts at once.
_CALLERS_FILES = threading.Lock()


def _scheme(source: Any) -> str | None:
    match = _SCHEME.match(source) if isinstance(source, str) else None
    return match[1].lower() if match else None


def is_web_url(source: Any) -> bool:
    return _scheme(source) in ("http", "https")


def check_seconds(seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds:
        raise RequestError(f"The media is longer than {max_seconds:g} seconds (--max-media-seconds).")


def read_source(source: Any, modality: Modality, settings: PromptSettings, trusted: bool) -> Any:
    """The bytes of a data URL or a list of its frames', a `LocalFile` for a path, and a caller's object as it is."""
    scheme = _scheme(source)
    if isinstance(source, str) and is_data(source):
        return read_data(source, settings.max_media_bytes, may_be_frames=modality == "video")
    if isinstance(source, str | os.PathLike):
        if scheme not in (None, "file") and "://" in str(source)[:24]:
            raise RequestError(f"A URL of the scheme {scheme} cannot be read; use data:, http(s): or file:.")
        file = LocalFile(_allowed_path(os.fspath(source), settings.allowed_local_media_path, trusted))
        # A clip on disk is streamed, so the caller's own may be of any size.
        if file.size > settings.max_media_bytes and not (trusted and modality != "image"):
            raise too_large(settings.max_media_bytes)
        return file
    if isinstance(source, io.BufferedIOBase | io.RawIOBase):
        with _CALLERS_FILES:
            if source.seekable():
                source.seek(0)
            source = source.read(settings.max_media_bytes + 1)
    if isinstance(source, bytes | bytearray | memoryview):
        if len(source) > settings.max_media_bytes:
            raise too_large(settings.max_media_bytes)
        return bytes(source)
    if not trusted:
        raise RequestError(f"The {modality} must be given as a URL, not as {type(source).__name__}.")
    return source


class LocalFile:
    """A file as it was when first seen, so that its digest cannot come to name other content."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as file:
            self.state = _state(file)
        self.size = self.state[0]

    def check_unchanged(self) -> None:
        self.open().close()

    def open(self) -> io.BufferedReader:
        file = self._open()
        if _state(file) != self.state:
            file.close()
            raise RequestError("The file changed while it was read; send the request again.")
        return file

    def _open(self) -> io.BufferedReader:
        try:
            if not self.path.is_file():  # opening a pipe or a device could block for ever
                raise RequestError(f"There is no file {str(self.path)!r:.200}.")
            return self.path.open("rb")
        except OSError as error:
            raise RequestError(f"The file {str(self.path)!r:.200} cannot be read ({error.strerror}).") from None


def _state(file: BinaryIO) -> tuple[int, ...]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns, status.st_ino


def is_encoded(content: Any) -> bool:
    return isinstance(content, bytes | LocalFile)


def open_encoded(content: Any) -> BinaryIO | None:
    """A stream of the content, or None if it is an object that is already decoded."""
    if isinstance(content, LocalFile):
        return content.open()
    return io.BytesIO(content) if isinstance(content, bytes) else None


def read_encoded(content: bytes | LocalFile) -> bytes:
    if isinstance(content, bytes):
        return content
    with content.open() as file:
        return file.read(content.size)


def head_of(content: Any) -> bytes:
    """The first bytes of what is encoded, or none."""
    if (stream := open_encoded(content)) is None:
        return b""
    with stream:
        return stream.read(16)


def count_encoded_bytes(content: Any) -> int:
    if isinstance(content, list):
        return sum(len(frame) for frame in content if isinstance(frame, bytes))
    if isinstance(content, LocalFile):
        return content.size
    return len(content) if isinstance(content, bytes) else 0


def fingerprint(content: Any) -> bytes:
    """SHA-256 of encoded bytes; of an object, all that decoding it reads: shape, mode, palette and orientation too."""
    if isinstance(content, bytes):
        return hashlib.sha256(content).digest()
    if isinstance(content, LocalFile):
        with content.open() as file:
            return hashlib.file_digest(file, "sha256").digest()
    if isinstance(content, Image.Image):
        from whimbrel.prompts.media.images import describe_image

        with _CALLERS_FILES:
            head, body = describe_image(content)
    elif isinstance(content, Mapping | Real):
        head, body = repr(content), b""
    elif isinstance(content, list | tuple) and not (content and isinstance(content[0], Real)):
        head, body = "list", b"".join(map(fingerprint, content))
    else:
        array = as_array(content)
        head, body = f"{array.dtype} {array.shape}", array.tobytes()
    # Hashed twice over, so that no file's bytes can pose as an object.
    return b"object" + hashlib.sha256(hashlib.sha256(head.encode()).digest() + body).digest()


def as_array(content: Any) -> np.ndarray:
    try:
        array = np.asarray(content.detach().cpu() if hasattr(content, "detach") else content)
    except (TypeError, ValueError):
        array = np.array(None)
    if array.dtype.kind not in "buif" or array.ndim == 0:
        raise RequestError(f"A {type(content).__name__} is not media; give a URL, a path, bytes, an image or an array.")
    if array.size == 0:
        raise RequestError("The array is empty.")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise RequestError("The array holds NaN or infinity.")
    return array


def local_path(source: str) -> str:
    """The path that a file URL names, in the forms that Windows programs write too."""
    if _scheme(source) != "file":
        return source
    path = unquote(source.strip()[len("file:") :]).replace("\\", "/")
    path = re.sub(r"^//(localhost)?(?=/)", "", path, flags=re.IGNORECASE)
    return re.sub(r"^/*([A-Za-z])[:|](?=/)", r"\1:", path)


def _allowed_path(source: str, allowed: tuple[str, ...], trusted: bool) -> Path:
    if not source.strip():
        raise RequestError("The URL is empty.")
    if not trusted and not allowed:
        raise RequestError(
            "This is neither a data: nor an http(s): URL, and local files are read only if the server is started "
            "with --allowed-local-media-path."
        )
    if len(source) > _MAX_PATH_CHARACTERS:
        raise RequestError(f"{source[:200]!r} is too long to be a path.")
    name = local_path(source)
    outside = RequestError("The file is outside the folder that --allowed-local-media-path allows.")
    if not trusted and name.replace("\\", "/").startswith("//") and not any(map(Path(name).is_relative_to, allowed)):
        raise outside  # on Windows, merely resolving it would contact the host that it names
    try:
        path = (Path(name).expanduser() if trusted else Path(allowed[0], name)).resolve()
    except (OSError, ValueError, RuntimeError):
        raise RequestError(f"{source!r:.200} is not a valid path.") from None
    if not trusted and not any(map(path.is_relative_to, allowed)):
        raise outside
    return path
