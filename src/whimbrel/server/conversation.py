"""A conversation as chat templates take it, put together from the blocks or items of a protocol."""

from collections.abc import Collection
from itertools import groupby
from typing import Any

import msgspec

from whimbrel.server.request_body import Json

Parts = list[str | Json]  # text, and media or files as prompts/messages.py reads them

_GAP = "\n\n"
_UNSEEN_IMAGE = "[An image is left out here, since you cannot see images.]"


class Conversation:
    """A turn gives the same message as a string and as blocks, so that a client's next request finds it cached."""

    def __init__(self, modalities: Collection[str]) -> None:
        """`modalities` are those that the model takes."""
        self.left_out: list[str] = []
        self._sees_images = "image" in modalities
        self._messages: list[Json] = []

    def add_instructions(self, parts: Parts) -> None:
        """Later ones join the turn before them.

        At the top they would change the prefix, and as the last turn they keep models from calling tools.
        """
        if not any(parts):
            return
        if self._last_role in ("system", "user", "tool"):
            self._messages[-1]["content"] += parts
        else:
            self._add("user" if self._messages else "system", parts)

    def add_question(self, parts: Parts) -> None:
        self._add("user", parts)

    def add_result(self, call_id: str, parts: Parts) -> None:
        """An agent sends a result again with each later request, so one that is refused would end its work."""
        if not self._sees_images and any(map(_is_image, parts)):
            parts = [_UNSEEN_IMAGE if _is_image(part) else part for part in parts]
            self.left_out.append("tool_result.image")
        self._add("tool", parts)["tool_call_id"] = call_id

    def add_answer(self, parts: Parts) -> None:
        self._answer()["content"] += parts

    def add_thinking(self, text: str) -> None:
        self._answer().setdefault("reasoning_content", []).append(text)

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._answer().setdefault("tool_calls", []).append(call)

    @property
    def ends_in_answer_text(self) -> bool:
        last = self._messages[-1] if self._last_role == "assistant" else {}
        return any(last.get("content", ())) and "tool_calls" not in last

    def messages(self) -> list[Json]:
        messages = []
        for message in self._messages:
            joined = {"content": _joined(message["content"])}
            if thoughts := message.get("reasoning_content"):
                joined["reasoning_content"] = _GAP.join(filter(None, thoughts)) or None
            messages.append(message | joined)
        return messages

    @property
    def _last_role(self) -> str | None:
        return self._messages[-1]["role"] if self._messages else None

    def _answer(self) -> Json:
        return self._messages[-1] if self._last_role == "assistant" else self._add("assistant", [])

    def _add(self, role: str, parts: Parts) -> Json:
        self._messages.append({"role": role, "content": list(parts)})
        return self._messages[-1]


def function_tool(name: str, description: str | None, parameters: Any, is_strict: bool | None) -> Json:
    """As replies/tools/request.py reads it."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": is_strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def arguments_object(text: str) -> Json:
    """For a protocol whose arguments must be an object. What is none, as of a cut-off call, becomes one argument."""
    try:
        return msgspec.json.decode(text or "{}", type=dict)
    except (msgspec.DecodeError, RecursionError):
        return {"arguments": text}


def _is_image(part: str | Json) -> bool:
    return isinstance(part, dict) and part["type"] in ("image", "input_image")


def _joined(parts: Parts) -> Any:
    """Templates put different things between two parts, so neighbouring texts become one."""
    joined: list[Any] = []
    for are_texts, run in groupby(filter(None, parts), lambda part: isinstance(part, str)):
        neighbours: list[Any] = list(run)
        joined += [_GAP.join(neighbours)] if are_texts else neighbours
    return joined
