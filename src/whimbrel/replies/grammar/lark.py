"""Pieces of a grammar, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# At most one space between the parts of JSON: given free white space, a model can write it for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_of(schema: Mapping[str, Any]) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_STYLE})


@dataclass(frozen=True)
class Marker:
    """A string with a meaning in a model's output. Most have a token of their own, which no text in a grammar gives."""

    text: str
    token_id: int | None

    @property
    def symbol(self) -> str:
        return literal(self.text) if self.token_id is None else f"<[{self.token_id}]>"

    @property
    def other_text(self) -> str:
        """Any text without it. Readers look at text, so they would take it for the marker if it were spelled out."""
        escaped = re.escape(self.text).replace("/", r"\/")
        return f"/(?s:.+)/ & ~/(?s:.*){escaped}(?s:.*)/"

    def rule_up_to(self, name: str) -> str:
        """Define `name` as any text, and then the marker."""
        if self.token_id is None:
            return f"{name}[lazy]: /(?s:.*)/ {self.symbol}"
        return f"{name}: {name.upper()}? {self.symbol}\n{name.upper()}: {self.other_text}"
