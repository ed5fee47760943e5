"""Tools for templates that describe a schema in words of their own, and know only its simplest keywords."""

import json
from typing import Any

from whimbrel.core.json_schema import resolve, stated_types, type_of
from whimbrel.prompts.allowance import Allowance
from whimbrel.prompts.guard import BREAK
from whimbrel.prompts.probes import Probes

Schema = dict[str, Any]

_MAX_DEPTH = 16
_CHARACTERS_PER_SCHEMA = 32  # references can multiply a schema, so each copy counts toward the prompt's size
# Gemma 4's template leaves out a property of such a name. A break hides the name from it, and is removed later.
_KEYWORDS = ("description", "type", "properties", "required", "nullable")


def fit_tools(tools: list[Any], probes: Probes, allowance: Allowance) -> list[Any]:
    fitted = []
    for tool in tools:
        if isinstance(function := tool.get("function"), dict):
            parameters = function.get("parameters")
            if isinstance(parameters, dict) and parameters and probes.wants_plain_schemas:
                plain = _Simplifier(parameters, allowance).plain({"type": "object"} | parameters, ())
                function = function | {"parameters": plain}
            tool = tool | {"function": _whole(function) if probes.wants_whole_tools else function}
        fitted.append(tool)
    return fitted


def _whole(function: dict[str, Any]) -> dict[str, Any]:
    parameters = function["parameters"] if isinstance(function.get("parameters"), dict) else {}
    properties = parameters["properties"] if isinstance(parameters.get("properties"), dict) else {}
    properties = {key: _described(each) for key, each in properties.items()}
    return _described(function) | {"parameters": parameters | {"type": "object", "properties": properties}}


def _described(value: Any) -> dict[str, Any]:
    value = value if isinstance(value, dict) else {}
    return value | {"description": value.get("description") or ""}


class _Simplifier:
    """Every schema gets one `type`. What that cannot say goes into its description."""

    def __init__(self, root: Schema, allowance: Allowance) -> None:
        self._root = root
        self._allowance = allowance

    def plain(self, given: Any, within: tuple[int, ...]) -> Schema:
        """`within` has the ids of the schemas that this one is a part of."""
        self._allowance.spend(_CHARACTERS_PER_SCHEMA, "tools")
        self._allowance.check_time()
        given = given if isinstance(given, dict) else {}
        if id(given) in within or len(within) > 2 * _MAX_DEPTH:
            return {"type": "object", "properties": {}, "description": f"Another {given.get('title') or 'of these'}."}
        within = (*within, id(given))
        schema = {key: value for key, value in given.items() if value is not None and not key.startswith("$")}
        schema.pop("definitions", None)
        self._simplify_parts(schema, within)
        bases = [resolve(given["$ref"], self._root)] if "$ref" in given else []
        for base in bases + _listed(schema.pop("allOf", None)):
            schema = _combined(self.plain(base, within), schema)
        if members := _listed(schema.pop("anyOf", None)) + _listed(schema.pop("oneOf", None)):
            schema = _combined(self._union(members, within), schema)
        return _with_one_type(schema)

    def _simplify_parts(self, schema: Schema, within: tuple[int, ...]) -> None:
        if "properties" in schema:
            listed = schema["properties"] if isinstance(schema["properties"], dict) else {}
            schema["properties"] = {_hidden(key): self.plain(each, within) for key, each in listed.items()}
        if "required" in schema:
            schema["required"] = [_hidden(key) for key in _listed(schema["required"])]
        if places := _listed(schema.pop("prefixItems", None)) or _listed(schema.get("items")):
            schema.pop("items", None)
            _note(schema, "Its items, in order", [self.plain(each, within) for each in places])
        elif "items" in schema:
            schema["items"] = self.plain(schema["items"], within)
        if isinstance(schema.get("additionalProperties"), dict) and schema["additionalProperties"]:
            schema["additionalProperties"] = self.plain(schema["additionalProperties"], within)
            _note(schema, "The value of any key", schema["additionalProperties"])

    def _union(self, members: list[Any], within: tuple[int, ...]) -> Schema:
        plain = [self.plain(each, within) for each in members if each is not False and each != {"not": {}}]
        first, *others = [each for each in plain if each["type"] != "null"] or [{"type": "null"}]
        if all(each["type"] == first["type"] and "enum" in each for each in (first, *others)) and others:
            first["enum"] = [value for each in (first, *others) for value in _listed(each["enum"])]
        elif others:
            _note(first, "Or one of", others)
        is_nullable = any(each["type"] == "null" or each.get("nullable") for each in plain)
        return first | {"nullable": True} if is_nullable else first


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _hidden(key: Any) -> Any:
    return key + BREAK if key in _KEYWORDS else key


def _note(schema: Schema, label: str, value: Any) -> None:
    note = f"{label}: {json.dumps(value, ensure_ascii=False)}"
    schema["description"] = f"{schema['description']} {note}" if schema.get("description") else note


def _combined(base: Schema, own: Schema) -> Schema:
    combined = base | own
    if "properties" in base and "properties" in own:
        combined["properties"] = base["properties"] | own["properties"]
    if "required" in base and "required" in own:
        combined["required"] = base["required"] + own["required"]
    if base.get("description") and own.get("description") not in (None, base["description"]):
        combined["description"] = f"{own['description']} {base['description']}"
    if combined["type"] == "any":
        combined["type"] = base["type"]
    return combined


def _with_one_type(schema: Schema) -> Schema:
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    implied = ["object"] if "properties" in schema else ["array"] if "items" in schema else []
    types = stated_types(schema) or [*map(type_of, _listed(schema.get("enum")))] or implied or ["any"]
    first, *others = dict.fromkeys([str(each) for each in types if each != "null"] or ["null"])
    schema["type"] = first
    if others:
        _note(schema, "Or of type", others)
    if "null" in types and first != "null":
        schema["nullable"] = True
    if first == "object":
        schema.setdefault("properties", {})
    if "enum" in schema and first != "string":  # templates list only strings
        _note(schema, "One of", schema.pop("enum"))
    elif "enum" in schema:
        schema["enum"] = [value for value in _listed(schema["enum"]) if value is not None]
    return schema
