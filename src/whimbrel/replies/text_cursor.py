"""Text that is still arriving, for parsers that are written as if it were all there.

A parser is a generator, and `yield from` a cursor's method waits until the text settles the question. So what a
parser makes of a text cannot depend on the parts that it came in, and streamed and whole replies agree.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Write: TypeAlias = Callable[[str], None]


class TextCursor:
    def __init__(self) -> None:
        self.text = ""
        self.place = 0  # a parser may set it back
        self.is_whole = False

    def append(self, more: str) -> None:
        # CPython grows a string in place only if a local variable alone holds it; else each token would copy it all.
        text, self.text = self.text, ""
        text += more
        self.text = text

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self.place == len(self.text) and not self.is_whole:
            yield
        return self.text[self.place : self.place + 1]

    def next(self) -> Reading[str]:
        character = yield from self.peek()
        self.place += len(character)
        return character

    def take(self, literal: str) -> Reading[bool]:
        """Pass `literal` if it comes next."""
        while (ahead := self.text[self.place : self.place + len(literal)]) != literal:
            if self.is_whole or not literal.startswith(ahead):
                return False
            yield
        self.place += len(literal)
        return True

    def take_while(self, is_wanted: Callable[[str], bool]) -> Reading[str]:
        start = self.place
        while (character := (yield from self.peek())) and is_wanted(character):
            self.place += 1
        return self.text[start : self.place]

    def skip_space(self) -> Reading[str]:
        return self.take_while(str.isspace)

    def copy_until(self, markers: str | tuple[str, ...], write: Write, keep_space: bool = False) -> Reading[str]:
        """Write what comes before the first of the markers. Gives it back with the space before it; "" at the end."""
        markers = (markers,) if isinstance(markers, str) else markers
        pattern = re.compile("|".join(map(re.escape, markers)))
        searched = self.place  # what lies between the two is white space, held back
        while True:
            found = pattern.search(self.text, searched)
            end = self._start_of_unfinished(markers, searched)
            if self.is_whole or (found and found.start() < end):
                break
            if keep_space or self.text[searched:end].strip():
                self._copy(end, write, keep_space)
            searched = end
            yield
        if not found:
            self._copy(len(self.text), write, keep_space=True)
            return ""
        self._copy(found.start(), write, keep_space)
        start, self.place = self.place, found.end()
        return self.text[start : self.place]

    def copy_rest(self, write: Write) -> Reading[None]:
        while (yield from self.peek()):
            self._copy(len(self.text), write, keep_space=True)

    def _start_of_unfinished(self, markers: tuple[str, ...], earliest: int) -> int:
        """Where the text ends in the start of a marker; its length if it does not."""
        for start in range(max(earliest, len(self.text) - max(map(len, markers)) + 1), len(self.text)):
            tail = self.text[start:]
            for marker in markers:
                if marker.startswith(tail) and marker != tail:
                    return start
        return len(self.text)

    def _copy(self, end: int, write: Write, keep_space: bool) -> None:
        text = self.text[self.place : end]
        if text := text if keep_space else text.rstrip():
            self.place += len(text)
            write(text)
