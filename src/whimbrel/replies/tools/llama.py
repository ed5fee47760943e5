"""Llama 3 and 4: an answer that is {"name": "f", "parameters": {"a": 1}}, or several of them."""

from collections.abc import Collection
from typing import Any

from whimbrel.replies.grammar.lark import literal
from whimbrel.replies.text_cursor import Reading, TextCursor
from whimbrel.replies.tools.base import ToolFormat, Writer, calls_of
from whimbrel.replies.tools.json_call import read_json_call
from whimbrel.replies.tools.request import Tools

_TAGS = ("<|python_tag|>", "<|python_start|>", "<|python_end|>")  # a model may put these around its calls


class LlamaToolFormat(ToolFormat):
    marker_texts = ()

    @staticmethod
    def is_in(template: str) -> bool:
        return "ipython" in template and '"parameters"' in template.replace("\\", "")

    def call_rule(self, name: str, arguments: str) -> str:
        before = literal(f'{{"name": "{name}", "parameters": ')
        return f'{before} {arguments} "}}"'

    def read_call(self, cursor: TextCursor, writer: Writer, names: Collection[str]) -> Reading[bool]:
        # Only the name tells a call from any other answer in JSON.
        return read_json_call(cursor, writer, names.__contains__)

    def for_template(self, messages: list[Any], tools: Tools | None) -> tuple[list[Any], list[Any] | None]:
        """Llama 3's template refuses a message with two calls."""
        split = []
        for message in messages:
            calls = calls_of(message)
            split.append(message | {"tool_calls": calls[:1]} if calls else message)
            split += [{"role": message.get("role"), "tool_calls": [call]} for call in calls[1:]]
        return super().for_template(split, tools)

    def rules(self, is_parallel: bool) -> str:
        more = '("; " call)*' if is_parallel else ""
        return f"calls: call {more}\nfree: PROSE? | calls\nPROSE: /\\s*[^{{\\s](?s:.*)/"

    def read(self, cursor: TextCursor, writer: Writer, names: Collection[str], is_parallel: bool) -> Reading[None]:
        start = cursor.place
        yield from _skip_gap(cursor)
        while (yield from self.read_call(cursor, writer, names)):
            if not is_parallel:
                return
            yield from _skip_gap(cursor)
            start = cursor.place
        cursor.place = start
        yield from cursor.copy_rest(writer.content)


def _skip_gap(cursor: TextCursor) -> Reading[None]:
    start = None
    while start != cursor.place:
        start = cursor.place
        yield from cursor.take_while(lambda character: character in ";," or character.isspace())
        for tag in _TAGS:
            yield from cursor.take(tag)
