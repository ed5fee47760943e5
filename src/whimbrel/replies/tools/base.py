"""What every format of tool calls does."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Protocol

from whimbrel.replies.grammar.lark import Marker
from whimbrel.replies.text_cursor import Reading, TextCursor
from whimbrel.replies.tools.request import Tools
from whimbrel.replies.vocabulary import Vocabulary


class Writer(Protocol):
    def content(self, text: str) -> None: ...

    def call(self, name: str) -> None: ...

    def arguments(self, text: str) -> None:
        """More JSON text of the latest call."""


class ToolFormat:
    """Calls that each stand between two markers, anywhere in an answer."""

    marker_texts: ClassVar[tuple[str, ...]]  # the opener, the closer, and any others
    separator: ClassVar[str] = ""  # between two calls, in Lark

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.markers: list[Marker] = [vocabulary.marker(text) for text in self.marker_texts]

    @staticmethod
    def is_in(template: str) -> bool:
        raise NotImplementedError

    def call_rule(self, name: str, arguments: str) -> str:
        """Lark for what stands between the markers. `arguments` is the name of a rule."""
        raise NotImplementedError

    def read_call(self, cursor: TextCursor, writer: Writer, names: Collection[str]) -> Reading[bool]:
        """Read what `call_rule` describes. If it is no call, write nothing and give False."""
        raise NotImplementedError

    def for_template(self, messages: list[Any], tools: Tools | None) -> tuple[list[Any], list[Any] | None]:
        """The messages and tools as the chat template is to get them."""
        return messages, tools.listed if tools else None

    def rules(self, is_parallel: bool) -> str:
        """From `call`, define `calls`, and `free`: any answer whose calls are well formed."""
        opener, closer = self.markers[:2]
        more = f"({self.separator} {opener.symbol} call {closer.symbol})*" if is_parallel else ""
        rules = [
            f"calls: {opener.symbol} opened",
            f"opened: call {closer.symbol} {more}",
            "free: PROSE? | preface opened",
            f"PROSE: {opener.other_text}",
            opener.rule_up_to("preface"),
        ]
        return "\n".join(rules)

    def read(self, cursor: TextCursor, writer: Writer, names: Collection[str], is_parallel: bool) -> Reading[None]:
        """Read an answer to its end, or to the end of its first call."""
        opener, closer = self.marker_texts[:2]
        reread = 0  # up to here
        while opening := (yield from cursor.copy_until(opener, writer.content)):
            start = cursor.place
            yield from cursor.skip_space()
            if not (yield from self.read_call(cursor, writer, names)):
                # A true call may start inside what proved to be none. But if any text could be read a third time,
                # an answer of nested false starts would take time by the square of its length.
                if start >= reread:
                    reread, cursor.place = cursor.place, start
                writer.content(opening + cursor.text[start : cursor.place])
                continue
            # A call ends at its closer, whatever a model left before that; the opener does too if that is missing.
            while not (yield from cursor.take(closer)) and (yield from cursor.peek()):
                if (yield from cursor.take(opener)):
                    cursor.place -= len(opener)
                    break
                cursor.place += 1
            if not is_parallel:
                return
            yield from cursor.skip_space()


def calls_of(message: Any) -> list[Any]:
    """Of a message that nothing has checked yet."""
    calls = message.get("tool_calls") if isinstance(message, Mapping) else None
    return calls if isinstance(calls, list) else []
