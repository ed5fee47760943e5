"""Split a chat answer into thinking, content and tool calls, as it arrives."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from whimbrel.replies.chat_format import OutputFormat
from whimbrel.replies.phrases import take_phrase
from whimbrel.replies.text_cursor import Reading, TextCursor
from whimbrel.replies.tools.harmony import HarmonyToolFormat


@dataclass(frozen=True, slots=True)
class CallPiece:
    index: int  # of the call, among those of its answer
    name: str | None  # with its first piece
    arguments: str


class Parts(NamedTuple):
    reasoning: str
    content: str
    calls: tuple[CallPiece, ...]


def join_calls(pieces: Iterable[CallPiece]) -> tuple[CallPiece, ...]:
    firsts: dict[int, CallPiece] = {}
    arguments: dict[int, list[str]] = {}
    for piece in pieces:
        firsts.setdefault(piece.index, piece)
        arguments.setdefault(piece.index, []).append(piece.arguments)
    return tuple(replace(first, arguments="".join(arguments[index])) for index, first in firsts.items())


class MessageReader:
    def __init__(self, form: OutputFormat) -> None:
        self._form = form
        self._cursor = TextCursor()
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: list[CallPiece] = []
        self._reading = self._read()
        self.num_calls = 0
        self.is_done = False  # before the text ends, if the one call that was allowed has been made

    def push(self, text: str, is_last: bool = False) -> None:
        self._cursor.append(text)
        self._cursor.is_whole = is_last
        self.is_done = next(self._reading, True) is True

    def take(self) -> Parts:
        """What has become certain since the last time."""
        parts = Parts("".join(self._reasoning), "".join(self._content), join_calls(self._calls))
        for each in (self._reasoning, self._content, self._calls):
            each.clear()
        return parts

    def reasoning(self, text: str) -> None:
        self._reasoning.append(text)

    def content(self, text: str) -> None:
        if not self._form.must_call:  # else it is the start of a call that was cut off before its name
            self._content.append(text)

    def call(self, name: str) -> None:
        self._calls.append(CallPiece(self.num_calls, name, ""))
        self.num_calls += 1

    def arguments(self, text: str) -> None:
        self._calls.append(CallPiece(self.num_calls - 1, None, text))

    def _read(self) -> Reading[None]:
        form, cursor = self._form, self._cursor
        if isinstance(form.tool_format, HarmonyToolFormat):
            yield from form.tool_format.read_channels(cursor, self, form.tools, form.is_begun)
            return
        if form.thinking:
            yield from form.thinking.read(cursor, self.reasoning, form.is_held)
        ends: tuple[str, ...] = ()
        if form.envelope:
            yield from take_phrase(cursor, form.envelope.opener.text)
            ends = form.envelope.ends
        if form.tools and not (form.has_shape and (yield from self._is_shaped())):
            yield from form.tool_format.read(cursor, self, form.tools, ends)
            return
        if ends:
            yield from cursor.copy_until(ends, self.content)
        yield from cursor.copy_rest(self.content)

    def _is_shaped(self) -> Reading[bool]:
        """Content of a given shape is all of its answer, and a marker inside it is only text."""
        cursor, start = self._cursor, self._cursor.place
        opener = self._form.tool_format.opener
        is_call = not opener or (yield from take_phrase(cursor, opener))
        cursor.place = start
        return not is_call
