"""The protocol's two framings: JSON followed by <SEP>, and JSON behind a 4-byte length."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

END = "<EOS>"
_SEPARATOR = b"<SEP>"
_HEAD_BYTES = 256  # of a frame that is too large: enough to find its id
# The first client parses each read of 8192 bytes alone. Frames of a size that divides this never straddle two reads.
_PADDED_BYTES = 128
# In a JSON string a separator is text. But no string can go on like this, so there the frame was cut short.
_NEXT_FRAME = re.compile(rb'\s{0,8}\{\s{0,8}"[A-Za-z]')
_LOOK_AHEAD_BYTES = 19


@dataclass(frozen=True)
class Frame:
    content: bytes  # perhaps only its start, if it is too large
    is_too_large: bool = False


class LengthFraming:
    is_in_doubt = False

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._buffer = bytearray()
        self._num_to_skip = 0

    @property
    def is_inside_frame(self) -> bool:
        return bool(self._buffer or self._num_to_skip)

    @staticmethod
    def encode(message: dict[str, Any]) -> bytes:
        content = json.dumps(message).encode()
        return len(content).to_bytes(4) + content

    def encode_text(self, request_id: object, text: str) -> bytes:
        return b"".join(self.encode({"id": request_id, "data": piece}) for piece in _never_the_end(text))

    def feed(self, data: bytes) -> Iterator[Frame]:
        """No data means that the sender has paused."""
        buffer = self._buffer
        buffer += data
        while True:
            num_skipped = min(self._num_to_skip, len(buffer))
            del buffer[:num_skipped]
            self._num_to_skip -= num_skipped
            if len(buffer) < 4:
                return
            size = int.from_bytes(buffer[:4])
            is_too_large = size > self._max_bytes
            num_wanted = min(size, _HEAD_BYTES) if is_too_large else size
            self.is_in_doubt = is_too_large and len(buffer) < 4 + num_wanted and bool(data)
            if self.is_in_doubt or (not is_too_large and len(buffer) < 4 + size):
                return
            self._num_to_skip = 4 + size
            yield Frame(bytes(buffer[4 : 4 + num_wanted]), is_too_large)


class SeparatorFraming:
    def __init__(self, max_bytes: int) -> None:
        self.is_in_doubt = False  # whether the last separator may end a broken frame; a pause settles that it does
        self._max_bytes = max_bytes
        self._buffer = bytearray()
        self._searched_to = self._counted_to = 0
        self._is_in_string = False  # at `_counted_to`
        self._is_skipping = False

    @property
    def is_inside_frame(self) -> bool:
        return bool(self._buffer.strip() or self._is_skipping)

    @staticmethod
    def encode(message: dict[str, Any]) -> bytes:
        """ASCII, since the first client also decodes each read alone."""
        content = json.dumps(message).replace(_SEPARATOR.decode(), "\\u003cSEP>").encode()
        return content[:-1] + b" " * (-(len(content) + len(_SEPARATOR)) % _PADDED_BYTES) + b"}" + _SEPARATOR

    def encode_text(self, request_id: object, text: str) -> bytes:
        frame = self.encode({"id": request_id, "data": text})
        if text == END or (len(frame) > _PADDED_BYTES and len(text) > 1):
            half = len(text) // 2
            return self.encode_text(request_id, text[:half]) + self.encode_text(request_id, text[half:])
        return frame

    def feed(self, data: bytes) -> Iterator[Frame]:
        """No data means that the sender has paused."""
        buffer = self._buffer
        buffer += data
        while (end := self._find_end(has_paused=not data)) is not None:
            content, was_skipping = bytes(buffer[:end]), self._is_skipping
            self._drop(end + len(_SEPARATOR), is_skipping=False)
            if content.strip() and not was_skipping:
                yield Frame(content, len(content) > self._max_bytes)
        if len(buffer) > self._max_bytes + len(_SEPARATOR) or self._is_skipping:
            head, was_skipping = bytes(buffer[:_HEAD_BYTES]), self._is_skipping
            self._drop(max(len(buffer) - len(_SEPARATOR), 0), is_skipping=True)
            if not was_skipping:
                yield Frame(head, is_too_large=True)

    def _find_end(self, has_paused: bool) -> int | None:
        buffer = self._buffer
        self.is_in_doubt = False
        while (at := buffer.find(_SEPARATOR, self._searched_to)) >= 0:
            unescaped = buffer[self._counted_to : at].replace(b"\\\\", b"").replace(b'\\"', b"")
            self._is_in_string ^= unescaped.count(b'"') % 2 == 1
            self._searched_to = self._counted_to = at
            after = at + len(_SEPARATOR)
            if self._is_skipping or not self._is_in_string or _NEXT_FRAME.match(buffer, after):
                return at
            if len(buffer) < after + _LOOK_AHEAD_BYTES and buffer.find(_SEPARATOR, after) < 0:
                if has_paused and not buffer[after:].strip():
                    return at
                self.is_in_doubt = not has_paused
                return None
            self._searched_to = after
        self._searched_to = max(self._searched_to, len(buffer) - len(_SEPARATOR))
        return None

    def _drop(self, num_bytes: int, is_skipping: bool) -> None:
        del self._buffer[:num_bytes]
        self._searched_to = self._counted_to = 0
        self._is_in_string, self._is_skipping = False, is_skipping


def framing_for(start: bytes, max_bytes: int) -> LengthFraming | SeparatorFraming:
    """From a connection's first four bytes. Read as a length, text would be hundreds of megabytes."""
    is_text = re.match(rb"\{|\xef\xbb\xbf|[\s!-~]{4}", start)
    return SeparatorFraming(max_bytes) if is_text else LengthFraming(max_bytes)


def _never_the_end(text: str) -> list[str]:
    return [text[:1], text[1:]] if text == END else [text]
