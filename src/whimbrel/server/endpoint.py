"""A route, with what the OpenAPI document says of it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from whimbrel.server.sse import EVENTS
from whimbrel.serving.registry import ModelRegistry


@dataclass(frozen=True)
class Endpoint:
    method: str
    path: str
    handler: Callable[[Request], Awaitable[Response]]
    operation_id: str | None = None  # None keeps it out of the document
    summary: str = ""
    # Types that msgspec can describe: of the body, of the reply (None for plain text), and of a stream's events.
    takes: Any = None
    gives: Any = None
    streams: Any = None
    stream_type: str = EVENTS
    body_type: str = "application/json"
    # Other replies that a request may ask for: another type of JSON, and the media types of text.
    may_give: Any = None
    text_types: tuple[str, ...] = ()


def registry_of(request: Request) -> ModelRegistry:
    return request.app.state.registry
