"""A name, and then all the arguments in one pair of brackets.

f[ARGS]{"a": 1}            Mistral, DeepSeek, Kimi
call:f{a:<|"|>text<|"|>}   Gemma 4
f(a="text", b=True)        Python's way
"""

from dataclasses import dataclass

from whimbrel.core.json_schema import TYPES
from whimbrel.replies.grammar.frame import Keywords
from whimbrel.replies.grammar.lark import NAME
from whimbrel.replies.text_cursor import Reading, TextCursor
from whimbrel.replies.tools.base import Writer, read_name
from whimbrel.replies.tools.literals import copy_object
from whimbrel.replies.tools.request import Tools
from whimbrel.replies.vocabulary import Vocabulary


@dataclass(frozen=True)
class NamedCall:
    """Under a grammar the arguments are plain JSON, which the reader takes too."""

    after_name: str
    quote: str = ""  # a marker that stands around strings
    tail: str = ""
    json_keys: None = None

    @property
    def head(self) -> str:
        return NAME + self.after_name

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.quote,)

    def keywords(self, vocabulary: Vocabulary) -> None:
        return None

    def read(self, cursor: TextCursor, writer: Writer, tools: Tools, any_name: bool) -> Reading[bool]:
        name = yield from read_name(cursor, self.after_name, tools, any_name)
        yield from cursor.skip_space()
        if not name or not (yield from cursor.take("{")):
            return False
        writer.call(name)
        yield from copy_object(cursor, writer.arguments, self.quote)
        return True


@dataclass(frozen=True)
class PythonCall:
    head: str = f"{NAME}("
    tail: str = ")"
    markers: tuple[str, ...] = ()
    json_keys: None = None

    def keywords(self, vocabulary: Vocabulary) -> Keywords:
        return Keywords("", dict.fromkeys(TYPES, '"="'), '"," " "')

    def read(self, cursor: TextCursor, writer: Writer, tools: Tools, any_name: bool) -> Reading[bool]:
        name = yield from read_name(cursor, "(", tools, any_name)
        if not name:
            return False
        start = cursor.place
        yield from cursor.skip_space()
        key = yield from cursor.take_while(lambda character: character not in "=(),\"'<\n")
        if (yield from cursor.peek()) != ("=" if key else ")"):  # a value without its key has no place in JSON
            return False
        cursor.place = start
        writer.call(name)
        yield from copy_object(cursor, writer.arguments, is_python=True)
        return True
