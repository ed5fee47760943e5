"""A name, and then each argument between tags. A string has no quotes, so only the schema tells it from a number.

<function=f><parameter=a>1</parameter>          Qwen3-Coder, Qwen3.5, Nemotron
f<arg_key>a</arg_key><arg_value>1</arg_value>   GLM
"""

import ast
import json
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from whimbrel.core.json_schema import property_types, type_of
from whimbrel.replies.grammar.frame import Keywords
from whimbrel.replies.grammar.lark import NAME
from whimbrel.replies.phrases import take_phrase, words_of
from whimbrel.replies.text_cursor import Reading, TextCursor, Write
from whimbrel.replies.tools.base import Writer, read_name
from whimbrel.replies.tools.literals import NUMBER, WORDS, escaped
from whimbrel.replies.tools.request import Tools
from whimbrel.replies.vocabulary import Vocabulary

CDATA = "<![CDATA["
_MAX_KEY_CHARACTERS = 256
_MAX_WATCHED_KEYS = 32  # each is looked for after every token of a value


@dataclass(frozen=True)
class TaggedCall:
    after_name: str
    before_key: str
    after_key: dict[str, str]  # by the JSON type of the value; in most templates all are the same
    after_value: str
    gaps: tuple[str, ...]  # the white space that the template puts before an argument
    followers: tuple[str, ...]  # what comes after the last argument: the end of the calls, or the next one
    has_cdata: bool  # the template wraps some strings as XML does
    tail: str = ""
    json_keys: None = None

    @property
    def head(self) -> str:
        return NAME + self.after_name

    @property
    def markers(self) -> tuple[str, ...]:
        return self.before_key, *self.after_key.values(), self.after_value

    def keywords(self, vocabulary: Vocabulary) -> Keywords:
        gaps = " | ".join(vocabulary.phrase(gap).symbols or '""' for gap in self.gaps)
        after_key = {kind: vocabulary.phrase(text).symbols for kind, text in self.after_key.items()}
        before_key = f"({gaps}) {vocabulary.phrase(self.before_key).symbols}"
        return Keywords(before_key, after_key, '""', vocabulary.phrase(self.after_value))

    def read(self, cursor: TextCursor, writer: Writer, tools: Tools, any_name: bool) -> Reading[bool]:
        name = yield from read_name(cursor, self.after_name, tools, any_name)
        if not name:
            return False
        argument = yield from self._read_key(cursor)
        if not argument and not (yield from self._is_at_end(cursor)):
            return False
        writer.call(name)
        writer.arguments("{")
        schema, keys = tools.schemas.get(name, {}), list[str]()
        while argument:
            key, said_types = argument
            writer.arguments(f'{", " if keys else ""}"{escaped(key)}": ')
            keys.append(key)
            types = property_types(key, schema)
            # Without a grammar, a model may forget to end a value.
            slips = () if tools.is_required or tools.strict_names else self._slips(schema, keys)
            if not (yield from self._copy_value(cursor, writer.arguments, types & said_types or types, slips)):
                return True
            argument = yield from self._read_key(cursor)
        # If the text stops here, more arguments may have been meant, so what there is must not look whole.
        if (yield from self._is_at_end(cursor)) or not (yield from self._is_cut_off(cursor)):
            writer.arguments("}")
        return True

    def _read_key(self, cursor: TextCursor) -> Reading[tuple[str, frozenset[str]] | None]:
        """A key, and the types that the text after it allows."""
        start = cursor.place
        if (yield from take_phrase(cursor, self.before_key)):
            stops = words_of(self.after_key["string"])[0][0] + "\n"
            key = (yield from cursor.take_while(lambda character: character not in stops)).strip()
            for phrase in dict.fromkeys(self.after_key.values()):
                if 0 < len(key) <= _MAX_KEY_CHARACTERS and (yield from take_phrase(cursor, phrase)):
                    return key, frozenset(kind for kind, text in self.after_key.items() if text == phrase)
        cursor.place = start
        return None

    def _is_at_end(self, cursor: TextCursor) -> Reading[bool]:
        start = cursor.place
        for follower in self.followers:
            if words := words_of(follower):
                is_next = yield from take_phrase(cursor, words[0])
            else:  # the answer's end
                yield from cursor.skip_space()
                is_next = not (yield from cursor.peek())
            cursor.place = start
            if is_next:
                return True
        return False

    def _is_cut_off(self, cursor: TextCursor) -> Reading[bool]:
        """Whether the text ends before another argument could have begun. The rest is then passed."""
        start = cursor.place
        yield from cursor.skip_space()
        line = yield from cursor.take_while(lambda character: character != "\n")
        is_start = self.before_key.startswith(line) or line.startswith(self.before_key)
        if is_start and not (yield from cursor.peek()):
            return True
        cursor.place = start
        return False

    def _slips(self, schema: dict[str, Any], keys: list[str]) -> tuple[str, ...]:
        """What shows that a value is over though its end is missing: another argument, or the end of the call."""
        listed = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
        after_key = words_of(self.after_key["string"])[0]
        unwritten = islice((key for key in listed if key not in keys), _MAX_WATCHED_KEYS)
        others = [f"{self.gaps[-1]}{self.before_key}{key[:_MAX_KEY_CHARACTERS]}{after_key}" for key in unwritten]
        return (*others, *(follower.rstrip() for follower in self.followers[:1] if follower.strip()))

    def _copy_value(
        self, cursor: TextCursor, write: Write, types: frozenset[str], slips: tuple[str, ...]
    ) -> Reading[bool]:
        """Whether it came to an end."""
        ends = (self.after_value, self.after_value.strip(), *slips)
        if self.has_cdata and (yield from cursor.take(CDATA)):
            ends = (f"]]>{self.after_value}", *ends)
        if types == {"string"} or (types == {"string", "null"} and (yield from cursor.peek()) not in "nN"):
            write('"')
            end = yield from cursor.copy_until(ends, lambda text: write(escaped(text)), keep_space=True)
            write('"' if end else "")
        else:
            parts: list[str] = []
            end = yield from cursor.copy_until(ends, parts.append, keep_space=True)
            write(_typed("".join(parts), types) if end else "")
        if end in slips:
            cursor.place -= len(end)
        return bool(end)


def _typed(text: str, types: frozenset[str]) -> str:
    """As JSON. It stays a string unless it spells a value of another type that is wanted."""
    for candidate in (text.strip(), *(() if "string" in types else (text.strip().strip("\"'").lower(),))):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = _value_of(candidate)
            if type_of(value) in types - {"string"} or "string" not in types:
                if NUMBER.fullmatch(candidate):
                    return candidate  # with all its digits
                # Encoded and back, since an escape can spell a lone surrogate, which no reply could carry.
                return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    return f'"{escaped(text)}"'


def _value_of(text: str) -> Any:
    try:
        return json.loads(WORDS.get(text, text), strict=False)
    except ValueError:
        if not text.startswith(("[", "{")):
            raise
        return ast.literal_eval(text)  # some templates print lists as Python does
