"""Read `tools`, `tool_choice` and `parallel_tool_calls`."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from whimbrel.core.errors import RequestError
from whimbrel.core.json_schema import stated_types

MAX_NAME_CHARACTERS = 128
_MAX_DEPTH = 64
_NAME = re.compile(rf"[\w.:/-]{{1,{MAX_NAME_CHARACTERS}}}", re.ASCII)
_COMPOSITIONS = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}


@dataclass(frozen=True)
class Tools:
    listed: list[dict[str, Any]]  # as the prompt shows them; the messages may describe more
    schemas: dict[str, dict[str, Any]]  # of the arguments of those that may be called, by name
    is_required: bool
    is_parallel: bool
    strict_names: frozenset[str]  # of those that are held to their whole schema, even when a call is not required

    @classmethod
    def read(cls, tools: list[Any] | None, choice: Any, is_parallel: bool = True) -> "Tools | None":
        functions = {}
        for place, tool in enumerate(tools or []):
            function = _function(tool, f"tools[{place}]")
            if function["name"] in functions:
                raise RequestError(f"Two tools are named {function['name']}; rename one.", "tools")
            functions[function["name"]] = function
        names, is_required = _chosen(choice, functions.keys())
        if not tools:
            return None
        _check_depth(tools)
        schemas = {name: _arguments_schema(functions[name].get("parameters") or {}) for name in names}
        is_named = isinstance(choice, dict) and choice.get("type") != "allowed_tools"
        strict_names = frozenset(name for name in names if functions[name].get("strict") is True)
        listed = [tool for tool in tools if not tool.get("is_described_elsewhere")] or tools
        return cls(listed, schemas, is_required, is_parallel and not is_named, strict_names)


def is_name_character(character: str) -> bool:
    return bool(_NAME.fullmatch(character))


def _check_depth(tools: list[Any]) -> None:
    level = tools
    for _ in range(_MAX_DEPTH):
        level = [
            each
            for value in level
            if isinstance(value, dict | list)
            for each in (value.values() if isinstance(value, dict) else value)
        ]
    if level:
        raise RequestError(f"tools is nested more than {_MAX_DEPTH} levels deep.", "tools")


def _function(tool: Any, place: str) -> dict[str, Any]:
    function = tool.get("function") if isinstance(tool, dict) else None
    if not isinstance(function, dict) or tool.get("type", "function") != "function":
        raise RequestError(f'{place} must be {{"type": "function", "function": {{"name": ...}}}}.', "tools")
    if not isinstance(name := function.get("name"), str) or not _NAME.fullmatch(name):
        wanted = f"up to {MAX_NAME_CHARACTERS} letters, digits and marks of _.:/-"
        raise RequestError(f"{place} needs a name of {wanted}, not {name!r:.60}.", "tools")
    parameters = function.get("parameters")
    is_object = isinstance(parameters, dict) and "object" in (stated_types(parameters) or ["object"])
    if parameters not in (None, []) and not is_object:
        raise RequestError(f"The parameters of {name} must be the JSON schema of an object.", "tools")
    return function


def _chosen(choice: Any, names: Collection[str]) -> tuple[Collection[str], bool]:
    """The tools that may be called, and whether one must be."""
    match choice:
        case None | "auto":
            return names, False
        case "none":
            return [], False
        case "required" | "any":
            wanted, is_required = names, True
        case {"function": {"name": str(name)}}:
            wanted, is_required = [name], True
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
            wanted = [_function(tool, "Each allowed tool")["name"] for tool in allowed]
            is_required = mode == "required"
        case _:
            forms = '"none", "auto", "required" or {"type": "function", "function": {"name": ...}}'
            raise RequestError(f"tool_choice must be {forms}, not {choice!r:.60}.", "tool_choice")
    if strays := [name for name in wanted if name not in names]:
        raise RequestError(f"tool_choice names {strays[0]!r:.60}, which is not in tools.", "tool_choice")
    if is_required and not wanted:
        raise RequestError("tool_choice asks for a call, but there are no tools.", "tool_choice")
    return wanted, is_required


def _arguments_schema(parameters: dict[str, Any]) -> dict[str, Any]:
    """A function takes only the arguments that it lists, unless its schema says otherwise."""
    is_listed = "properties" in parameters or not parameters.keys() - {"$schema", "title", "description"}
    required, listed = parameters.get("required"), parameters.get("properties")
    if isinstance(required, list) and isinstance(listed, dict):
        is_listed = all(isinstance(name, str) and name in listed for name in required)
    closed = {"additionalProperties": False} if is_listed and not _COMPOSITIONS & parameters.keys() else {}
    return {**closed, **parameters, "type": "object", "nullable": False}
