"""Responses' kinds of tools, as the plain functions that models know."""

from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

from whimbrel.core.errors import RequestError
from whimbrel.server.conversation import arguments_object, function_tool, named_choice
from whimbrel.server.request_body import Json, convert

# A custom tool takes free text. To a model it is a function with this one argument.
_INPUT = "input"
_INPUT_SCHEMA = {"type": "object", "properties": {_INPUT: {"type": "string"}}, "required": [_INPUT]}


class _InputFormat(Struct):
    type: Literal["text", "grammar"]
    syntax: str = ""
    definition: str = ""


class _Tool(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: _InputFormat | None = None


class _Namespace(Struct):
    name: str
    tools: list[Json]
    description: str | None = None


class _Name(Struct):
    name: str
    namespace: str | None = None


class _AllowedTools(Struct):
    tools: list[Json]
    mode: Literal["auto", "required"] = "auto"


@dataclass(frozen=True)
class ClientTool:
    """A tool as its client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class ResponseTools:
    def __init__(self) -> None:
        self.functions: list[Json] = []
        self.accepted: list[Json] = []  # as the request gave them
        self.left_out: list[str] = []  # the types of those that OpenAI defines or runs
        self._by_flat_name: dict[str, ClientTool] = {}

    def add(self, tools: list[Json], param: str) -> None:
        for index, tool in enumerate(tools):
            place = f"{param}[{index}]"
            if tool.get("type") == "namespace":
                self._add_namespace(convert(place, tool, _Namespace), place)
            elif not self._add_one(tool, place, None, None):
                continue
            self.accepted.append(tool)

    def client_tool(self, name: str) -> ClientTool:
        """Of a name that the model has called, which it may have made up."""
        return self._by_flat_name.get(name) or ClientTool(name)

    def choice(self, choice: str | Json | None) -> Any:
        """As a ChatRequest takes it."""
        if not isinstance(choice, dict):
            return choice
        if choice.get("type") != "allowed_tools":
            return _chosen(choice)
        allowed = convert("tool_choice", choice, _AllowedTools)
        tools = [_chosen(tool) for tool in allowed.tools if tool.get("type") in ("function", "custom")]
        return {"type": "allowed_tools", "allowed_tools": {"mode": allowed.mode, "tools": tools}}

    def _add_namespace(self, namespace: _Namespace, place: str) -> None:
        for index, tool in enumerate(namespace.tools):
            preface = None if index else namespace.description  # once, as it may be long
            self._add_one(tool, f"{place}.tools[{index}]", namespace.name, preface)

    def _add_one(self, given: Json, place: str, namespace: str | None, preface: str | None) -> bool:
        kind = given.get("type")
        if not isinstance(kind, str):
            raise RequestError(f"{place} needs a type, such as function.", place)
        if kind not in ("function", "custom"):
            self.left_out.append(kind)
            return False
        tool = convert(place, given, _Tool)
        name = flat_name(tool.name, namespace)
        paragraphs = [preface, tool.description, _input_advice(tool.format) if kind == "custom" else None]
        description = "\n\n".join(filter(None, paragraphs)) or None
        parameters = _INPUT_SCHEMA if kind == "custom" else tool.parameters
        self.functions.append(function_tool(name, description, parameters, tool.strict))
        self._by_flat_name[name] = ClientTool(tool.name, namespace, is_custom=kind == "custom")
        return True


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def custom_arguments(text: str) -> Json:
    return {_INPUT: text}


def custom_input(arguments: str) -> str:
    """The one string among them, whatever the model has named it; or else all that it wrote."""
    given = arguments_object(arguments)
    values = [given[_INPUT]] if _INPUT in given else list(given.values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments


def _input_advice(shape: _InputFormat | None) -> str:
    advice = f"Give this tool's text as the argument `{_INPUT}`."
    if shape is None or shape.type == "text":
        return advice
    return f"{advice} It must match this {shape.syntax} grammar:\n{shape.definition}"


def _chosen(choice: Json) -> Json:
    if choice.get("type") not in ("function", "custom"):
        fault = f"tool_choice can name only a function or a custom tool, not {choice.get('type')!r:.60}."
        raise RequestError(fault, "tool_choice")
    named = convert("tool_choice", choice, _Name)
    return named_choice(flat_name(named.name, named.namespace))
