"""The fixed texts around thinking and calls, word by word. A word is a tag, a wildcard, or what stands between."""

import re
from collections.abc import Sequence
from functools import lru_cache

from whimbrel.replies.grammar.lark import ID, NAME, NUMBER
from whimbrel.replies.text_cursor import Reading, TextCursor
from whimbrel.replies.tools.request import is_name_character

_WILD = NAME + ID + NUMBER
_WORD = re.compile(rf"[{_WILD}]|\s+|<[^<>\s{_WILD}]*>?|\[[A-Z_/]+\]|\[|[^\s<\[{_WILD}]+")


def pieces_of(text: str) -> list[str]:
    """Its words, and the white space between them."""
    return _WORD.findall(text)


@lru_cache(256)
def words_of(phrase: str) -> tuple[str, ...]:
    return tuple(piece for piece in pieces_of(phrase) if not piece.isspace())


def is_tag(word: str) -> bool:
    return len(word) > 2 and word[0] in "<["


def common_start(one: str, other: str) -> str:
    """In whole words."""
    return "".join(_common(pieces_of(one), pieces_of(other)))


def common_end(one: str, other: str) -> str:
    return "".join(_common(pieces_of(one)[::-1], pieces_of(other)[::-1])[::-1])


def _common(one: Sequence[str], other: Sequence[str]) -> Sequence[str]:
    pairs = enumerate(zip(one, other, strict=False))
    return one[: next((place for place, (left, right) in pairs if left != right), min(len(one), len(other)))]


def take_phrase(cursor: TextCursor, phrase: str) -> Reading[bool]:
    """Pass the phrase if it comes next, with any white space before its words, and its own after the last."""
    start = cursor.place
    for word in words_of(phrase):
        yield from cursor.skip_space()
        if not (yield from _take_word(cursor, word)):
            cursor.place = start
            return False
    yield from cursor.take(phrase[len(phrase.rstrip()) :])
    return True


def _take_word(cursor: TextCursor, word: str) -> Reading[bool]:
    if word in (NAME, ID, NUMBER):
        return bool((yield from cursor.take_while(str.isdigit if word == NUMBER else is_name_character)))
    return (yield from cursor.take(word))
