"""A call that is one JSON object, with a name and arguments."""

import json
from collections.abc import Callable

from whimbrel.replies.text_cursor import Reading, TextCursor, Write
from whimbrel.replies.tools.base import Writer

_ARGUMENT_KEYS = ("arguments", "parameters")


def read_json_call(cursor: TextCursor, writer: Writer, is_tool: Callable[[str], bool]) -> Reading[bool]:
    """The call starts as soon as its name is known, and its arguments are passed on as they come."""
    if not (yield from cursor.take("{")):
        return False
    is_named, arguments = False, None
    while (key := (yield from _read_key(cursor))) is not None:
        if key in _ARGUMENT_KEYS and arguments is None:
            if is_named and (yield from cursor.peek()) == "{":
                arguments = ""
                yield from _copy_value(cursor, writer.arguments)
            else:  # before the name, or as a string that holds the JSON
                arguments = yield from _read_value(cursor)
                arguments = _string(arguments) or arguments
        elif key == "name" and not is_named:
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


def copy_string(cursor: TextCursor, write: Write) -> Reading[None]:
    """From its opening quote, which comes next."""
    write((yield from cursor.next()))
    while character := (yield from cursor.next()):
        write(character if character >= " " else json.dumps(character)[1:-1])  # models write raw line breaks
        if character == "\\":
            write((yield from cursor.next()))
        elif character == '"':
            return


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
