"""Replies as JSON. One that lists many tokens or logprobs is made and encoded beside the event loop."""

import asyncio
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
Json = dict[str, Any]

MANY_ENTRIES = 4096  # logprobs or listed tokens: some 20 ms of work
_SLICE_ITEMS = 128

_encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
# The work is all Python's, so a second thread would only take more of the GIL from the event loop.
_thread = ThreadPoolExecutor(1, "whimbrel-reply")


class Large(dict[str, Any]):
    """A reply or a chunk with more than MANY_ENTRIES."""


async def run_in_thread(work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_thread, work)


def encode(content: object) -> bytes:
    text = _encoder.encode(content)
    if not text.isascii():  # clients that split a stream with `splitlines` would break an event at these
        text = text.replace("\x85", "\\u0085").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")
    return text.encode(errors="backslashreplace")  # a lone surrogate, quoted in an error, becomes its JSON escape


async def encode_large(content: Json) -> bytes:
    """The bytes of `encode`, which would hold the GIL from start to end."""
    return await run_in_thread(lambda: b"".join(_in_slices(content)))


def _in_slices(content: Any) -> Iterator[bytes]:
    """The long lists are inside `choices`, and the only keys that are not strings are inside those lists."""
    if isinstance(content, dict) and content:
        for place, (key, value) in enumerate(content.items()):
            yield (b"," if place else b"{") + encode(key) + b":"
            if key == "choices" and value:
                for index, choice in enumerate(value):
                    yield b"," if index else b"["
                    yield from _in_slices(choice)
                yield b"]"
            else:
                yield from _in_slices(value)
        yield b"}"
    elif isinstance(content, list) and content:
        for start in range(0, len(content), _SLICE_ITEMS):
            yield (b"," if start else b"[") + encode(content[start : start + _SLICE_ITEMS])[1:-1]
        yield b"]"
    else:
        yield encode(content)
