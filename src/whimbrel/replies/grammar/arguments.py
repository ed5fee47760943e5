"""Rules for a tool's arguments: one JSON object, or keys and values one by one."""

import json
from typing import Any

from llguidance import regex_to_lark

from whimbrel.core.json_schema import TYPES, possible_types, resolve
from whimbrel.replies.grammar import formats
from whimbrel.replies.grammar.frame import Arguments, Keywords
from whimbrel.replies.grammar.lark import ANY_TEXT, Phrase, json_of, literal
from whimbrel.replies.grammar.patterns.translate import whole_matches
from whimbrel.replies.grammar.patterns.tree import PatternError
from whimbrel.replies.grammar.schema import Rewriter, Schema, fault_of, length_regex

_OTHER_KEY = r"/[A-Za-z_][A-Za-z0-9_]{0,63}/"
_PYTHON_WORDS = {"boolean": '"True" | "False"', "null": '"None"'}  # templates print these, so models write them
_LONGEST_COUNTED = 2**31 - 1
_STRING_KEYWORDS = {"enum", "const", "pattern", "format"}
_NUMBER_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "enum", "const"}


def argument_rules(arguments: Arguments, rewriter: Rewriter) -> str:
    schema = rewriter.rewrite()
    if arguments.keywords:
        return _KeywordRules(arguments.rule, arguments.keywords, schema, rewriter).text()
    if arguments.within:
        name_key, arguments_key = arguments.within
        definitions = schema.pop("$defs", {})
        properties = {name_key: {"const": arguments.tool}, arguments_key: schema}
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        schema |= {"additionalProperties": False, "$defs": definitions}
    return f"{arguments.rule}: {json_of(schema)}"


