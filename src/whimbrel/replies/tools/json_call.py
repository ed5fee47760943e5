"""A call that is one JSON object, with a name and arguments."""

import json
from collections.abc import Callable

from whimbrel.replies.text_cursor import Reading, Tape, Write
from whimbrel.replies.tools.base import Writer

_ARGUMENT_KEYS = ("arguments", "parameters")


def read_json_call(tape: Tape, writer: Writer, is_tool: Callable[[str], bool]) -> Reading[bool]:
    """The call starts as soon as its name is known, and its arguments are passed on as they come."""
    if not (yield from tape.take("{")):
        return False
    is_named, arguments = False, None
    while (key := (yield from _read_key(tape))) is not None:
        if key in _ARGUMENT_KEYS and arguments is None:
            if is_named and (yield from tape.peek()) == "{":
                arguments = ""
                yield from _copy_value(tape, writer.arguments)
            else:  # before the name, or as a string that holds the JSON
                arguments = yield from _read_value(tape)
                arguments = _string(arguments) or arguments
        elif key == "name" and not is_named:
            name = _string((yield from _read_value(tape)))
            if name is None or not is_tool(name):
                return False
            writer.call(name)
            is_named = True
        else:
            yield from _read_value(tape)
        if is_named and arguments:
            writer.arguments("{}" if arguments == "null" else arguments)
            arguments = ""
    if is_named and (yield from tape.take("}")) and arguments is None:
        writer.arguments("{}")
    return is_named


def copy_string(tape: Tape, write: Write) -> Reading[None]:
    """From its opening quote, which comes next."""
    write((yield from tape.next()))
    while character := (yield from tape.next()):
        write(character if character >= " " else json.dumps(character)[1:-1])  # models write raw line breaks
        if character == "\\":
            write((yield from tape.next()))
        elif character == '"':
            return


def _read_key(tape: Tape) -> Reading[str | None]:
    yield from tape.take_while(lambda character: character == "," or character.isspace())
    if (yield from tape.peek()) != '"':
        return None
    key = _string((yield from _read_value(tape)))
    yield from tape.skip_space()
    if not (yield from tape.take(":")):
        return None
    yield from tape.skip_space()
    return key if (yield from tape.peek()) else None


def _read_value(tape: Tape) -> Reading[str]:
    parts: list[str] = []
    yield from _copy_value(tape, parts.append)
    return "".join(parts)


def _copy_value(tape: Tape, write: Write) -> Reading[None]:
    depth = 0
    # Outside a string, "<" is the marker that closes a call whose brackets do not balance.
    while (character := (yield from tape.peek())) not in ("", "<") and (depth or character not in ",]}"):
        if character == '"':
            yield from copy_string(tape, write)
        else:
            write((yield from tape.next()))
            depth += (character in "[{") - (character in "]}")
        if not depth and character in '"]}':
            return


def _string(text: str) -> str | None:
    try:
        # Encoded and back, since an escape can spell a lone surrogate, which no reply could carry.
        return json.loads(text).encode().decode() if text.startswith('"') else None
    except ValueError:
        return None
