"""Get rid of lookarounds and inner anchors: build the pattern's finite automaton, and write that as a plain regex.

A state says what the rest of the text must do. A task is a series of nodes that must match at its start, or the
denial of a condition. A condition holds if all tasks of one of its clauses do.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import TypeAlias

from whimbrel.replies.grammar.patterns.tree import (
    LAST_CHARACTER,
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
    merged,
    nodes_of,
    text_of,
)

_MAX_STATES = 600
_MAX_CHARACTERS = 100_000
_NO_CHARACTER = -1  # before the text, and after it
_TOO_LARGE = "its lookarounds are too intricate"


@dataclass(frozen=True)
class _Denial:
    condition: "_Condition"


_Stack: TypeAlias = tuple[Node, ...]
_Condition: TypeAlias = frozenset[frozenset[_Stack | _Denial]]
_FALSE: _Condition = frozenset()
_TRUE: _Condition = frozenset([frozenset()])


def plain_regex(node: Node) -> str:
    """For the whole of each text at whose start `node` matches."""
    alphabet = _alphabet(node)
    moves, is_final = _explore(node, [ranges[0][0] for ranges in alphabet])
    kinds = _alike_states(moves, is_final)
    spans: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
    for state, targets in enumerate(moves):
        for target, ranges in zip(targets, alphabet, strict=True):
            spans[kinds[state], kinds[target]] += ranges
    edges = {pair: text_of(Characters(merged(ranges))) for pair, ranges in spans.items()}
    start, end = -1, -2
    edges[start, kinds[0]] = ""
    edges |= {(kind, end): "" for kind, ends in zip(kinds, is_final, strict=True) if ends}
    _remove_states(edges, set(kinds))
    return edges.get((start, end), text_of(Characters(())))


def _alphabet(node: Node) -> list[Ranges]:
    """Groups of characters that the pattern does not tell apart."""
    sets = {each for each in nodes_of(node) if isinstance(each, Characters)}
    if any(each.properties for each in sets):
        raise PatternError("it has a Unicode property beside a lookaround")
    cuts = {0, LAST_CHARACTER + 1, *(cut for each in sets for first, last in each.ranges for cut in (first, last + 1))}
    groups = defaultdict(list)
    for first, end in pairwise(sorted(cuts)):
        groups[tuple(first in each for each in sets)].append((first, end - 1))
    return [tuple(ranges) for ranges in groups.values()]


def _explore(node: Node, characters: list[int]) -> tuple[list[list[int]], list[bool]]:
    """For each state, from the first: where each character leads, and whether the text may end."""
    looks_behind = any(isinstance(each, Lookbehind) for each in nodes_of(node))
    states = [(_only((node,)), _NO_CHARACTER)]
    numbers = {states[0]: 0}
    moves, is_final = [], []
    for condition, previous in states:
        is_final.append(_step(condition, previous, _NO_CHARACTER) == _TRUE)
        targets = [(_step(condition, previous, each), each if looks_behind else 0) for each in characters]
        for target in targets:
            if numbers.setdefault(target, len(states)) == len(states):
                states.append(target)
        moves.append([numbers[target] for target in targets])
        if len(states) > _MAX_STATES:
            raise PatternError(_TOO_LARGE)
    return moves, is_final


def _step(condition: _Condition, previous: int, character: int) -> _Condition:
    """What is left of a condition after one more character."""

    def of_task(task: _Stack | _Denial) -> _Condition:
        if isinstance(task, _Denial):
            return _denied(_step(task.condition, previous, character))
        return of_stack(task, frozenset())

    def of_stack(stack: _Stack, entered: frozenset[_Stack]) -> _Condition:
        if not stack:
            return _TRUE
        node, rest = stack[0], stack[1:]
        match node:
            case Characters():
                return _only(rest) if character in node else _FALSE
            case Series(items):
                return of_stack(items + rest, entered)
            case Either(items):
                return _any([of_stack((item, *rest), entered) for item in items])
            case Repeat(item, least, most):
                ways = [] if least else [of_stack(rest, entered)]
                if most != 0 and stack not in entered:  # else it has gone round without a character
                    again = Repeat(item, max(least - 1, 0), most and most - 1)
                    ways.append(of_stack((item, again, *rest), entered | {stack}))
                return _any(ways)
            case Lookahead(item, is_negated):
                ahead = of_stack((item,), frozenset())
                return _both(_denied(ahead) if is_negated else ahead, of_stack(rest, entered))
            case Lookbehind(item, is_negated):
                holds = (previous in item) != is_negated
            case _:
                holds = (previous if node is Anchor.START else character) == _NO_CHARACTER
        return of_stack(rest, entered) if holds else _FALSE

    return _any([reduce(_both, map(of_task, clause), _TRUE) for clause in condition])


def _only(task: _Stack | _Denial) -> _Condition:
    return frozenset([frozenset([task])]) if task else _TRUE


def _any(conditions: list[_Condition]) -> _Condition:
    return _TRUE if _TRUE in conditions else _FALSE.union(*conditions)


def _both(one: _Condition, other: _Condition) -> _Condition:
    return frozenset(left | right for left in one for right in other)


def _denied(condition: _Condition) -> _Condition:
    return _TRUE if condition == _FALSE else _FALSE if condition == _TRUE else _only(_Denial(condition))


def _alike_states(moves: list[list[int]], is_final: list[bool]) -> list[int]:
    """A number for each state, which it shares with those that no text tells from it."""
    kinds = list(map(int, is_final))
    while True:
        numbers: dict[tuple[int, ...], int] = {}
        looks = [(kinds[state], *(kinds[target] for target in targets)) for state, targets in enumerate(moves)]
        finer = [numbers.setdefault(look, len(numbers)) for look in looks]
        if len(numbers) == len(set(kinds)):
            return finer
        kinds = finer


def _remove_states(edges: dict[tuple[int, int], str], states: set[int]) -> None:
    """Replace each state by edges for the ways through it, the cheapest first."""
    while states:
        sizes_in, sizes_out = dict.fromkeys(states, 0), dict.fromkeys(states, 0)
        for (source, target), text in edges.items():
            if source != target:
                sizes_out[source] = sizes_out.get(source, 0) + len(text) + 1
                sizes_in[target] = sizes_in.get(target, 0) + len(text) + 1
        _, state = min((sizes_in[each] * sizes_out[each], each) for each in states)
        states.remove(state)
        loop = f"(?:{edges.pop((state, state))})*" if (state, state) in edges else ""
        arriving = {source: edges.pop((source, target)) for source, target in list(edges) if target == state}
        leaving = {target: edges.pop((source, target)) for source, target in list(edges) if source == state}
        for source, before in arriving.items():
            for target, after in leaving.items():
                way = before + loop + after
                if (source, target) in edges:
                    way = f"(?:{edges[source, target]}|{way})"
                if len(way) > _MAX_CHARACTERS:
                    raise PatternError(_TOO_LARGE)
                edges[source, target] = way
