"""Mark a client's text so that, whatever a chat template makes of it, it holds no marker.

A marker is a special token or a placeholder. A break goes after each bracket that could open one, and not only into
those that stand whole: a template may trim, cut, lower or join texts, and so complete a marker that nobody typed.
"""

import re
import secrets
from collections.abc import Collection, Iterable
from typing import Any

from whimbrel.prompts.allowance import Allowance

# Digits pass unchanged through every template filter. A client who learns them can only erase its own text.
BREAK = str(10**15 + secrets.randbelow(9 * 10**15))
_BRACKET = re.compile(r"[<\[({]|[^\w\x00-\x7f]")
_MAX_TAG_CHARACTERS = 64


def unguarded(text: str) -> str:
    return text.replace(BREAK, "")


class Guard:
    def __init__(self, markers: Collection[str], literals: Collection[str]) -> None:
        """`literals` are the strings in the template's source."""
        bracketed = {marker: marker[start:] for marker in markers if (start := _bracket_in(marker)) is not None}
        tails = set(bracketed.values())
        self._brackets = {tail[0] for tail in tails}
        patterns = [any_of(self._brackets)]
        if bare := set(markers) - bracketed.keys():
            patterns.append(rf"(?={any_of(bare)}|{any_of(_starts(bare))}\s*\Z).")
            self._brackets |= {marker[0] for marker in bare}

        # A template may look in a text for a tag such as </think>, so those that it knows are left as they are.
        starts = _starts(tails)
        risky = re.compile(rf"{any_of({*tails, *bare})}|{any_of(starts)}\Z", re.IGNORECASE)
        tags = {text for text in literals if len(text) <= _MAX_TAG_CHARACTERS and self._brackets & set(text)}
        self._tags = {tag for tag in tags if not risky.search(tag)}
        self._places = re.compile("|".join([any_of(self._tags), *patterns] if self._tags else patterns), re.DOTALL)

        # It may also write the bracket itself, around a client's word such as the name of an argument.
        pieces = {piece for text in literals for piece in re.split(r"%s|\{\w*\}", text)}
        openings = {piece[-size:] for piece in pieces for size in range(1, _MAX_TAG_CHARACTERS)} & starts
        rests = {tail.removeprefix(opening) for opening in openings for tail in tails if tail.startswith(opening)}
        words = {re.sub(r"\W+$", "", rest) or rest[:-1] for rest in rests} - {""}
        self._word = re.compile(rf"\s*+{any_of(words)}(?!\w)", re.IGNORECASE)

    def copy(self, value: Any, allowance: Allowance) -> Any:
        """Of text or JSON data."""
        if isinstance(value, dict):
            return {self.copy(key, allowance): self.copy(item, allowance) for key, item in value.items()}
        if isinstance(value, list):
            return [self.copy(item, allowance) for item in value]
        if not isinstance(value, str):
            return value
        if word := self._word.match(value):
            value = word[0] + BREAK + value[word.end() :]
        if num_brackets := sum(map(value.count, self._brackets)):
            allowance.spend(num_brackets * len(BREAK), "messages")
            return self._places.sub(lambda found: found[0] if found[0] in self._tags else found[0] + BREAK, value)
        return value

    def copy_message(self, message: dict[str, Any], allowance: Allowance) -> dict[str, Any]:
        """Its role and the types of its parts are our own words, which templates compare."""
        content = [
            part | {"text": self.copy(part["text"], allowance)} if "text" in part else part
            for part in message["content"]
        ]
        extras = {key: value for key, value in message.items() if key not in ("role", "content")}
        return {"role": message["role"], "content": content} | self.copy(extras, allowance)


def any_of(strings: Iterable[str]) -> str:
    """A pattern for the longest match, shaped as a trie so that thousands of tokens cost no more than a few."""
    tails: dict[str, list[str]] = {}
    for string in strings:
        tails.setdefault(string[:1], []).append(string[1:])
    branches = [head and re.escape(head) + any_of(tails[head]) for head in sorted(tails, reverse=True)]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"


def _bracket_in(marker: str) -> int | None:
    """Where it is. "<" comes first, since MiniCPM's "(<image>./</image>)" need not cost every "(" a break."""
    if "<" in marker[:-1]:
        return marker.index("<")
    found = _BRACKET.search(marker[:-1])
    return found.start() if found else None


def _starts(strings: Iterable[str]) -> set[str]:
    return {string[:end] for string in strings for end in range(1, len(string))}
