"""Read JSON schemas that nobody has checked: what a reference points to, and which types a value may have."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_TYPES_OF_VALUES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
# What hand-written tools call them.
_OTHER_NAMES = {kind.__name__: name for kind, name in _TYPES_OF_VALUES.items()} | {"tuple": "array"}


def type_of(value: Any) -> str:
    return _TYPES_OF_VALUES.get(type(value), "null")


def stated_types(schema: dict[str, Any]) -> list[Any]:
    """Its `type` as a list, with OpenAPI's `nullable`. It is empty if any type will do."""
    given = schema.get("type")
    names = given if isinstance(given, list) else [] if given in (None, "any") else [given]
    names = [_OTHER_NAMES.get(name.lower(), name.lower()) if isinstance(name, str) else name for name in names]
    return [*names, "null"] if names and schema.get("nullable") is True and "null" not in names else names


def resolve(reference: Any, root: Any, named: dict[str, Any] | None = None) -> Any:
    """The schema that a `$ref` points to, or None. `named` keeps the root's ids and anchors from call to call."""
    if not isinstance(reference, str):
        return None
    if reference != "#" and not reference.startswith("#/"):
        named = {} if named is None else named
        if not named:
            named[""] = root
            for each in _objects(root):
                named.setdefault(str(each.get("$id", "")), each)
                named.setdefault(f"#{each['$anchor']}" if "$anchor" in each else "", each)
        return named.get(reference)
    target = root
    for step in reference.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        try:
            target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
    return target


def branches(schema: Any, root: Any) -> Iterator[dict[str, Any]]:
    """The schema, and all that it refers to or is composed of, once each."""
    waiting, seen = [schema], set()
    named: dict[str, Any] = {}
    for each in waiting:
        if isinstance(each, dict) and id(each) not in seen:
            seen.add(id(each))
            yield each
            waiting.append(resolve(each.get("$ref"), root, named))
            for key in ("anyOf", "oneOf", "allOf"):
                if isinstance(each.get(key), list):
                    waiting += each[key]


def possible_types(schema: Any, root: Any) -> frozenset[str]:
    """Those that it names anywhere; all if it names none."""
    found: set[str] = set()
    for branch in branches(schema, root):
        found.update(name for name in stated_types(branch) if isinstance(name, str))
        if isinstance(branch.get("enum"), list):
            found.update(map(type_of, branch["enum"]))
        if "const" in branch:
            found.add(type_of(branch["const"]))
    if "number" in found:
        found.add("integer")
    return TYPES & found or TYPES


def property_types(key: str, root: Any) -> frozenset[str]:
    """Of one property of the object that `root` describes."""
    objects = list(branches(root, root))
    listed = [each["properties"].get(key) for each in objects if isinstance(each.get("properties"), dict)]
    others = [each.get("additionalProperties") for each in objects]
    return possible_types({"anyOf": listed if any(each is not None for each in listed) else others}, root)


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    waiting = [value]
    for each in waiting:
        if isinstance(each, dict):
            yield each
            waiting += each.values()
        elif isinstance(each, list):
            waiting += each
