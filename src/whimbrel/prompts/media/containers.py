"""Open a recording or a clip with FFmpeg, which may read nothing but the bytes it is given."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

import av

from whimbrel.core.errors import RequestError
from whimbrel.prompts.media.cache import Check
from whimbrel.prompts.media.signatures import HEAD_BYTES, describe
from whimbrel.prompts.media.sources import open_encoded

# Playlists (HLS, DASH, concat) are left out, since they name other files and URLs.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,mpegvideo,mxf,dv,flv,asf,gif,apng,ivf,h264,hevc,"
    "ogg,wav,w64,mp3,flac,wv,aac,aiff,caf,au,amr,ac3,eac3"
)
_ADVICE = {"audio": "WAV, MP3, FLAC, Ogg, M4A or WebM", "video": "MP4, MOV, WebM, MKV, AVI or GIF"}


@contextmanager
def open_stream(content: Any, kind: Literal["audio", "video"], max_pixels: int) -> Iterator[Any]:
    """The main stream of that kind."""
    file = open_encoded(content)
    assert file
    # Opening decodes a few frames, so the decoders get the cap too, with some to spare for the margins that they add.
    limits = {"max_pixels": str(min(2 * max_pixels + 2**16, 2**31 - 1))}
    only_these_bytes = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    with file:
        head = file.read(HEAD_BYTES)
        file.seek(0)
        try:
            container = av.open(
                _Nameless(file), "r", options=limits, container_options=only_these_bytes, metadata_errors="ignore"
            )
        except (av.FFmpegError, OSError, ValueError):
            raise RequestError(f"The {kind} cannot be read: {describe(head, kind)}. Send {_ADVICE[kind]}.") from None
        with container:
            stream = _main_stream(container, kind)
            stream.codec_context.options = limits
            try:
                yield stream
            except av.FFmpegError as error:
                raise RequestError(f"The {kind} is damaged and cannot be decoded ({error.strerror}).") from None


def _main_stream(container: Any, kind: Literal["audio", "video"]) -> Any:
    """FFmpeg's choice, unless that is a cover picture or has no decoder."""
    streams = [stream for stream in container.streams if stream.type == kind]
    tracks = [stream for stream in streams if not stream.disposition & av.stream.Disposition.attached_pic]
    if not tracks:
        raise RequestError(f"The file has no {kind} track{', only a cover picture' if streams else ''}.")
    decodable = [stream for stream in tracks if stream.codec_context is not None]
    if not decodable:
        raise RequestError(f"The {kind} has a codec that cannot be decoded. Send {_ADVICE[kind]}.")
    best = container.streams.best(kind)
    return best if best in decodable else decodable[0]


def packets(stream: Any, check: Check) -> Iterator[Any]:
    """The stream's packets, up to the end of the file or to where it was cut off."""
    with suppress(av.FFmpegError, IndexError):  # PyAV raises the latter for a stream that appears midway
        for packet in stream.container.demux(stream):
            check()
            if packet.size:
                yield packet


def decode(stream: Any, packet: Any) -> list[Any]:
    """The frames that a packet completes; none if it is broken. None as a packet asks for the last ones."""
    try:
        return stream.codec_context.decode(packet)
    except av.FFmpegError:
        return []


class _Nameless:
    """FFmpeg would take a file's name as a hint, and equal bytes must decode equally."""

    def __init__(self, file: Any) -> None:
        self.read, self.tell, self._file = file.read, file.tell, file

    def seek(self, offset: int, whence: int) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):  # a damaged header can point anywhere
            return -1
