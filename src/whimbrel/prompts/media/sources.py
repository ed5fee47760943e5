"""Turn what names an item into its content, and name that content."""

import binascii
import hashlib
import io
import os
import re
from collections.abc import Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote, unquote_to_bytes

import numpy as np
from PIL import Image

from whimbrel.core.errors import RequestError
from whimbrel.core.request import Modality
from whimbrel.prompts.settings import PromptSettings

_SCHEME = re.compile(r"\s{0,256}([a-zA-Z][a-zA-Z0-9+.-]{1,15}):")  # one letter alone is a Windows drive
_BASE64 = re.compile(r"[A-Za-z0-9+/_=\s-]{256}")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_PIECE_CHARACTERS = 2**18  # of a data URL, decoded at a time, since each step holds the GIL
_MAX_PATH_CHARACTERS = 2**15


def _scheme(source: Any) -> str | None:
    match = _SCHEME.match(source) if isinstance(source, str) else None
    return match[1].lower() if match else None


def is_web_url(source: Any) -> bool:
    return _scheme(source) in ("http", "https")


def too_large(max_bytes: int) -> RequestError:
    return RequestError(f"The media is larger than {max_bytes} bytes (--max-media-bytes).")


def read_source(source: Any, modality: Modality, settings: PromptSettings, trusted: bool) -> Any:
    """The bytes of a data URL, a `LocalFile` for a path, and an object of the offline door as it is."""
    scheme = _scheme(source)
    if scheme == "data":
        source = _read_data_url(source, settings.max_media_bytes)
    elif isinstance(source, str | os.PathLike):
        if scheme not in (None, "file") and "://" in str(source)[:24]:
            raise RequestError(f"A URL of the scheme {scheme} cannot be read; use data:, http(s): or file:.")
        file = LocalFile(_allowed_path(os.fspath(source), settings.allowed_local_media_path, trusted))
        # A clip on disk is streamed, so the caller's own may be of any size.
        if file.size > settings.max_media_bytes and not (trusted and modality != "image"):
            raise too_large(settings.max_media_bytes)
        return file
    elif isinstance(source, io.BufferedIOBase | io.RawIOBase):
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
        self._path = path
        with self._open() as file:
            self._state = _state(file)
        self.size = self._state[0]

    def open(self) -> io.BufferedReader:
        file = self._open()
        if _state(file) != self._state:
            file.close()
            raise RequestError("The file changed while it was read; send the request again.")
        return file

    def _open(self) -> io.BufferedReader:
        try:
            if not self._path.is_file():  # opening a pipe or a device could block for ever
                raise RequestError(f"There is no file {str(self._path)!r:.200}.")
            return self._path.open("rb")
        except OSError as error:
            raise RequestError(f"The file {str(self._path)!r:.200} cannot be read ({error.strerror}).") from None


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


def fingerprint(content: Any) -> bytes:
    """SHA-256 of encoded bytes; of an object, all that decoding it reads: shape, mode, palette and orientation too."""
    if isinstance(content, bytes):
        return hashlib.sha256(content).digest()
    if isinstance(content, LocalFile):
        with content.open() as file:
            return hashlib.file_digest(file, "sha256").digest()
    if isinstance(content, Image.Image):
        from whimbrel.prompts.media.images import describe_image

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


def _read_data_url(url: str, max_bytes: int) -> bytes:
    """The declared type is ignored, as clients often get it wrong: the decoders judge by the bytes."""
    # A parameter may hold a comma of its own, as in browsers' "video/webm;codecs=vp8,opus;base64,".
    header = re.match(r"[^\0]{0,256}?;\s{0,256}base64\s{0,256},", url, re.IGNORECASE)
    if not (start := header.end() if header else url.find(",") + 1):
        raise RequestError("The data URL has no comma; write it as data:image/png;base64,<data>.")
    if len(url) - start > 4 * max_bytes:
        raise too_large(max_bytes)
    data = io.BytesIO()
    for piece in _from_base64(_unescaped(url, start)) if header else _unescaped(url, start):
        data.write(piece)
        if data.tell() > max_bytes:
            raise too_large(max_bytes)
    return data.getvalue()


def _unescaped(url: str, start: int) -> Iterator[bytes]:
    while start < len(url):
        end = start + _PIECE_CHARACTERS
        if end < len(url) and (escape := url.rfind("%", end - 2, end)) > start:
            end = escape
        if not (piece := url[start:end]).isascii():
            raise RequestError("The data URL holds characters that are not ASCII; encode the bytes as base64.")
        yield unquote_to_bytes(piece) if "%" in piece else piece.encode()
        start = end


def _from_base64(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """With any line breaks, either alphabet, and any padding or none."""
    held, is_padded = b"", False
    try:
        for piece in pieces:
            piece = piece.translate(_URL_SAFE, b" \t\r\n")
            digits = piece.rstrip(b"=")
            if digits and (is_padded or b"=" in digits):
                raise binascii.Error("it goes on after its padding")
            is_padded |= digits != piece
            digits = held + digits
            whole = len(digits) - len(digits) % 4
            yield binascii.a2b_base64(digits[:whole], strict_mode=True)
            held = digits[whole:]
        yield binascii.a2b_base64(held + b"=" * (-len(held) % 4), strict_mode=True)
    except binascii.Error as error:
        raise RequestError(f"The data URL is not valid base64 ({error}).") from None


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
    if len(source) > 1024 and _BASE64.match(source):
        raise RequestError("This looks like bare base64; put data:image/png;base64, or the like in front of it.")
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
