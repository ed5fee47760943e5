"""For a model whose chat template has no place for tools: they are described in its system message."""

import json
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from whimbrel.core.errors import RequestError
from whimbrel.replies.tools.base import calls_of
from whimbrel.replies.tools.hermes import HermesToolFormat
from whimbrel.replies.tools.request import Tools

_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, answer in this form:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>"""


class PromptedToolFormat(HermesToolFormat):
    @staticmethod
    def is_in(template: str) -> bool:
        return True

    def for_template(self, messages: list[Any], tools: Tools | None) -> tuple[list[Any], None]:
        """Calls and their results become text. What is malformed is left for the reader of messages to refuse."""
        plain: list[Any] = []
        for are_results, run in groupby(messages, _is_result):
            if are_results:  # one message for them all, as templates want the roles to alternate
                parts = [part for result in run for part in ("<tool_response>", *_parts(result), "</tool_response>")]
                plain.append({"role": "user", "content": _joined(parts)})
            else:
                plain += map(_with_calls_as_text, run)
        if tools and tools.schemas and plain:
            text = _INSTRUCTIONS.format(tools="\n".join(_dumped(tool["function"]) for tool in tools.listed))
            has_system = isinstance(plain[0], Mapping) and plain[0].get("role") in ("system", "developer")
            own = _parts(plain.pop(0)) if has_system else []
            plain.insert(0, {"role": "system", "content": _joined([*own, text])})
        return plain, None


def _is_result(message: Any) -> bool:
    return isinstance(message, Mapping) and message.get("role") in ("tool", "function")


def _with_calls_as_text(message: Any) -> Any:
    if calls := calls_of(message):
        return message | {"content": _joined([*_parts(message), *map(_call, calls)]), "tool_calls": None}
    return message


def _parts(message: Mapping[str, Any]) -> list[Any]:
    content = message.get("content")
    return content if isinstance(content, list) else [content] if content else []


def _joined(parts: list[Any]) -> list[Any]:
    """Templates put different things between two parts, so neighbouring strings become one."""
    joined: list[Any] = []
    for are_strings, run in groupby(parts, lambda part: isinstance(part, str)):
        neighbours = list(run)
        joined += ["\n".join(neighbours)] if are_strings else neighbours
    return joined


def _call(call: Any) -> str:
    match call:
        case {"function": {"name": str(name)} as function}:
            arguments = function.get("arguments") or {}
            text = arguments if isinstance(arguments, str) else _dumped(arguments)
            return f'<tool_call>\n{{"name": {_dumped(name)}, "arguments": {text}}}\n</tool_call>'
    raise RequestError("Each of a message's tool_calls must have a function with a name.", "messages")


def _dumped(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
