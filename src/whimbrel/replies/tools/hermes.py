"""Qwen and Hermes: <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>"""

from collections.abc import Collection

from whimbrel.replies.grammar.lark import literal
from whimbrel.replies.text_cursor import Reading, TextCursor
from whimbrel.replies.tools.base import ToolFormat, Writer
from whimbrel.replies.tools.json_call import read_json_call


class HermesToolFormat(ToolFormat):
    marker_texts = ("<tool_call>", "</tool_call>")
    separator = literal("\n")

    @staticmethod
    def is_in(template: str) -> bool:
        return "<tool_call>" in template and "<function=" not in template  # Qwen3-Coder has XML inside

    def call_rule(self, name: str, arguments: str) -> str:
        before, after = literal(f'\n{{"name": "{name}", "arguments": '), literal("}\n")
        return f"{before} {arguments} {after}"

    def read_call(self, cursor: TextCursor, writer: Writer, names: Collection[str]) -> Reading[bool]:
        # The marker leaves no doubt, so a call of an unknown tool is passed on, for the caller to correct.
        return read_json_call(cursor, writer, bool)