class _KeywordRules:
    def __init__(self, name: str, keywords: Keywords, root: Schema, rewriter: Rewriter) -> None:
        self._name = name
        self._keywords = keywords
        self._root = root
        self._rewriter = rewriter
        self._rules: list[str] = []

    def text(self) -> str:
        objects = [self._object(each) for each in self._alternatives(self._root)]
        return "\n".join([f"{self._name}: {' | '.join(objects)}", *self._rules])

    def _new_name(self) -> str:
        return f"{self._name}_{len(self._rules)}"

    def _rule(self, body: str) -> str:
        name = self._new_name()
        self._rules.append(f"{name}: {body}")
        return name

    def _alternatives(self, schema: Any, depth: int = 0) -> list[Schema]:
        """Each is a schema without `$ref` and unions. What it also has to fit is in its flat `allOf`."""
        if not isinstance(schema, dict):
            return [{"allOf": []}] if schema else []
        if depth > 64:
            raise ValueError("its references go round in a circle.")
        own = {key: value for key, value in schema.items() if key not in ("$ref", "$defs", "allOf", "anyOf", "oneOf")}
        choices = [[each] for each in schema.get("allOf", [])]
        choices += [[resolve(schema["$ref"], self._root)]] if "$ref" in schema else []
        choices += [schema[key] for key in ("anyOf", "oneOf") if key in schema]
        ways = [[own]]
        for choice in choices:
            options = [option for each in choice for option in self._alternatives(each, depth + 1)]
            ways = [way + option["allOf"] for way in ways for option in options]
        return [{"allOf": way} for way in ways]

    def _object(self, schema: Schema) -> str:
        """Properties come in their order. `first` is for when none is written yet, and `later` for when one is."""
        parts = schema["allOf"]
        for key in ("patternProperties", "minProperties", "maxProperties", "enum", "const"):
            if any(key in part for part in parts):
                self._rewriter.give_up(key, "", "this model writes arguments one by one")
        required = dict.fromkeys(key for part in parts for key in part.get("required", []))
        keys = list(dict.fromkeys([*(key for part in parts for key in part.get("properties", {})), *required]))
        first = later = '""'
        # Other keys are offered only where a schema asks for them, or lists none.
        others = [part["additionalProperties"] for part in parts if "additionalProperties" in part]
        if others or not keys:
            terminal = self._new_name().upper()
            self._rules.append(" & ~".join([f"{terminal}: {_OTHER_KEY}", *map(literal, keys)]))
            if other := self._argument(terminal, {"allOf": others or [True]}, ""):
                later = self._rule(f"({self._keywords.separator} {other})*")
                first = self._rule(f"({other} {later})?")
        for key in reversed(keys):
            demands = [part.get("properties", {}).get(key, part.get("additionalProperties", True)) for part in parts]
            argument = self._argument(literal(key), {"allOf": demands}, f"properties.{key}")
            if argument and key in required:
                first = self._rule(f"{argument} {later}")
                later = self._rule(f"{self._keywords.separator} {first}")
            elif argument:
                first = self._rule(f"{argument} {later} | {first}")
                later = self._rule(f"({self._keywords.separator} {argument})? {later}")
        return first

    def _argument(self, key: str, schema: Schema, path: str) -> str | None:
        """None if no value fits."""
        after_key, ending = self._keywords.after_key, self._keywords.after_value
        types = {kind for kind in possible_types(schema, self._root) if self._fits(schema, kind)}
        if "number" in types:
            types.discard("integer")
        values = []
        for kind in sorted(types):
            if kind == "string" and ending:
                values.append(f"{after_key[kind]} {self._string_up_to(ending, schema, types, path)}")
                continue
            value = self._rule(json_of(self._narrowed(schema, kind)))
            if kind == "null" or (kind == "boolean" and all(self._fits(schema, kind, each) for each in (True, False))):
                value = f"({value} | {_PYTHON_WORDS[kind]})"
            values.append(f"{after_key[kind]} {value} {ending.symbols_after_value if ending else ''}")
        return self._rule(f"{self._keywords.before_key} {key} ({' | '.join(values)})") if values else None

    def _narrowed(self, schema: Schema, kind: str) -> Schema:
        definitions = {"$defs": self._root["$defs"]} if '"$ref"' in json.dumps(schema) and "$defs" in self._root else {}
        return schema | {"type": kind} | definitions

    def _fits(self, schema: Schema, kind: str, value: Any = None) -> bool:
        return not fault_of(self._narrowed(schema, kind) | ({} if value is None else {"const": value}))

    def _string_up_to(self, ending: Phrase, schema: Schema, types: set[str], path: str) -> str:
        name, ways = self._new_name(), self._alternatives(schema)
        strings = [way["allOf"] for way in ways if len(ways) == 1 or self._fits(way, "string")]
        others = self._other_values(ways, types)
        if len(strings) == 1 and not others and not any(_STRING_KEYWORDS & part.keys() for part in strings[0]):
            least = max(part.get("minLength", 0) for part in strings[0])
            most = min((part["maxLength"] for part in strings[0] if "maxLength" in part), default=None)
            self._rules.append(ending.rule_after_length(name, least, most and min(most, _LONGEST_COUNTED)))
            return name
        text = " | ".join(" & ".join(self._demands(parts, path)) for parts in strings)
        self._rules.append(ending.rule_up_to(name, rf"({text}) & ~/\s*(?:{others})/" if others else text))
        return name

    @staticmethod
    def _other_values(ways: list[Schema], types: set[str]) -> str:
        """A regex for what a string must not be, since the reader would take it for another type that is held."""
        keywords = {key for way in ways for part in way["allOf"] for key in part}
        others = [rf"\{bracket}(?s:.*)" for kind, bracket in (("array", "["), ("object", "{")) if kind in types]
        if types & {"integer", "number"} and keywords & _NUMBER_KEYWORDS:
            others.append(r"-?[0-9][-+.0-9eE]*(?:[\s<](?s:.*))?")
        takes_anything = keywords <= {"type"} and types == TYPES - {"integer"}
        return "" if takes_anything else "|".join(others)

    def _demands(self, parts: list[Schema], path: str) -> list[str]:
        regexes: list[str] = []
        demands = []
        for part in parts:
            if part.keys() & {"enum", "const"}:
                values = [part["const"]] if "const" in part else part["enum"]
                demands.append(f"({' | '.join(literal(each) for each in values if isinstance(each, str))})")
            if part.keys() & {"minLength", "maxLength"}:
                regexes.append(length_regex(part))
            if "format" in part:
                regexes.append(formats.REGEXES[part["format"]])
            try:
                regexes += whole_matches(part["pattern"]) if "pattern" in part else []
            except PatternError as error:
                self._rewriter.give_up("pattern", path, str(error))
        return [*demands, *(f"/{regex_to_lark(regex, '')}/" for regex in regexes)] or [ANY_TEXT]
