"""Read a data URL or bare base64, in the forms that clients really write."""

import binascii
import io
import re
from collections.abc import Iterator
from urllib.parse import unquote_to_bytes

from whimbrel.core.errors import RequestError

_MAX_FRAMES = 4096
_PIECE_CHARACTERS = 2**18  # that are decoded at a time, since each step holds the GIL
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_SCHEME = re.compile(r"\s{0,256}data:", re.IGNORECASE)
# A parameter may hold a comma of its own, as in browsers' "video/webm;codecs=vp8,opus;base64,".
_BASE64_HEADER = re.compile(r"[^\0]{0,256}?;\s{0,256}base64\s{0,256},", re.IGNORECASE)
# No path is as long without a dot, and none starts as a PNG, JPEG, GIF, WebP or WAV file does in base64.
_BARE = re.compile(r"[\w+/=\s-]{1024}|(iVBORw0K|/9j/|R0lGOD|UklGR)[\w+/=\s-]{32}", re.ASCII)


def too_large(max_bytes: int) -> RequestError:
    return RequestError(f"The media is larger than {max_bytes} bytes (--max-media-bytes).")


def is_data(source: str) -> bool:
    return bool(_SCHEME.match(source) or _BARE.match(source))


def read_data(url: str, max_bytes: int, may_be_frames: bool) -> bytes | list[bytes]:
    """A list for vLLM's form of a video: "data:video/jpeg;base64," and then its frames, with commas between.

    Beyond that, the declared type is ignored, as clients often get it wrong: the decoders judge by the bytes.
    """
    if len(url) > 4 * max_bytes + 1024:
        raise too_large(max_bytes)
    if not _SCHEME.match(url):
        return _joined(_from_base64(url, 0, len(url)), max_bytes)
    header = _BASE64_HEADER.match(url)
    if header is None:
        if not (start := url.find(",") + 1):
            raise RequestError("The data URL has no comma; write it as data:image/png;base64,<data>.")
        return _joined(_unescaped(url, start, len(url)), max_bytes)
    start, end = header.end(), len(url)
    if _SCHEME.match(url, start) and (inner := _BASE64_HEADER.match(url, start)):  # what had a header got another
        start = inner.end()
    if url.startswith("b'", start) and url.endswith("'"):  # Python's bytes were formatted without decode()
        start, end = start + 2, end - 1
    if may_be_frames and ("video/jpeg" in header[0].lower() or url.find(",", start) >= 0):
        return _frames(url, start, end, max_bytes)
    return _joined(_from_base64(url, start, end), max_bytes)


def _frames(url: str, start: int, end: int, max_bytes: int) -> list[bytes]:
    frames: list[bytes] = []
    num_bytes = 0
    while start < end:
        if len(frames) == _MAX_FRAMES:
            raise RequestError(f"The data URL lists more than {_MAX_FRAMES} frames; send them as a video file.")
        comma = url.find(",", start, end)
        stop = comma if comma >= 0 else end
        frames.append(_joined(_from_base64(url, start, stop), max_bytes))
        num_bytes += len(frames[-1])
        if num_bytes > max_bytes:
            raise too_large(max_bytes)
        start = stop + 1
    return frames


def _joined(pieces: Iterator[bytes], max_bytes: int) -> bytes:
    data = io.BytesIO()
    for piece in pieces:
        data.write(piece)
        if data.tell() > max_bytes:
            raise too_large(max_bytes)
    return data.getvalue()


def _unescaped(url: str, start: int, end: int) -> Iterator[bytes]:
    while start < end:
        stop = min(end, start + _PIECE_CHARACTERS)
        if stop < end and (escape := url.rfind("%", stop - 2, stop)) > start:
            stop = escape
        if not (piece := url[start:stop]).isascii():
            raise RequestError("The data URL holds characters that are not ASCII; encode the bytes as base64.")
        yield unquote_to_bytes(piece) if "%" in piece else piece.encode()
        start = stop


def _from_base64(url: str, start: int, end: int) -> Iterator[bytes]:
    """With any line breaks, either alphabet, and any padding or none."""
    held, is_padded = b"", False
    try:
        for piece in _unescaped(url, start, end):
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
