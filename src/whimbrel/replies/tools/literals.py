"""Copy values to JSON as they arrive, from JSON itself, from Python's literals and from Gemma's."""

import json
import re

from whimbrel.replies.text_cursor import Reading, TextCursor, Write

NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
WORDS = {"True": "true", "False": "false", "None": "null"} | {word: word for word in ("true", "false", "null")}
_ESCAPES = {"'": "'", "x": "\\u00", **{letter: f"\\{letter}" for letter in '"\\/bfnrtu'}}
_CLOSERS = {"{": "}", "[": "]"}


def escaped(text: str) -> str:
    """As it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def copy_string(cursor: TextCursor, write: Write, may_be_triple: bool = False) -> Reading[None]:
    """From its opening quote, which comes next."""
    quote = yield from cursor.next()
    if may_be_triple and (yield from cursor.take(quote * 2)):
        quote *= 3
    write('"')
    while not (yield from cursor.take(quote)):
        character = yield from cursor.next()
        if character == "\\" and (character := (yield from cursor.next())):
            write(_ESCAPES.get(character) or escaped(f"\\{character}"))
        elif character:
            write(escaped(character))  # models write raw line breaks
        else:
            return
    write('"')


def copy_object(cursor: TextCursor, write: Write, quote: str = "", is_python: bool = False) -> Reading[None]:
    """From just inside its opening bracket. `quote` is a marker that stands around strings without escapes."""
    openers, marks = ("{[(", "{}[](),:=") if is_python else ("{[", "{}[],:")
    closers, gap = ["}"], ""
    write("{")
    while closers and (character := (yield from cursor.peek())):
        if character == "," or character.isspace():
            gap += yield from cursor.next()
            continue
        is_closer = character in marks and character in "}])"
        write(gap.replace(",", "") if is_closer else gap)  # JSON has no comma after the last item
        gap = ""
        if quote and (yield from cursor.take(quote)):
            write('"')
            if (yield from cursor.copy_until(quote, lambda text: write(escaped(text)), keep_space=True)):
                write('"')
        elif character in "\"'":
            yield from copy_string(cursor, write, may_be_triple=is_python)
        elif character == "<":  # the marker that closes a call whose brackets do not balance
            return
        elif character in marks:
            cursor.place += 1
            if character in openers:
                opener = "{" if character == "{" else "["
                closers.append(_CLOSERS[opener])
                write(opener)
            else:
                write(closers.pop() if is_closer else ":")
        else:
            yield from _copy_word(cursor, write, marks)


def _copy_word(cursor: TextCursor, write: Write, marks: str) -> Reading[None]:
    word = (yield from cursor.take_while(lambda character: character not in f'{marks}<"')).strip()
    following = yield from cursor.peek()
    if not following:
        return  # it may have been cut off
    is_scalar = following not in ":=" and (word in WORDS or NUMBER.fullmatch(word))
    write(WORDS.get(word, word) if is_scalar else f'"{escaped(word)}"')
