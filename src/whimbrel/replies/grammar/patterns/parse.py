"""Read a pattern in JavaScript's syntax, with the few spellings that Python and Rust add."""

import re

from whimbrel.replies.grammar.patterns.tree import (
    ANY_CHARACTER,
    Anchor,
    Characters,
    Either,
    Lookahead,
    Lookbehind,
    Node,
    PatternError,
    Ranges,
    Repeat,
    Series,
    complement,
    merged,
)

_SPACES = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000"
_CLASSES: dict[str, Ranges] = {
    "d": ((0x30, 0x39),),
    "w": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "s": merged([*((ord(space), ord(space)) for space in _SPACES), (0x2000, 0x200A)]),
}
_CONTROLS = {"0": 0, "a": 7, "b": 8, "t": 9, "n": 10, "v": 11, "f": 12, "r": 13}
_NOT_LINE_BREAK = Characters(complement([(0x0A, 0x0A), (0x0D, 0x0D), (0x2028, 0x2029)]))
_WORD = Characters(_CLASSES["w"])
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def parse(pattern: str) -> Node:
    parser = _Parser(pattern)
    node = parser.either()
    if parser.take(r"\)"):
        raise PatternError("it closes a group that it has not opened")
    return node


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._place = 0
        flags = self.take(r"\(\?([isu]+)\)")
        self._flags = flags[1] if flags else ""

    def take(self, regex: str) -> re.Match[str] | None:
        found = re.compile(regex, re.DOTALL | re.ASCII).match(self._pattern, self._place)
        if found:
            self._place = found.end()
        return found

    def either(self) -> Node:
        items = [self._series()]
        while self.take(r"\|"):
            items.append(self._series())
        return items[0] if len(items) == 1 else Either(tuple(items))

    def _series(self) -> Node:
        items: list[Node] = []
        while not self.take(r"(?=[|)]|\Z)"):
            item = self._repeated(self._atom())
            items += item.items if isinstance(item, Series) else [item]
        return items[0] if len(items) == 1 else Series(tuple(items))

    def _repeated(self, item: Node) -> Node:
        """A lazy count matches the same texts as a greedy one."""
        if sign := self.take(r"([*+?])\??"):
            return Repeat(item, *_COUNTS[sign[1]])
        if counts := self.take(r"\{(\d+)(,(\d*))?\}\??"):
            most = counts[3] if counts[2] else counts[1]
            return Repeat(item, int(counts[1]), int(most) if most else None)
        return item

    def _atom(self) -> Node:
        if self.take(r"\^|\\A"):
            return Anchor.START
        if self.take(r"\$|\\[zZ]"):
            return Anchor.END
        if boundary := self.take(r"\\([bB])"):
            is_inside = boundary[1] == "B"
            sides = ((False, not is_inside), (True, is_inside))
            return Either(tuple(Series((Lookbehind(_WORD, back), Lookahead(_WORD, ahead))) for back, ahead in sides))
        if self.take(r"\."):
            return ANY_CHARACTER if "s" in self._flags else _NOT_LINE_BREAK
        if group := self.take(r"\((?:\?(?:(<?[=!])|:|P?<[\w$]+>))?"):
            return self._group(group[1])
        if opening := self.take(r"\[(\^?)"):
            return self._set(is_negated=bool(opening[1]))
        if self.take(r"[*+?]"):
            raise PatternError(f"its character {self._place} repeats nothing, or starts an unknown kind of group")
        member = self._member()
        return Characters(self._with_other_case(member.ranges), member.properties)

    def _group(self, look: str | None) -> Node:
        item = self.either()
        if not self.take(r"\)"):
            raise PatternError("it has an unclosed group")
        if look is None:
            return item
        if not look.startswith("<"):
            return Lookahead(item, look == "!")
        if not isinstance(item, Characters):
            raise PatternError("it looks behind by more than one character")
        return Lookbehind(item, look == "<!")

    def _set(self, is_negated: bool) -> Characters:
        ranges: list[tuple[int, int]] = []
        properties: list[str] = []
        while not self.take(r"\]"):
            if self.take(r"\[:\^?[a-z]+:\]"):
                raise PatternError("it has a POSIX class")
            member = self._member()
            # Beside a class such as \w, a hyphen stands for itself.
            if _is_single(member) and self.take(r"-(?!\]|\\[dDwWsSpP])"):
                first, last = member.ranges[0][0], self._member().ranges[0][0]
                if first > last:
                    raise PatternError("it has a range that runs backwards")
                member = Characters(((first, last),))
            ranges += member.ranges
            properties += member.properties
        listed = self._with_other_case(merged(ranges))
        if properties:
            return Characters(listed, tuple(properties), is_negated)
        return Characters(complement(listed) if is_negated else listed)

    def _member(self) -> Characters:
        if found := self.take(r"\\([dDwWsS])"):
            ranges = _CLASSES[found[1].lower()]
            return Characters(ranges if found[1].islower() else complement(ranges))
        if found := self.take(r"\\[pP](\{[\w=]+\}|[A-Z])"):
            return Characters((), (found[0],))
        character = self._character()
        return Characters(((character, character),))

    def _character(self) -> int:
        if found := self.take(r"(?i)\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})"):
            return ord(bytes.fromhex(found[1] + found[2]).decode("utf-16-be"))
        if found := self.take(r"\\(?:[ux]\{(H+)\}|x(H{2})|u(H{4})|U(H{8}))".replace("H", "[0-9a-fA-F]")):
            return int(next(filter(None, found.groups())), 16)
        if found := self.take(r"\\c([A-Za-z])"):
            return ord(found[1]) % 32
        if self.take(r"\\[1-9k]"):
            raise PatternError("it refers back to a group")
        if found := self.take(r"\\(.)"):
            return _CONTROLS.get(found[1], ord(found[1]))
        if found := self.take(r"[^\\]"):
            return ord(found[0])
        raise PatternError("it ends inside a set or an escape")

    def _with_other_case(self, ranges: Ranges) -> Ranges:
        if "i" not in self._flags:
            return ranges
        letters = [letter for letter in range(128) if chr(letter).isalpha() and letter in Characters(ranges)]
        return merged([*ranges, *((letter ^ 32, letter ^ 32) for letter in letters)])


def _is_single(characters: Characters) -> bool:
    return len(characters.ranges) == 1 and characters.ranges[0][0] == characters.ranges[0][1]
