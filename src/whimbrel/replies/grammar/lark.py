"""Pieces of a grammar, in llguidance's form of Lark."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

ANY_TEXT = "/(?s:.*)/"
_SHORT_CHARACTERS = 500
# At most one space between the parts of JSON: given free white space, a model can write it for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

# In a phrase, these characters stand for what differs from call to call.
NAME, ID, NUMBER = "\ue000", "\ue001", "\ue002"
_WILDCARDS = {ID: "/[A-Za-z0-9_]{1,40}/", NUMBER: "/[0-9]{1,4}/"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_of(schema: Mapping[str, Any], **options: Any) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_STYLE | options})


@dataclass(frozen=True)
class Part:
    text: str
    token_id: int | None = None  # if it has a token of its own, which no text in a grammar gives

    @property
    def spelled(self) -> str:
        """A character at a time: the lexer never steps back, so it would pass a literal that starts a longer one."""
        return " ".join(_WILDCARDS.get(each, literal(each)) for each in self.text)

    @property
    def symbols(self) -> str:
        return self.spelled if self.token_id is None else f"<[{self.token_id}]>"


@dataclass(frozen=True)
class Phrase:
    """Text with a meaning in a model's output."""

    parts: tuple[Part, ...]

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts)

    @property
    def token_ids(self) -> list[int]:
        return [part.token_id for part in self.parts if part.token_id is not None]

    @property
    def symbols(self) -> str:
        return " ".join(part.symbols for part in self.parts)

    @property
    def symbols_after_value(self) -> str:
        """llguidance 1.9 panics if only a token can follow a regex that it cannot see has ended. So text can too."""
        if not self.parts or self.parts[0].token_id is None:
            return self.symbols
        return f"({self.parts[0].symbols} | {self.parts[0].spelled}) {Phrase(self.parts[1:]).symbols}"

    def text_without(self, allowed: str = ANY_TEXT) -> str:
        """A terminal. Readers look at text, so they would take it for this phrase even if it were spelled out."""
        return f"({allowed}) & ~/(?s:.*){_escaped(self.text.strip())}(?s:.*)/"

    def rule_up_to(self, name: str, allowed: str = ANY_TEXT) -> str:
        """Define `name` as some text, and then the phrase."""
        # The lexer takes all that it can, so text at the phrase's start must be part of the same terminal.
        lead = self.parts[0].text if self.parts[0].token_id is None else ""
        rest = Phrase(self.parts[1:] if lead else self.parts)
        terminal = f"{name.upper()}: ({self.text_without(allowed)}) {literal(lead)}"
        if not rest.parts:
            return f"{name}[lazy]: {name.upper()}\n{terminal}"
        ending = rest.symbols if allowed == ANY_TEXT else rest.symbols_after_value
        return f"{name}: {name.upper()} {ending}\n{terminal}"

    def rule_after_length(self, name: str, least: int, most: int | None) -> str:
        """The same for a text that is held to a length alone.

        llguidance may count all the way to `most` to see that a regex with a denial can match. So a long text has
        none: its lexeme ends at the first such phrase, and cannot start one among its first characters.
        """
        word = self.text.lstrip()
        surplus = least * (len(self.text) + 2)  # the most that its start can have
        is_long = most is not None and most > max(_SHORT_CHARACTERS, 4 * surplus)
        if self.token_ids or (least and not is_long):
            is_counted = least or most is not None
            return self.rule_up_to(name, f"/{_counted(least, most)}/" if is_counted else ANY_TEXT)
        space = _escaped(self.text.removesuffix(word))
        others = [f"{_escaped(word[:at])}[^{_escaped(word[at] + word[0])}]" for at in range(1, len(word))]
        piece = "|".join([f"[^{_escaped(word[0])}{space}]", *others])
        start = f"(?:(?:{space}){{0,2}}(?:{piece})){{{least}}}" if least else ""
        return f"{name}[lazy]: /{start}{_counted(0, most and most - surplus)}(?:{space})?{_escaped(word)}/"


def _counted(least: int, most: int | None) -> str:
    return f"(?s:.{{{least},{'' if most is None else most}}})"


def _escaped(text: str) -> str:
    return re.sub(r"\W", lambda found: rf"\x{{{ord(found[0]):x}}}", text)
