"""A content part that knows where its client wrote it."""

from collections.abc import Mapping
from typing import Any


class PlacedPart(dict[str, Any]):
    """For a protocol whose body is not laid out as `messages` are. An error about the part names `place`."""

    def __init__(self, place: str, fields: Mapping[str, Any]) -> None:
        super().__init__(fields)
        self.place = place


def has_part_at(messages: list[Any], place: str) -> bool:
    contents = (message.get("content") for message in messages if isinstance(message, Mapping))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return any(isinstance(part, PlacedPart) and part.place == place for part in parts)
