"""gpt-oss's Harmony: an answer is a row of messages, each with a header that says what it is.

    <|channel|>analysis<|message|>thinking<|end|>
    <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>

The model words a header in more ways than its template shows, so this is read by its rules, and not by example.
"""

import re

from whimbrel.replies.grammar.lark import NAME
from whimbrel.replies.text_cursor import Reading, TextCursor
from whimbrel.replies.tools.base import CallSyntax, ToolFormat, Writer
from whimbrel.replies.tools.literals import copy_object
from whimbrel.replies.tools.named_call import NamedCall
from whimbrel.replies.tools.request import Tools
from whimbrel.replies.vocabulary import Vocabulary

_MESSAGE = "<|message|>"
_MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_OWN_HEAD = f"<|channel|>commentary to=functions.{NAME} <|constrain|>json{_MESSAGE}"  # as the model likes it best
_RECIPIENT = re.compile(r"\bto=(functions\.)?([\w.:/-]+)", re.ASCII)
_HEADER_STARTS = ("<|", "to=")


class HarmonyToolFormat(ToolFormat):
    def __init__(self, shown: CallSyntax, vocabulary: Vocabulary) -> None:
        super().__init__(CallSyntax("", NamedCall(""), "", shown.closing), vocabulary)
        self._heads = (_OWN_HEAD, shown.opening + shown.style.head)
        self.phrases = [vocabulary.phrase("".join(["<|start|>", *self._heads, *_MESSAGE_ENDS]))]

    @staticmethod
    def is_shown_by(syntax: CallSyntax) -> bool:
        head = syntax.opening + syntax.style.head
        return all(part in head for part in ("<|channel|>", "to=functions.", _MESSAGE))

    def _head_rule(self) -> str:
        return f"({' | '.join(map(self._symbols, self._heads))})"

    def read_channels(self, cursor: TextCursor, writer: Writer, tools: Tools | None, is_begun: bool) -> Reading[None]:
        """`is_begun` if the prompt ends inside a message."""
        has_written = {writer.reasoning: False, writer.content: False}
        while (yield from cursor.peek()):
            header = "" if is_begun else (yield from _read_header(cursor))
            is_begun = False
            recipient = _RECIPIENT.search(header)
            if tools and recipient and (recipient[1] or recipient[2] in tools.schemas):
                yield from cursor.skip_space()
                if (yield from cursor.take("{")):
                    writer.call(recipient[2])
                    yield from copy_object(cursor, writer.arguments)
                    if not tools.is_parallel:
                        return
                    yield from cursor.copy_until(_MESSAGE_ENDS, writer.content)
                    continue
            write = writer.reasoning if "<|channel|>analysis" in header and not recipient else writer.content
            if has_written[write] and (yield from cursor.peek()):
                write("\n")
            has_written[write] = True
            if recipient:  # a call that cannot be passed on
                write(f"{recipient[0]} ")
            yield from cursor.copy_until(_MESSAGE_ENDS, write, keep_space=True)


def _read_header(cursor: TextCursor) -> Reading[str]:
    """Empty if the message has none."""
    start = cursor.place
    yield from cursor.skip_space()
    for beginning in _HEADER_STARTS:
        if (yield from cursor.take(beginning)):
            parts = [beginning]
            yield from cursor.copy_until(_MESSAGE, parts.append)
            return "".join(parts)
    cursor.place = start
    return ""
