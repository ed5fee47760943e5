"""Where calls stand in an answer. What each looks like is a matter of its `CallStyle`."""

import re
from dataclasses import dataclass
from typing import Any, Protocol

from whimbrel.replies.grammar.frame import Arguments, Frame, Keywords
from whimbrel.replies.grammar.lark import ANY_TEXT, ID, NAME, literal
from whimbrel.replies.phrases import is_tag, take_phrase, words_of
from whimbrel.replies.text_cursor import Reading, TextCursor
from whimbrel.replies.tools.request import Tools, is_name_character
from whimbrel.replies.vocabulary import Vocabulary

_STRAY_TAGS = ("<|python_tag|>", "<|python_start|>", "<|python_end|>")  # Llama may put these around its calls


class Writer(Protocol):
    def reasoning(self, text: str) -> None: ...

    def content(self, text: str) -> None: ...

    def call(self, name: str) -> None: ...

    def arguments(self, text: str) -> None:
        """More JSON text of the latest call."""


class CallStyle(Protocol):
    """One call: `head`, which has the NAME, then the arguments, then `tail`."""

    @property
    def head(self) -> str: ...

    @property
    def tail(self) -> str: ...

    @property
    def markers(self) -> tuple[str, ...]:
        """The fixed texts among the arguments."""

    @property
    def json_keys(self) -> tuple[str, str] | None:
        """Of the name and of the arguments, if a call is one JSON object."""

    def keywords(self, vocabulary: Vocabulary) -> Keywords | None:
        """None if a grammar writes the arguments as one JSON object."""

    def read(self, cursor: TextCursor, writer: Writer, tools: Tools, any_name: bool) -> Reading[bool]:
        """If it is no call, write nothing and give False."""


@dataclass(frozen=True)
class CallSyntax:
    opening: str  # before the first call
    style: CallStyle
    between: str  # two calls
    closing: str  # after the last


