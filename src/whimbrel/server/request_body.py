"""From the bytes of a request's body to a Struct."""

import asyncio
import re
import zlib
from collections.abc import Mapping
from functools import cache
from typing import Any, Self

import msgspec
from starlette.requests import Request

from whimbrel.core.errors import RequestError
from whimbrel.serving.json_input import parse_json
from whimbrel.serving.settings import ServerSettings

Json = dict[str, Any]

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_WORDS_FOR_TYPES = {
    "int": "a whole number",
    "float": "a number",
    "str": "a string",
    "bool": "true or false",
    "array": "a list",
    "object": "an object",
}
_BOOLEAN_WORDS = dict.fromkeys(("yes", "y", "on", "t"), True) | dict.fromkeys(("no", "n", "off", "f"), False)


class Body(msgspec.Struct, kw_only=True):
    """A null is the same as an absent field, and numbers and booleans may be quoted."""

    @classmethod
    def read(cls, content: Mapping[str, Any]) -> Self:
        values = {}
        for field in _fields(cls):
            if (value := content.get(field.name)) is not None:
                values[field.name] = convert(field.name, value, field.type)
            elif field.required:
                raise RequestError(f"{field.name} is required.", field.name)
        return cls(**values)


class ModelBody(Body, kw_only=True):
    """What must be known of a request before its model is loaded."""

    model: str | None = None
    stream: bool | None = None


def items_as(name: str) -> msgspec.Meta:
    """For a list whose items have a lenient reader of their own: the OpenAPI document shows this Struct for them."""
    return msgspec.Meta(extra_json_schema={"items": {"$ref": f"#/components/schemas/{name}"}})


async def read_json(request: Request, settings: ServerSettings) -> Json:
    content = await read_json_value(request, settings)
    if isinstance(content, str):
        raise RequestError("The body must be a JSON object, not a string; it may have been encoded twice.")
    if not isinstance(content, dict):
        raise RequestError("The body must be a JSON object.")
    return content


async def read_json_value(request: Request, settings: ServerSettings) -> Any:
    """The body is JSON whatever its Content-Type says."""
    body = await read_bytes(request, settings.max_body_size)
    if not body:
        raise RequestError("The body is empty; send JSON.")
    if "form" in request.headers.get("content-type", "") and re.match(rb"--|[\w%.-]+=", body[:100]):
        raise RequestError("The body is a form; send JSON.")
    return await parse_json(body, settings, "body")


async def read_bytes(request: Request, max_bytes: int) -> bytes | bytearray:
    """Without its compression. `max_bytes` holds both before that and after."""
    # Any other value is let pass: some Java clients put the name of a character set there.
    coding = request.headers.get("content-encoding", "").strip().lower()
    if coding in ("br", "zstd", "compress"):
        raise RequestError(f"The body's Content-Encoding is {coding}; use gzip, deflate or none.", status=415)
    _check_size(int(request.headers.get("content-length", 0)), max_bytes)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_size(len(body), max_bytes)
    if coding in ("gzip", "x-gzip", "deflate"):
        return await asyncio.to_thread(_inflate, body, coding, max_bytes)
    return body


def _inflate(body: bytearray, coding: str, max_bytes: int) -> bytes:
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        plain = inflater.decompress(body, max_bytes + 1)
    except zlib.error as error:
        raise RequestError(f"The body is not {coding}, as its Content-Encoding says ({error}).") from None
    _check_size(len(plain), max_bytes)
    if not inflater.eof or inflater.unused_data:
        raise RequestError(f"The body must be one whole {coding} stream; it is cut short, or goes on after that.")
    return plain


def _check_size(num_bytes: int, max_bytes: int) -> None:
    if num_bytes > max_bytes:
        raise RequestError(f"The body is larger than {max_bytes} bytes (--max-body-size).", status=413)


@cache
def _fields(kind: type[Body]) -> tuple[msgspec.structs.FieldInfo, ...]:
    return msgspec.structs.fields(kind)


def convert(name: str, value: Any, kind: Any) -> Any:
    """`value` as a `kind`, or a RequestError that blames `name`."""
    if isinstance(value, str) and kind in (bool, bool | None):
        value = _BOOLEAN_WORDS.get(value.lower(), value)
    try:
        return msgspec.convert(value, kind, strict=False)
    except UnicodeEncodeError:
        raise RequestError(f"{name} holds a lone surrogate, which is not text.", name) from None
    except msgspec.ValidationError as error:
        fault, _, place = str(error).partition(" - at `$")
    if wrong_type := re.fullmatch(r"Expected `(.+)`, got `(.+)`", fault):
        wanted = " or ".join(_WORDS_FOR_TYPES.get(each, each) for each in wrong_type[1].split(" | ") if each != "null")
        is_shown = not place and not isinstance(value, list | dict)
        found = f"{value!r:.60}" if is_shown else _WORDS_FOR_TYPES.get(wrong_type[2], wrong_type[2])
        raise RequestError(f"{name}{place.rstrip('`'):.80} must be {wanted}, not {found}.", name)
    raise RequestError(f"{name}{place.rstrip('`'):.80} is wrong: {fault:.200}.", name)
