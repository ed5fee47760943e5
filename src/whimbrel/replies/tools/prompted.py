"""For a chat template that has no place for tools, or none for calls: we write them into the messages."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from whimbrel.core.errors import RequestError
from whimbrel.replies.grammar.lark import NAME
from whimbrel.replies.tools.base import CallSyntax, ToolFormat
from whimbrel.replies.tools.json_call import JsonCall
from whimbrel.replies.tools.named_call import PythonCall
from whimbrel.replies.tools.request import Tools
from whimbrel.replies.vocabulary import Vocabulary

_JSON_STYLE = JsonCall(f'{{"name": "{NAME}", "arguments": ', "}", ("name", "arguments"))
_JSON_SYNTAX = CallSyntax("<tool_call>\n", _JSON_STYLE, "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
_JSON_EXAMPLE = """<tool_call>
{"name": "the tool's name", "arguments": {"an argument": "its value"}}
</tool_call>"""

# Of models whose templates list tools and show results, but never a call. Their tags are tokens of theirs.
_UNSHOWN_SYNTAXES = (
    CallSyntax("<|tool_call_start|>[", PythonCall(), ", ", "]<|tool_call_end|>"),  # LFM2
    CallSyntax("<|tool_call|>[", _JSON_STYLE, ", ", "]<|/tool_call|>"),  # Phi-4-mini
    CallSyntax("<|tool_call|>[", _JSON_STYLE, ", ", "]"),  # Granite 3
)

_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, answer in this form:
{example}

Its result comes back{where}. Never repeat a call. Once you have the results that you need, answer the user in plain \
words."""
# A small model that has called twice goes on calling, whatever its instructions say. Tried on SmolLM2-1.7B, which
# heeds few other wordings.
_AFTER_REPEAT = "Now write your final answer as a sentence, unless a result is still missing."
_RESULT = "<tool_response>"


@dataclass(frozen=True)
class TemplateLacks:
    tools: bool = True
    calls: bool = True
    results: bool = True
    system_message: bool = False
    tools_variable: bool = False  # it lists those of the system message instead


class PromptedToolFormat(ToolFormat):
    def __init__(self, syntax: CallSyntax, vocabulary: Vocabulary, lacks: TemplateLacks, example: str) -> None:
        super().__init__(syntax, vocabulary)
        self.lacks = lacks
        self._example = example
        self.result_opener = _RESULT if lacks.results else ""

    @classmethod
    def in_json(cls, vocabulary: Vocabulary, lacks: TemplateLacks | None = None) -> "PromptedToolFormat":
        """The form that most models know."""
        return cls(_JSON_SYNTAX, vocabulary, lacks or TemplateLacks(), _JSON_EXAMPLE)

    @classmethod
    def by_tokens(cls, vocabulary: Vocabulary, tools_variable: bool = False) -> "PromptedToolFormat | None":
        for syntax in _UNSHOWN_SYNTAXES:
            if all(vocabulary.phrase(text).token_ids for text in (syntax.opening, syntax.closing) if "<" in text):
                lacks = TemplateLacks(tools=False, results=False, tools_variable=tools_variable)
                return cls(syntax, vocabulary, lacks, "")
        return None

    def for_template(self, messages: list[Any], tools: Tools | None) -> tuple[list[Any], list[Any] | None]:
        """What is malformed is left for the reader of messages to refuse."""
        is_stuck = bool(tools and tools.schemas and not tools.is_required) and _has_repeated_itself(messages)
        messages = [_with_calls_as_text(each, self.syntax) if self.lacks.calls else each for each in messages]
        if self.lacks.results:
            messages = _with_results_as_text(messages)
            if is_stuck:
                messages[-1]["content"] = _joined([*messages[-1]["content"], f"\n{_AFTER_REPEAT}"])
        if self.lacks.tools_variable:
            return _with_tools_in_system_message(messages, tools) if tools and messages else messages, None
        if not self.lacks.tools:
            return super().for_template(messages, tools)
        if tools and tools.schemas and messages:
            listed = "\n".join(_dumped(tool["function"]) for tool in tools.listed)
            where = f" in {_RESULT}" if self.lacks.results else " to you"
            self._add_instructions(messages, _INSTRUCTIONS.format(tools=listed, example=self._example, where=where))
        return messages, None

    def _add_instructions(self, messages: list[Any], text: str) -> None:
        role = messages[0].get("role") if isinstance(messages[0], Mapping) else None
        if role in ("system", "developer"):
            messages[0] = {**messages[0], "role": "system", "content": _joined([*_parts(messages[0]), text])}
        elif role == "user" and self.lacks.system_message:
            messages[0] = {**messages[0], "content": _joined([f"{text}\n", *_parts(messages[0])])}
        else:
            messages.insert(0, {"role": "system", "content": [text]})


def _with_tools_in_system_message(messages: list[Any], tools: Tools) -> list[Any]:
    listed = {"tools": _dumped([tool["function"] for tool in tools.listed])}
    match messages[0]:
        case {"role": "system" | "developer"} as first:
            return [{**first, "role": "system"} | listed, *messages[1:]]
    return [{"role": "system", "content": ""} | listed, *messages]


def _with_results_as_text(messages: list[Any]) -> list[Any]:
    plain: list[Any] = []
    for are_results, run in groupby(messages, _is_result):
        if are_results:  # one message for them all, as templates want the roles to alternate
            parts = [part for result in run for part in (_RESULT, *_parts(result), "</tool_response>")]
            plain.append({"role": "user", "content": _joined(parts)})
        else:
            plain += run
    return plain


def _has_repeated_itself(messages: list[Any]) -> bool:
    """Whether the history ends in results, all of which the model has had before for the same calls and question."""
    rounds: list[set[str]] = []  # from the last
    results: list[Any] = []
    for message in reversed(messages):
        if _is_result(message):
            results.insert(0, message.get("content"))
        elif (calls := _calls_of(message)) and results:
            rounds.append(
                {f"{_call(call, _JSON_SYNTAX)} {result}" for call, result in zip(calls, results, strict=False)}
            )
            results = []
        else:
            break
    return bool(rounds) and rounds[0] <= set().union(*rounds[1:])


def _calls_of(message: Any) -> list[Any]:
    match message:
        case {"tool_calls": [_, *_] as calls}:
            return list(calls)
        case {"function_call": {} as function}:
            return [{"function": function}]
    return []


def _is_result(message: Any) -> bool:
    return isinstance(message, Mapping) and message.get("role") in ("tool", "function")


def _with_calls_as_text(message: Any, syntax: CallSyntax) -> Any:
    calls = _calls_of(message)
    if not calls:
        return message
    text = syntax.opening + syntax.between.join(_call(call, syntax) for call in calls) + syntax.closing
    content = _joined([*_parts(message), text])
    return {**message, "content": content, "tool_calls": None, "function_call": None}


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


def _call(call: Any, syntax: CallSyntax) -> str:
    match call:
        case {"function": {"name": str(name)} as function}:
            arguments = function.get("arguments") or {}
            text = arguments if isinstance(arguments, str) else _dumped(arguments)
            text = _as_keywords(text) if isinstance(syntax.style, PythonCall) else text
            return syntax.style.head.replace(NAME, _dumped(name)[1:-1]) + text + syntax.style.tail
    raise RequestError("Each of a message's tool_calls must have a function with a name.", "messages")


def _as_keywords(arguments: str) -> str:
    try:
        return ", ".join(f"{key}={_dumped(value)}" for key, value in json.loads(arguments).items())
    except (ValueError, AttributeError, RecursionError):  # it was cut off, or is no object
        return arguments


def _dumped(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
