"""A client's JSON, within limits that keep a small message from becoming a huge tree."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from json.scanner import py_make_scanner  # type: ignore[attr-defined]
from typing import Any

from whimbrel.core.errors import RequestError
from whimbrel.serving.settings import ServerSettings

_SLICE_BYTES = 2**18  # a thread gives up the GIL only between calls
# What a mark costs to parse. Those inside strings count too: no real prompt has a million.
_WEIGHTS = {b",": 1, b":": 4, b"[": 8, b"{": 8}
_VALUES_IN_ONE_GO = 2**19  # that the parser in C gets through in some 50 ms, during which it keeps the GIL

# Each further thread would take as much of the GIL from the event loop again.
_thread = ThreadPoolExecutor(1, "whimbrel-json")


class _YieldingDecoder(json.JSONDecoder):
    """The library's parser in Python. It is some ten times slower, and lets other threads run meanwhile."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.scan_once = py_make_scanner(self)


async def parse_json(data: bytes | bytearray, settings: ServerSettings, noun: str) -> Any:
    """With or without a BOM, in UTF-8 or UTF-16. `noun` is what the client calls it. Raises RequestError."""
    if len(data) <= _SLICE_BYTES:
        return parse_json_in_place(data, settings, noun)
    size = await asyncio.to_thread(_count_values, data, settings, noun)
    threads = _thread if size > _VALUES_IN_ONE_GO else None
    return await asyncio.get_running_loop().run_in_executor(threads, _parse, data, size, settings, noun)


def parse_json_in_place(data: bytes | bytearray, settings: ServerSettings, noun: str) -> Any:
    """For short data, or off the event loop."""
    return _parse(data, _count_values(data, settings, noun), settings, noun)


def _count_values(data: bytes | bytearray, settings: ServerSettings, noun: str) -> int:
    size = 0
    for start in range(0, len(data), _SLICE_BYTES):
        part = data[start : start + _SLICE_BYTES]
        # Most bytes are base64, which has none of the marks, and `in` finds that out much faster than `count`.
        size += sum(weight * part.count(mark) for mark, weight in _WEIGHTS.items() if mark in part)
        if size > settings.max_json_values:
            raise RequestError(
                f"The {noun} has more than {settings.max_json_values} JSON values, "
                "where a key counts as 4 and a list or an object as 8 (--max-json-values).",
                status=413,
            )
    return size


def _parse(data: bytes | bytearray, size: int, settings: ServerSettings, noun: str) -> Any:
    is_long = size > _VALUES_IN_ONE_GO and len(data) > _SLICE_BYTES
    try:
        value = json.loads(data, cls=_YieldingDecoder if is_long else json.JSONDecoder, strict=False)
        if size <= _WEIGHTS[b"["] * settings.max_json_depth or not _is_deeper(value, settings.max_json_depth):
            return value
    except UnicodeDecodeError as error:
        raise RequestError(f"The {noun} is not valid JSON: byte {error.start} is not UTF-8.") from None
    except ValueError as error:
        is_quoted = data.startswith(b"'")  # by a shell that does not take single quotes off, such as cmd.exe
        cause = "it is inside single quotes" if is_quoted else error
        raise RequestError(f"The {noun} is not valid JSON: {cause}.") from None
    except RecursionError:
        pass
    raise RequestError(f"The {noun}'s JSON is nested more than {settings.max_json_depth} levels (--max-json-depth).")


def _is_deeper(value: Any, max_depth: int) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(max_depth):
        if not level:
            break
        inside = (item for each in level for item in (each.values() if type(each) is dict else each))
        level = [item for item in inside if type(item) is dict or type(item) is list]
    return bool(level)
