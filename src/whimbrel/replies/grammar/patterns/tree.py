"""A regular expression as a tree, and its text in the syntax of Rust's `regex`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

LAST_CHARACTER = 0x10FFFF
Ranges: TypeAlias = tuple[tuple[int, int], ...]  # of code points, with both ends; sorted and apart


class PatternError(ValueError):
    """It is malformed, or no grammar can follow it."""


@dataclass(frozen=True)
class Characters:
    ranges: Ranges
    properties: tuple[str, ...] = ()  # such as \p{L}
    is_negated: bool = False  # only with properties; other sets are given as they are

    def __contains__(self, character: int) -> bool:
        return any(first <= character <= last for first, last in self.ranges)


@dataclass(frozen=True)
class Series:
    items: tuple["Node", ...]


@dataclass(frozen=True)
class Either:
    items: tuple["Node", ...]


@dataclass(frozen=True)
class Repeat:
    item: "Node"
    least: int
    most: int | None


@dataclass(frozen=True)
class Lookahead:
    item: "Node"
    is_negated: bool


@dataclass(frozen=True)
class Lookbehind:
    item: Characters
    is_negated: bool


class Anchor(Enum):
    START = "^"
    END = "$"


Node: TypeAlias = Characters | Series | Either | Repeat | Lookahead | Lookbehind | Anchor

ANY_CHARACTER = Characters(((0, LAST_CHARACTER),))
ANY_TEXT = Repeat(ANY_CHARACTER, 0, None)


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    result: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if result and first <= result[-1][1] + 1:
            result[-1] = result[-1][0], max(last, result[-1][1])
        else:
            result.append((first, last))
    return tuple(result)


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, start = [], 0
    for first, last in (*merged(ranges), (LAST_CHARACTER + 1, 0)):
        if start < first:
            gaps.append((start, first - 1))
        start = last + 1
    return tuple(gaps)


def nodes_of(node: Node) -> Iterator[Node]:
    yield node
    if isinstance(node, Series | Either):
        for item in node.items:
            yield from nodes_of(item)
    elif isinstance(node, Repeat | Lookahead | Lookbehind):
        yield from nodes_of(node.item)


def text_of(node: Node) -> str:
    """Of a tree without anchors and lookarounds."""
    match node:
        case Characters():
            return _set_text(node)
        case Series(items):
            return "".join(map(text_of, items))
        case Either(items):
            return f"(?:{'|'.join(map(text_of, items))})"
        case Repeat(item, least, most):
            return f"(?:{text_of(item)}){{{least},{'' if most is None else most}}}"
    raise AssertionError(f"{node} has no text")


def _set_text(characters: Characters) -> str:
    ranges = complement([*complement(characters.ranges), (0xD800, 0xDFFF)])  # surrogates are no characters
    if not ranges and not characters.properties:
        return rf"[^\x00-\x{{{LAST_CHARACTER:x}}}]"
    spans = [_escaped(first) if first == last else f"{_escaped(first)}-{_escaped(last)}" for first, last in ranges]
    return f"[{'^' * characters.is_negated}{''.join([*spans, *characters.properties])}]"


def _escaped(character: int) -> str:
    return chr(character) if character < 128 and chr(character).isalnum() else rf"\x{{{character:x}}}"
