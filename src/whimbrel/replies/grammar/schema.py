"""Rewrite a JSON schema as pydantic, zod and OpenAPI write it, into the keywords that llguidance enforces.

A rewrite allows nothing that the schema forbids. A keyword that has no rewrite is refused by name or, if the schema
need not hold exactly, left out.
"""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations, permutations
from typing import Any

from llguidance import LLMatcher

from whimbrel.core.json_schema import branches, resolve, stated_types
from whimbrel.replies.grammar import formats
from whimbrel.replies.grammar.lark import json_of
from whimbrel.replies.grammar.patterns.translate import whole_matches
from whimbrel.replies.grammar.patterns.tree import PatternError

Schema = dict[str, Any]

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_SIZES = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_COPIED = ("const", "enum", "multipleOf", "pattern", *_SIZES)
_WITH_SCHEMA = ("items", "additionalItems", "additionalProperties")
_WITH_LIST = ("anyOf", "oneOf", "allOf", "prefixItems")
_WITH_NAMES = ("properties", "patternProperties")
_BEYOND_GRAMMARS = (
    *("if", "contains", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
)
_LARGEST_BOUND = 9 * 10**18  # llguidance counts in 64 bits
_MAX_PERMUTED_ITEMS = 5  # 326 arrays
_MAX_UNIQUE_ITEMS = 9  # 512 arrays, in the order of the enum


class Rewriter:
    def __init__(self, root: Schema, is_exact: bool) -> None:
        self._root = root
        self._is_exact = is_exact
        self._tries_each = False  # every part is compiled alone, to find the one at fault
        self._definitions: Schema = {}
        self._names: dict[int, str] = {}  # of definitions, by the id of their source
        self.left_out: list[str] = []

    def rewrite(self) -> Schema:
        """All references in the result point into its `$defs`. Raises ValueError."""
        schema = self._whole()
        if not fault_of(schema):
            return schema
        self._tries_each = True
        schema = self._whole()
        if fault := fault_of(schema, any_for_one_of=True):
            self.give_up("the schema", "", fault)
            return {"type": "object"}
        if fault_of(schema):
            place = next((path for path, each in self._one_ofs if fault_of(self._with_definitions(each))), "")
            self.give_up("oneOf", place, "a value could fit two of its schemas; use anyOf")
            for _, each in self._one_ofs:
                each["allOf"] = [*each.get("allOf", []), {"anyOf": each.pop("oneOf")}]
        return schema

    def give_up(self, keyword: str, path: str, cause: str = "no grammar can say it") -> None:
        what = f"{keyword} at {path.lstrip('.'):.150}" if path else keyword
        if self._is_exact:
            raise ValueError(f"{what} cannot be enforced: {cause}.")
        self.left_out.append(what)

    def _whole(self) -> Schema:
        self._definitions, self._names, self.left_out = {}, {}, []
        self._one_ofs: list[tuple[str, Schema]] = []
        schema = self._schema(self._root, "")
        schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
        if self._definitions:
            schema["$defs"] = self._definitions
        return schema

    def _with_definitions(self, schema: Schema) -> Schema:
        return schema | {"$defs": self._definitions}

    def _schema(self, given: Any, path: str) -> Schema | bool:
        if isinstance(given, bool):
            return given
        if given is None or given == []:  # PHP writes an empty object so
            return True
        if not isinstance(given, dict):
            raise ValueError(f"{path.lstrip('.'):.150} must be a schema, not {given!r:.40}.")
        given = {key: value for key, value in given.items() if value is not None or key == "const"}
        if "not" in given and self._allows_anything(given["not"]):
            return False
        schema: Schema = {}
        for key, value in given.items():  # in their order, which the properties follow
            schema |= self._keyword(key, value, given, path)
        self._rewrite_pattern(schema, path)
        self._rewrite_format(schema, given)
        if "propertyNames" in given:
            self._rewrite_names(schema, given["propertyNames"], path)
        if given.get("uniqueItems") and schema.get("maxItems") not in (0, 1):
            self._rewrite_unique(schema, given, path)
        if self._tries_each:
            self._mend(schema, path)
        if "oneOf" in schema:
            self._one_ofs.append((path, schema))
        if given.get("nullable") is True and schema.keys() & {"enum", "const", "$ref", "anyOf", "oneOf", "allOf"}:
            return {"anyOf": [schema, {"type": "null"}]}
        return schema

    def _keyword(self, key: str, value: Any, given: Schema, path: str) -> Schema:
        """Nothing for an annotation."""
        inner = f"{path}.{key}"
        if key in _COPIED or (key == "required" and not isinstance(value, bool)):
            return {key: value}
        if key == "type":
            return {key: types} if (types := stated_types(given)) else {}
        if key in _BOUNDS:
            return {key: _within_64_bits(value, is_upper=key.endswith("aximum"))}
        if key == "$ref":
            return self._reference(value, path)
        if key in _WITH_LIST or (key == "items" and isinstance(value, list) and value):
            if not isinstance(value, list):
                raise ValueError(f"{inner.lstrip('.'):.150} must be a list.")
            schemas = [self._schema(each, f"{inner}[{place}]") for place, each in enumerate(value)]
            return {key: self._told_apart(schemas, given) if key == "oneOf" else schemas}
        if key in _WITH_SCHEMA:
            return {key: self._schema(value, inner)}
        if key in _WITH_NAMES:
            if not isinstance(value, dict) and value != []:
                raise ValueError(f"{inner.lstrip('.'):.150} must be an object.")
            return {key: {name: self._schema(each, f"{inner}.{name}") for name, each in dict(value).items()}}
        if key == "unevaluatedProperties" and not given.keys() & {"$ref", "anyOf", "oneOf", "allOf"}:
            return {} if "additionalProperties" in given else {"additionalProperties": self._schema(value, inner)}
        if key == "not" or (key in _BEYOND_GRAMMARS and value not in ({}, True)):
            self.give_up(key, path)
        return {}

    def _reference(self, reference: Any, path: str) -> Schema:
        target = resolve(reference, self._root)
        if not isinstance(target, dict | bool):
            self.give_up("$ref", path, f"{reference!r:.100} is not in the schema")
            return {}
        if id(target) not in self._names:
            name = self._names[id(target)] = f"d{len(self._names)}"
            self._definitions[name] = self._schema(target, reference.lstrip("#").replace("/", "."))
        return {"$ref": f"#/$defs/{self._names[id(target)]}"}

    def _allows_anything(self, schema: Any) -> bool:
        """zod writes "never" as the denial of such a schema."""
        if isinstance(schema, dict) and "$ref" in schema:
            schema = resolve(schema["$ref"], self._root)
        return schema in ({}, True) or (isinstance(schema, dict) and len(stated_types(schema)) >= 5)

    @staticmethod
    def _told_apart(schemas: list[Any], given: Schema) -> list[Any]:
        """A union's tag may have a default, but only an answer that writes it fits exactly one member."""
        match given.get("discriminator"):
            case {"propertyName": str(tag)}:
                return [{"allOf": [each, {"required": [tag]}]} for each in schemas]
        return schemas

    def _rewrite_pattern(self, schema: Schema, path: str) -> None:
        pattern = schema.get("pattern")
        if not isinstance(pattern, str) or not fault_of({"type": "string", "pattern": pattern}):
            return
        del schema["pattern"]
        try:
            _add_patterns(schema, whole_matches(pattern))
        except PatternError as error:
            self.give_up("pattern", path, str(error))

    @staticmethod
    def _rewrite_format(schema: Schema, given: Schema) -> None:
        """One that nobody has defined is a note for the reader, as the standard says."""
        name = given.get("format") or given.get("contentEncoding")
        if name in formats.BUILT_IN:
            schema["format"] = name
        elif isinstance(name, str) and name in formats.REGEXES and "pattern" not in given:  # zod spells its own out
            _add_patterns(schema, [formats.REGEXES[name]])

    def _rewrite_names(self, schema: Schema, names: Any, path: str) -> None:
        """`propertyNames` says which keys `additionalProperties` is for."""
        others = schema.get("additionalProperties", True)
        if names is False or others is False:
            schema["additionalProperties"] = False
            return
        if (values := self._listed_values(names)) is not None:
            listed = schema.get("properties", {})
            schema["properties"] = {key: listed.get(key, others) for key in values if isinstance(key, str)}
            schema["additionalProperties"] = False
            return
        try:
            regexes = [regex for each in branches(names, self._root) for regex in _key_regexes(each)]
        except PatternError as error:
            self.give_up("propertyNames", path, str(error))
            return
        if len(regexes) > 1 or (regexes and "patternProperties" in schema):
            self.give_up("propertyNames", path, "it makes more than one demand of a key")
        elif regexes:
            schema["patternProperties"] = {f"^(?:{regexes[0]})$": others}
            schema["additionalProperties"] = False

    def _rewrite_unique(self, schema: Schema, given: Schema, path: str) -> None:
        values = self._listed_values(given.get("items"))
        if values is None or len(values) > _MAX_UNIQUE_ITEMS:
            cause = (
                f"that takes an enum of at most {_MAX_UNIQUE_ITEMS} values for its items; use a list, or strict: false"
            )
            self.give_up("uniqueItems", path, cause)
            return
        choose = permutations if len(values) <= _MAX_PERMUTED_ITEMS else combinations
        arrays = [list(array) for size in range(len(values) + 1) for array in choose(values, size)]
        schema["allOf"] = [*schema.get("allOf", []), {"enum": [*arrays, None]}]  # `type` says if null is allowed

    def _listed_values(self, schema: Any) -> list[Any] | None:
        if isinstance(schema, dict) and "$ref" in schema:
            schema = resolve(schema["$ref"], self._root)
        match schema:
            case {"enum": list(values)}:
                return list({json.dumps(value): value for value in values}.values())
            case {"const": value}:
                return [value]
        return None

    def _mend(self, schema: Schema, path: str) -> None:
        """Its parts are in order by now, so a fault lies in one of its own keywords."""
        stand_ins = {"$defs": dict.fromkeys(self._names.values(), True)}

        def fault_without(*keys: str) -> str:
            rest = {key: value for key, value in schema.items() if key not in keys}
            return fault_of(rest | stand_ins, any_for_one_of=True)

        fault = fault_without()
        if not fault or (self._is_exact and "Unsatisfiable" in fault):  # that may be meant, as of a banned property
            return
        suspects = sorted(schema, key=lambda key: key in ("type", "required", "properties", "items"))
        guilty = next(([key] for key in suspects if not fault_without(key)), suspects)
        self.give_up(" with ".join(guilty), path, fault)
        for key in guilty:
            del schema[key]


def fault_of(schema: Schema, any_for_one_of: bool = False) -> str:
    """Why llguidance refuses it; empty if it does not."""
    return _fault_in(f"start: {json_of(schema, coerce_one_of=any_for_one_of)}")


@lru_cache(1024)
def _fault_in(lark: str) -> str:
    is_bad, messages = LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_lark(lark))
    return cause_in(messages[0]).removeprefix("failed to compile JSON schema: ") if is_bad else ""


