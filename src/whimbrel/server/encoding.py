"""Replies as JSON. One that lists many tokens or logprobs is made and encoded beside the event loop."""

import asyncio
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from starlette.responses import Response

MANY_ENTRIES = 4096  # logprobs or listed tokens: some 10 ms of work
_SLICE_ITEMS = 128

_encoder = msgspec.json.Encoder()
# The work holds the GIL, so a second thread would only take more of it from the event loop.
_thread = ThreadPoolExecutor(1, "whimbrel-reply")


class JsonResponse(Response):
    """Of a Struct, of plain data, or of bytes that are JSON already."""

    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return content if isinstance(content, bytes) else encode(content)


def encode(content: object) -> bytes:
    try:
        data = _encoder.encode(content)
    except UnicodeEncodeError:  # a client's lone surrogate, on its way back, has only an escape
        return json.dumps(msgspec.to_builtins(content), separators=(",", ":")).encode()
    if not data.isascii():  # clients that split a stream with `splitlines` would break an event at these
        for character in "\x85\u2028\u2029":
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return data


async def encode_each(make: Callable[[], Sequence[msgspec.Struct]], num_entries: int) -> list[bytes]:
    """The bytes of what `make` gives, which lists about `num_entries` tokens or logprobs in all."""
    if num_entries <= MANY_ENTRIES:
        return [encode(content) for content in make()]
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(_thread, lambda: [bytes(_in_slices(content)) for content in make()])


def _in_slices(content: Any) -> msgspec.Raw:
    """One call of the encoder would hold the GIL from start to end. The long lists are inside `choices`."""
    if isinstance(content, msgspec.Struct):
        fields: dict[str, Any] = {}
        for name, value in msgspec.structs.asdict(content).items():
            if name == "choices":
                fields[name] = [_in_slices(choice) for choice in value]
            elif value is not msgspec.UNSET:
                fields[name] = _in_slices(value)
        return msgspec.Raw(_encoder.encode(msgspec.structs.replace(content, **fields)))
    if isinstance(content, list):
        slices = [encode(content[at : at + _SLICE_ITEMS])[1:-1] for at in range(0, len(content), _SLICE_ITEMS)]
        return msgspec.Raw(b"[%s]" % b",".join(slices))
    return msgspec.Raw(encode(content))