class ToolFormat:
    """Calls that start with a tag may stand anywhere in an answer. Others are calls only at its start."""

    result_opener = ""  # a model that writes this after a call is making up the result, and is stopped

    def __init__(self, syntax: CallSyntax, vocabulary: Vocabulary) -> None:
        self.syntax = syntax
        first_word = "".join(words_of(syntax.opening)[:1])
        self.opener = first_word if is_tag(first_word) else ""
        self._vocabulary = vocabulary
        style = syntax.style
        texts = (syntax.opening, syntax.between, syntax.closing, style.head, style.tail, *style.markers)
        self.phrases = [vocabulary.phrase(text) for text in texts]
        self._keywords = style.keywords(vocabulary)

    def for_template(self, messages: list[Any], tools: Tools | None) -> tuple[list[Any], list[Any] | None]:
        """The messages and tools as the chat template is to get them."""
        return messages, tools.listed if tools else None

    def grammar(self, tools: Tools, beside_json: bool) -> Frame:
        """Define `calls`, `ANY_PROSE`, and `free`: any answer whose calls are well formed."""
        style = self.syntax.style
        # Only two JSON schemas can share their start, so a bare call beside content in JSON is one too.
        within = style.json_keys if beside_json and not self.opener else None
        head, tail = ("", "") if within else (self._head_rule(), self._symbols(style.tail))
        calls, arguments = [], []
        for place, (name, schema) in enumerate(tools.schemas.items()):
            rule = f"arguments_{place}"
            calls.append(f"{head.replace(literal(NAME), ' '.join(map(literal, name)))} {rule} {tail}")
            arguments.append(Arguments(rule, name, schema, name in tools.strict_names, self._keywords, within))
        rules = [f"call: {' | '.join(calls)}", f"ANY_PROSE: {ANY_TEXT}", *self._rules_around_calls(tools.is_parallel)]
        return Frame("\n".join(rules), tuple(arguments))

    def _head_rule(self) -> str:
        return self._symbols(self.syntax.style.head)

    def _symbols(self, text: str) -> str:
        return self._vocabulary.phrase(text).symbols

    def _rules_around_calls(self, is_parallel: bool) -> list[str]:
        syntax = self.syntax
        more = f"({self._symbols(syntax.between)} call)*" if is_parallel and syntax.between else ""
        calls = f"call {more} {self._symbols(syntax.closing)}"
        if more and self.result_opener:  # else the line break before it would force one call after another
            calls += f' ("\\n" "\\n"? ({self._symbols(self.result_opener)})?)?'
        if not self.opener:
            first = ord((syntax.opening + syntax.style.head).lstrip()[0])
            prose = rf"PROSE: /\s*[^\x{{{first:x}}}\s](?s:.*)/"
            return [f"calls: {self._symbols(syntax.opening)} {calls}", "free: PROSE? | calls", prose]
        space, _, rest = syntax.opening.partition(self.opener)
        opener = self._vocabulary.phrase(self.opener)
        return [
            f"calls: {f'({self._symbols(space)})?' if space else ''} {opener.symbols} opened",
            f"opened: {self._symbols(rest)} {calls}",
            "free: PROSE | preface opened",
            f"PROSE: {opener.text_without()}",
            opener.rule_up_to("preface"),
        ]

    def read(self, cursor: TextCursor, writer: Writer, tools: Tools, ends: tuple[str, ...] = ()) -> Reading[None]:
        """Read an answer to its end, or to the end of the one call that it may make. `ends` close its content."""
        if not self.opener:
            if (yield from self._read_bare(cursor, writer, tools)) and not tools.is_parallel:
                return
            if ends:
                yield from cursor.copy_until(ends, writer.content)
            yield from cursor.copy_rest(writer.content)
            return
        rest_of_opening = self.syntax.opening.partition(self.opener)[2]
        reread = 0  # up to here
        while found := (yield from cursor.copy_until((self.opener, *ends), writer.content)):
            if not found.endswith(self.opener):
                continue
            start, inside = cursor.place - len(found), cursor.place
            is_opened = yield from take_phrase(cursor, rest_of_opening)
            # The tag leaves no doubt, so a call of an unknown tool is passed on, for the caller to correct.
            while is_opened and (yield from self._read_call(cursor, writer, tools, any_name=True)):
                start = cursor.place
                if not (yield from self._goes_on(cursor, writer)) or not tools.is_parallel:
                    break
                inside = cursor.place
            else:
                # A true call may start inside what proved to be none. But if any text could be read a third time,
                # an answer of nested false starts would take time by the square of its length.
                if inside >= reread:
                    reread, cursor.place = cursor.place, inside
                writer.content(cursor.text[start : cursor.place])
                continue
            if not tools.is_parallel:
                return
            yield from cursor.skip_space()
            if self.result_opener and (yield from cursor.take(self.result_opener)):
                return

    def _read_call(self, cursor: TextCursor, writer: Writer, tools: Tools, any_name: bool) -> Reading[bool]:
        yield from cursor.skip_space()
        if not (yield from self.syntax.style.read(cursor, writer, tools, any_name)):
            return False
        if not self.syntax.style.json_keys:
            yield from take_phrase(cursor, self.syntax.style.tail)
        return True

    def _goes_on(self, cursor: TextCursor, writer: Writer) -> Reading[bool]:
        """After a call: whether another follows within the same opening. If none does, pass the closing."""
        syntax = self.syntax
        closing, between = words_of(syntax.closing), words_of(syntax.between)
        if between != closing + words_of(syntax.opening):
            start = cursor.place
            if closing and not between and (yield from take_phrase(cursor, closing[0])):
                cursor.place = start
            elif (yield from take_phrase(cursor, syntax.between)):
                yield from cursor.skip_space()
                if (yield from cursor.peek()):
                    return True
                cursor.place = start
        if closing and not (yield from take_phrase(cursor, syntax.closing)):
            yield from self._pass_slip(cursor, writer)
        return False

    def _pass_slip(self, cursor: TextCursor, writer: Writer) -> Reading[None]:
        """A call ends with its closing's last word, or where the next starts. What a model says before is content."""
        closing, said = words_of(self.syntax.closing), list[str]()
        found = yield from cursor.copy_until((closing[-1], self.opener), said.append)
        if found.endswith(self.opener):
            cursor.place -= len(self.opener)
        text = "".join(said).strip()
        squeezed = "".join(text.split()).strip("}]),")
        expected = ["".join(words_of(each)).strip("}]),") for each in (self.syntax.closing, self.syntax.between)]
        if not any(squeezed in each for each in expected):
            writer.content(text)

    def _read_bare(self, cursor: TextCursor, writer: Writer, tools: Tools) -> Reading[bool]:
        """Whether there were calls. Only its name tells one from any other answer."""
        start = end = cursor.place
        while True:
            if end == start or not (yield from take_phrase(cursor, self.syntax.between)):
                yield from _skip_gap(cursor)
                if not (yield from take_phrase(cursor, self.syntax.opening)):
                    break
            if not (yield from self._read_call(cursor, writer, tools, any_name=False)):
                break
            end = cursor.place
            if not tools.is_parallel:
                return True
        cursor.place = end
        if end > start:
            yield from take_phrase(cursor, self.syntax.closing)
            yield from _skip_gap(cursor)
        return end > start


def _skip_gap(cursor: TextCursor) -> Reading[None]:
    start = None
    while start != cursor.place:
        start = cursor.place
        yield from cursor.take_while(lambda character: character in ";," or character.isspace())
        for tag in _STRAY_TAGS:
            yield from cursor.take(tag)


def read_name(cursor: TextCursor, after_name: str, tools: Tools, any_name: bool) -> Reading[str]:
    """A tool's name and the phrase after it. Empty if either is not there."""
    start = cursor.place
    name = yield from cursor.take_while(is_name_character)
    # The phrase may start with a character that names have too, as the ":0" after one of Kimi's.
    if joint := re.match(r"[.:/-]", after_name):
        name = name.rpartition(joint[0])[0]
        cursor.place = start + len(name)
    if not name or not (any_name or name in tools.schemas):
        return ""
    without_id = after_name.rpartition(ID)[2]  # models that were taught to write one often do not
    is_whole = (yield from take_phrase(cursor, after_name)) or (yield from take_phrase(cursor, without_id))
    return name if is_whole else ""
