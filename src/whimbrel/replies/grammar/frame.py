"""What the checker is asked to compile. Schemas travel as they are, since rewriting one can take any time."""

from dataclasses import dataclass
from typing import Any

from whimbrel.replies.grammar.lark import Phrase


@dataclass(frozen=True)
class Keywords:
    """How arguments are written one by one, where they are no JSON object. All but `after_value` is Lark."""

    before_key: str
    after_key: dict[str, str]  # by the JSON type of the value
    separator: str
    after_value: Phrase | None = None  # with this, a string has no quotes and no escapes


@dataclass(frozen=True)
class Arguments:
    """Asks for a rule for the arguments of one tool."""

    rule: str
    tool: str
    schema: dict[str, Any]
    is_strict: bool
    keywords: Keywords | None = None
    within: tuple[str, str] | None = None  # the keys of the name and the arguments, if the rule is for a whole call


@dataclass(frozen=True)
class Frame:
    """Lark for a whole answer. It leaves `shaped` undefined, which stands for content of the wanted shape."""

    lark: str
    arguments: tuple[Arguments, ...] = ()
