"""From a pattern that is sought in a text, to plain regexes that match whole texts."""

from functools import lru_cache

from whimbrel.replies.grammar.patterns.automaton import plain_regex
from whimbrel.replies.grammar.patterns.parse import parse
from whimbrel.replies.grammar.patterns.tree import (
    ANY_TEXT,
    Anchor,
    Either,
    Lookahead,
    Lookbehind,
    Node,
    Series,
    nodes_of,
    text_of,
)


@lru_cache(1024)
def whole_matches(pattern: str, is_anchored: bool = False) -> tuple[str, ...]:
    """A text has the pattern if it matches all of these. Raises PatternError."""
    items = _items(parse(pattern))
    if is_anchored:
        items = [Anchor.START, *(items[1:] if items[:1] == [Anchor.START] else items)]
        items += [] if items[-1] is Anchor.END else [Anchor.END]
    regexes = []
    # Each lookahead at the start is a demand of its own. One automaton for all would be the product of theirs.
    while items[:1] == [Anchor.START] and items[1:] and isinstance(look := items[1], Lookahead):
        regexes.append(plain_regex(look) if look.is_negated else _whole([Anchor.START, *_items(look.item)]))
        del items[1]
    return *regexes, _whole(items)


def _items(node: Node) -> list[Node]:
    return list(node.items) if isinstance(node, Series) else [node]


def _whole(items: list[Node]) -> str:
    if len(items) == 1 and isinstance(items[0], Either):
        return f"(?:{'|'.join(_whole(_items(branch)) for branch in items[0].items)})"
    items = items[1:] if items[:1] == [Anchor.START] else [ANY_TEXT, *items]
    whole = Series((*items[:-1],) if items[-1:] == [Anchor.END] else (*items, ANY_TEXT))
    if any(isinstance(node, Anchor | Lookahead | Lookbehind) for node in nodes_of(whole)):
        return plain_regex(Series(tuple(items)))
    return text_of(whole)