def cause_in(message: str, with_line: bool = False) -> str:
    cause = re.split(r"\n +\d+ \| ", message)[0]  # what follows quotes the grammar
    if not with_line:
        cause = re.sub(r"^at \d+\(\d+\): ", "", cause)
    return f"{' '.join(cause.split()):.300}"


def _add_patterns(schema: Schema, regexes: Sequence[str]) -> None:
    patterns = [{"pattern": f"^(?:{regex})$"} for regex in regexes]
    schema["allOf"] = [*schema.get("allOf", []), *patterns]


def _key_regexes(names: Schema) -> list[str]:
    if names.keys() & {"anyOf", "oneOf", "not", "enum", "const"}:
        raise PatternError("it is a union or a denial")
    regexes = list(whole_matches(names["pattern"])) if isinstance(names.get("pattern"), str) else []
    if not regexes and str(names.get("format")) in formats.REGEXES:  # zod spells a format out in its pattern
        regexes.append(formats.REGEXES[names["format"]])
    if names.keys() & {"minLength", "maxLength"}:
        regexes.append(length_regex(names))
    return regexes


def length_regex(schema: Schema) -> str:
    return f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})"


def _within_64_bits(bound: Any, is_upper: bool) -> Any:
    """A bound such as the largest float is moved inward."""
    if isinstance(bound, bool) or not isinstance(bound, int | float):
        return bound
    return min(bound, _LARGEST_BOUND) if is_upper else max(bound, -_LARGEST_BOUND)
