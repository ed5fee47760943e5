"""A call that is one JSON object: {"name": "f", "arguments": {"a": 1}}"""

import json
from collections.abc import Callable
from dataclasses import dataclass

from whimbrel.replies.text_cursor import Reading, TextCursor, Write
from whimbrel.replies.tools.base import Writer
from whimbrel.replies.tools.literals import copy_string
from whimbrel.replies.tools.request import Tools
from whimbrel.replies.vocabulary import Vocabulary


@dataclass(frozen=True)
class JsonCall:
    head: str
    tail: str
    json_keys: tuple[str, str]
    markers: tuple[str, ...] = ()

    def keywords(self, vocabulary: Vocabulary) -> None:
        return None

    def read(self, cursor: TextCursor, writer: Writer, tools: Tools, any_name: bool) -> Reading[bool]:
        name_key, arguments_key = self.json_keys
        is_tool = bool if any_name else tools.schemas.__contains__
        return _read_call(cursor, writer, is_tool, name_key, (arguments_key, "arguments", "parameters"))


def _read_call(
    cursor: TextCursor, writer: Writer, is_tool: Callable[[str], bool], name_key: str, argument_keys: tuple[str, ...]
) -> Reading[bool]:
    """The call starts as soon as its name is known, and its arguments are passed on as they come."""
    if not (yield from cursor.take("{")):
        return False
    is_named, arguments = False, None
    while (key := (yield from _read_key(cursor))) is not None:
        if key in argument_keys and arguments is None:
            if is_named and (yield from cursor.peek()) == "{":
                arguments = ""
                yield from _copy_value(cursor, writer.arguments)
            else:  # before the name, or as a string that holds the JSON
                arguments = yield from _read_value(cursor)
                arguments = _string(arguments) or arguments
        elif key == name_key and not is_named:
            name = _string((yield from _read_value(cursor)))
            if name is None or not is_tool(name):
                return False
            writer.call(name)
            is_named = True
        else:
            yield from _read_value(cursor)
        if is_named and arguments:
            writer.arguments("{}" if arguments == "null" else arguments)
            arguments = ""
    if is_named and (yield from cursor.take("}")) and arguments is None:
        writer.arguments("{}")
    return is_named


def _read_key(cursor: TextCursor) -> Reading[str | None]:
    yield from cursor.take_while(lambda character: character == "," or character.isspace())
    if (yield from cursor.peek()) != '"':
        return None
    key = _string((yield from _read_value(cursor)))
    yield from cursor.skip_space()
    if not (yield from cursor.take(":")):
        return None
    yield from cursor.skip_space()
    return key if (yield from cursor.peek()) else None


def _read_value(cursor: TextCursor) -> Reading[str]:
    parts: list[str] = []
    yield from _copy_value(cursor, parts.append)
    return "".join(parts)


def _copy_value(cursor: TextCursor, write: Write) -> Reading[None]:
    depth = 0
    # Outside a string, "<" is the marker that closes a call whose brackets do not balance.
    while (character := (yield from cursor.peek())) not in ("", "<") and (depth or character not in ",]}"):
        if character == '"':
            yield from copy_string(cursor, write)
        else:
            write((yield from cursor.next()))
            depth += (character in "[{") - (character in "]}")
        if not depth and character in '"]}':
            return


def _string(text: str) -> str | None:
    try:
        # Encoded and back, since an escape can spell a lone surrogate, which no reply could carry.
        return json.loads(text).encode().decode() if text.startswith('"') else None
    except ValueError:
        return None
