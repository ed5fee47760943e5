"""A client's JSON, within limits that keep a small message from becoming a huge tree."""

import asyncio
import json
from typing import Any

from whimbrel.core.errors import RequestError
from whimbrel.serving.settings import ServerSettings

_SLICE_BYTES = 2**18  # a thread gives up the GIL only between calls
# What a mark costs to parse, which holds the GIL. Those inside strings count too: no real prompt has a million.
_WEIGHTS = {b",": 1, b":": 4, b"[": 8, b"{": 8}
_VALUES_IN_ONE_GO = 2**18  # some 20 ms of parsing
# The parser keeps the GIL except while it runs Python code, so these let other threads in. They change no value.
_YIELDING_HOOKS: dict[str, Any] = {
    "parse_int": lambda text: int(text),
    "parse_float": lambda text: float(text),
    "object_hook": lambda value: value,
}


async def parse_json(data: bytes | bytearray, settings: ServerSettings, noun: str) -> Any:
    """With or without a BOM, in UTF-8 or UTF-16. `noun` is what the client calls it. Raises RequestError."""
    if len(data) <= _SLICE_BYTES:
        return _parse(data, settings, noun)
    return await asyncio.to_thread(_parse, data, settings, noun)


def _parse(data: bytes | bytearray, settings: ServerSettings, noun: str) -> Any:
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
    try:
        hooks = _YIELDING_HOOKS if size > _VALUES_IN_ONE_GO else {}
        value = json.loads(data, strict=False, **hooks)
        if size <= _WEIGHTS[b"["] * settings.max_json_depth or not _is_deeper(value, settings.max_json_depth):
            return value
    except UnicodeDecodeError as error:
        raise RequestError(f"The {noun} is not valid JSON: byte {error.start} is not UTF-8.") from None
    except ValueError as error:
        raise RequestError(f"The {noun} is not valid JSON: {error}.") from None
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
