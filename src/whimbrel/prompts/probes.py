"""What a chat template can show, found by trying it. Each verdict is sought on first need, and follows from the
template alone."""

import json
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from typing import Any

from whimbrel.core.request import Modality

# Messages, tools and variables to a text; None if the template fails.
Render = Callable[[list[Any], list[Any] | None, Mapping[str, Any]], str | None]

PROBE = "52081 79346"  # digits, which a template that changes the case leaves as they are
_WORD = "w64127"
_CALL_ID, _OTHER_CALL_ID = "call00001", "call00002"


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _tool(properties: dict[str, Any], **more: Any) -> dict[str, Any]:
    parameters = {"type": "object", "properties": properties, "required": [], **more}
    return {"type": "function", "function": {"name": "look", "description": "Look.", "parameters": parameters}}


def _call(call_id: str = _CALL_ID, arguments: Any = None) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": "look", "arguments": arguments or {}}}


_TOOLS = [_tool({"at": {"type": "string", "description": "What."}})]


class Probes:
    def __init__(self, render: Render, placeholders: Mapping[Modality, str]) -> None:
        self._render = render
        self._placeholders: dict[Any, str] = dict(placeholders)
        self.shows = cache(self._shows)
        self.shows_name = cache(self._shows_name)
        self.shows_later = cache(self._shows_later)
        self.takes_two_in_a_row = cache(self._takes_two_in_a_row)
        self.takes_effort = cache(self._takes_effort)
        self.heeds = cache(self._heeds)

    def shows_text(self, role: str) -> bool | None:
        verdicts = {self.shows(role, "string"), self.shows(role, "text")} - {None}
        return any(verdicts) if verdicts else None

    def _shows(self, role: str, form: str, beside_tools: bool = False) -> bool | None:
        """Whether the template shows a "string", one "text" part, the last of several "parts", or a modality's part.

        None if it fails on the probe, which may lack something that real messages have.
        """
        forms = {"string": PROBE, "text": [text_part(PROBE)], "parts": [text_part("Hello"), text_part(PROBE)]}
        content = forms.get(form, [{"type": form}])
        verdict = None
        for other in ("Hello", [text_part("Hello")]):
            user, message = {"role": "user", "content": other}, {"role": role, "content": content}
            conversations: dict[str, list[Any]] = {
                "user": [message],
                "assistant": [user, message, user],
                "tool": [
                    user,
                    {"role": "assistant", "content": other, "tool_calls": [_call()]},
                    message | {"tool_call_id": _CALL_ID, "name": "look"},
                ],
            }
            text = self._render(conversations.get(role, [message, user]), _TOOLS if beside_tools else None, {})
            if text is None:
                continue
            is_dumped = any(dump(content) in text for dump in (str, json.dumps)) and form != "string"
            if self._placeholders.get(form, PROBE) in text and not is_dumped:
                return True
            verdict = False
        return verdict

    @cached_property
    def between_parts(self) -> str:
        """What it puts between two parts of a user's message."""
        text = self._render([{"role": "user", "content": [text_part(_WORD), text_part(PROBE)]}], None, {}) or ""
        return text.partition(_WORD)[2].partition(PROBE)[0] if self.shows("user", "parts") else "\n"

    def _says(self, role: str, text: str = "Hello", **more: Any) -> dict[str, Any]:
        wants_parts = self.shows(role, "text") and not self.shows(role, "string")
        return {"role": role, "content": [text_part(text)] if wants_parts else text, **more}

    def _has(self, messages: list[Any], tools: list[Any] | None = None, wanted: str = PROBE) -> bool:
        return wanted in (self._render(messages, tools, {}) or "")

    def _shows_name(self, role: str) -> bool:
        user, named = self._says("user"), self._says(role, name=PROBE)
        return self._has({"user": [named], "assistant": [user, named, user]}.get(role, [named, user]))

    def _shows_later(self, role: str, is_leading: bool) -> bool:
        """Of instructions that follow others at the start, or that come within the conversation."""
        user = self._says("user")
        earlier = [self._says(role, _WORD), *([] if is_leading else [user, self._says("assistant")])]
        messages = [*earlier, self._says(role, PROBE), user]
        return self._has(messages) and self._has(messages, wanted=_WORD)

    def _takes_two_in_a_row(self, role: str) -> bool:
        user = self._says("user")
        messages = [user, user] if role == "user" else [user, self._says(role), self._says(role), user]
        return self._render(messages, None, {}) is not None

    def _round(self, calls: list[Any], text: str = "", **more: Any) -> list[dict[str, Any]]:
        results = [self._says("tool", tool_call_id=call["id"], name="look") for call in calls]
        if self.needs_reasoning:
            more = {"reasoning_content": ""} | more
        return [self._says("user"), self._says("assistant", text, tool_calls=calls, **more), *results]

    @cached_property
    def needs_reasoning(self) -> bool:
        user = self._says("user")
        plain, thought = self._says("assistant", PROBE), self._says("assistant", PROBE, reasoning_content="")
        return not self._has([user, plain, user]) and self._has([user, thought, user])

    @cached_property
    def wants_thinking_key(self) -> bool:
        def shows(key: str) -> bool:
            return self._has([self._says("user"), self._says("assistant", **{key: PROBE})])

        return not shows("reasoning_content") and not shows("reasoning") and shows("thinking")

    @cached_property
    def takes_thinking_and_text_beside_calls(self) -> bool:
        return self._render(self._round([_call()], "Hello", thinking="Hm"), _TOOLS, {}) is not None

    def _arguments(self, word: str) -> Any:
        return json.dumps({"at": word}) if self.wants_arguments_as_text else {"at": word}

    @cached_property
    def shows_calls(self) -> bool:
        return self._has(self._round([_call(arguments=self._arguments(_WORD))]), _TOOLS, _WORD)

    @cached_property
    def shows_arguments_as_text(self) -> bool:
        return self._has(self._round([_call(arguments=json.dumps({"at": _WORD}))]), _TOOLS, _WORD)

    @cached_property
    def wants_arguments_as_text(self) -> bool:
        """It fails on an object, or prints it as Python does."""
        text = self._render(self._round([_call(arguments={"at": _WORD})]), _TOOLS, {})
        return (text is None or str({"at": _WORD}) in text) and self.shows_arguments_as_text

    @cached_property
    def shows_two_calls(self) -> bool:
        calls = [_call(arguments=self._arguments("Hello")), _call(_OTHER_CALL_ID, self._arguments(_WORD))]
        return self._has(self._round(calls), _TOOLS, _WORD)

    @cached_property
    def wants_text_before_calls(self) -> bool:
        """It drops the text of a message that has calls, and shows it as a message of its own."""
        calls = [_call(arguments=self._arguments(_WORD))]
        user, *rest = self._round(calls)
        apart = [user, self._says("assistant", PROBE), *rest, self._says("assistant"), user]
        return not self._has(self._round(calls, PROBE), _TOOLS) and self._has(apart, _TOOLS)

    @cached_property
    def takes_any_call_id(self) -> bool:
        call = _call("call_0123456789abcdef", self._arguments(_WORD))
        return self._render(self._round([call]), _TOOLS, {}) is not None

    @cached_property
    def needs_name_of_result(self) -> bool:
        *earlier, result = self._round([_call(arguments=self._arguments(_WORD))])
        return self._render([*earlier, {key: result[key] for key in result.keys() - {"name"}}], _TOOLS, {}) is None

    @cached_property
    def wants_plain_schemas(self) -> bool:
        """It lists tools, but loses what stands behind a reference or in a union."""
        inner = {"type": "object", "properties": {_WORD: {"type": "string", "description": "What."}}}
        referring = _tool({"at": {"$ref": "#/$defs/Place"}}, **{"$defs": {"Place": inner}})
        optional = _tool({"at": {"anyOf": [inner, {"type": "null"}]}})
        user = [self._says("user")]
        return self._has(user, _TOOLS, "look") and not all(self._has(user, [t], _WORD) for t in (referring, optional))

    @cached_property
    def wants_whole_tools(self) -> bool:
        """It fails on a tool that lacks a description or parameters."""
        bare = {"type": "function", "function": {"name": "look"}}
        user = [self._says("user")]
        fails = self._render(user, [bare, _tool({"at": {"type": "string"}})], {}) is None
        return fails and self._has(user, _TOOLS, "look")

    def _takes_effort(self, effort: str) -> bool:
        return self._render([self._says("user")], None, {"reasoning_effort": effort}) is not None

    def _heeds(self, variable: str) -> bool:
        """Whether a switch changes the prompt."""
        on, off = (self._render([self._says("user")], None, {variable: value}) for value in (True, False))
        return None not in (on, off) and on != off
