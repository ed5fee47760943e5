"""Text that is still arriving, for parsers that are written as if it were all there.

A parser is a generator, and `yield from` a tape's method waits until the text settles the question. So what a
parser makes of a text cannot depend on the parts that it came in, and streamed and whole replies agree.
"""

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

    def copy_until(self, marker: str, write: Write, keep_space: bool = False) -> Reading[str]:
        """Write what comes before `marker`. Gives back the marker, with the space before it, or "" at the end."""
        searched = self.place  # what lies between the two is white space, held back
        while (found := self.text.find(marker, searched)) < 0 and not self.is_whole:
            starts = range(max(searched, len(self.text) - len(marker) + 1), len(self.text))
            end = next((start for start in starts if marker.startswith(self.text[start:])), len(self.text))
            if keep_space or self.text[searched:end].strip():
                self._copy(end, write, keep_space)
            searched = end
            yield
        if found < 0:
            self._copy(len(self.text), write, keep_space=True)
            return ""
        self._copy(found, write, keep_space)
        start, self.place = self.place, found + len(marker)
        return self.text[start : self.place]

    def copy_rest(self, write: Write) -> Reading[None]:
        while (yield from self.peek()):
            self._copy(len(self.text), write, keep_space=True)

    def _copy(self, end: int, write: Write, keep_space: bool) -> None:
        text = self.text[self.place : end]
        if text := text if keep_space else text.rstrip():
            self.place += len(text)
            write(text)
