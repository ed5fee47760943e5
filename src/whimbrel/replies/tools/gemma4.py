"""Gemma 4: <|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>"""

import json
import re
from collections.abc import Collection

from whimbrel.replies.grammar.lark import literal
from whimbrel.replies.text_cursor import Reading, TextCursor, Write
from whimbrel.replies.tools.base import ToolFormat, Writer
from whimbrel.replies.tools.json_call import copy_string
from whimbrel.replies.tools.request import is_name_character

_QUOTE = '<|"|>'
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as the template prints them


class Gemma4ToolFormat(ToolFormat):
    marker_texts = ("<|tool_call>", "<tool_call|>", _QUOTE)

    @staticmethod
    def is_in(template: str) -> bool:
        return "<|tool_call>" in template

    def call_rule(self, name: str, arguments: str) -> str:
        """Arguments that are held to a schema are plain JSON, which the reader takes too."""
        return f"{literal(f'call:{name}')} {arguments}"

    def read_call(self, cursor: TextCursor, writer: Writer, names: Collection[str]) -> Reading[bool]:
        if not (yield from cursor.take("call:")):
            return False
        name = yield from cursor.take_while(is_name_character)
        if not name or (yield from cursor.peek()) != "{":
            return False
        writer.call(name)
        yield from _copy_as_json(cursor, writer.arguments)
        return True


def _copy_as_json(cursor: TextCursor, write: Write) -> Reading[None]:
    depth = 0
    while character := (yield from cursor.peek()):
        if character == '"':
            yield from copy_string(cursor, write)
        elif (yield from cursor.take(_QUOTE)):
            write('"')
            if (yield from cursor.copy_until(_QUOTE, lambda text: write(literal(text)[1:-1]), keep_space=True)):
                write('"')
        elif character == "<":
            return
        elif character in "{}[],:" or character.isspace():
            write((yield from cursor.next()))
            depth += (character in "[{") - (character in "]}")
            if not depth:
                return
        else:
            word = (yield from cursor.take_while(lambda character: character not in '{}[],:<"')).strip()
            value = _PYTHON_WORDS.get(word, word)
            if following := (yield from cursor.peek()):
                write(value if following != ":" and _SCALAR.fullmatch(value) else json.dumps(word, ensure_ascii=False))
