"""Reshape a history where a template would fail on it, or lose a part of it. Any other stays as it is."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from whimbrel.prompts.guard import unguarded
from whimbrel.prompts.probes import Probes, text_part

Message = dict[str, Any]  # of a `Conversation`

_INSTRUCTIONS = ("system", "developer")


def fit_history(messages: list[Message], probes: Probes) -> list[Message]:
    """Media keep their order."""
    messages = _with_names_as_text(messages, probes)
    messages = _with_instructions_placed(messages, probes)
    messages = _with_turns_alternating(messages, probes)
    if any("tool_calls" in message for message in messages) and probes.shows_calls:
        messages = _with_results_tied(messages, probes)
        messages = list(_with_calls_apart(messages, probes))
    return [fit_answer(message, probes) for message in messages]


def fit_answer(message: Message, probes: Probes) -> Message:
    """Put an assistant's thinking and arguments where the template looks for them."""
    if message["role"] != "assistant":
        return message
    if reasoning := message.get("reasoning_content"):
        if "thinking" not in message and probes.wants_thinking_key:
            message = message | {"thinking": reasoning}
            if "tool_calls" in message and _has_content(message) and not probes.takes_thinking_and_text_beside_calls:
                said = [part["text"] for part in message["content"] if "text" in part]
                media = [part for part in message["content"] if "text" not in part]
                message |= {"thinking": "\n\n".join([reasoning, *said]), "content": media or [text_part("")]}
    elif probes.needs_reasoning:
        message = message | {"reasoning_content": ""}
    if "tool_calls" in message and probes.shows_calls:
        message = message | {"tool_calls": [_fit_arguments(call, probes) for call in message["tool_calls"]]}
    return message


def _fit_arguments(call: dict[str, Any], probes: Probes) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, dict):
        arguments = json.dumps(arguments, ensure_ascii=False) if probes.wants_arguments_as_text else arguments
    elif not (isinstance(arguments, str) and probes.shows_arguments_as_text):
        arguments = {"arguments": arguments}  # as of a call that was cut off
    return call | {"function": call["function"] | {"arguments": arguments}}


def _has_content(message: Message) -> bool:
    return message["content"] != [text_part("")]


def _joined(first: list[Any], gap: str, second: list[Any]) -> list[Any]:
    if "text" in first[-1] and "text" in second[0]:
        return [*first[:-1], text_part(first[-1]["text"] + gap + second[0]["text"]), *second[1:]]
    return first + second


def _merged(first: Message, second: Message) -> Message:
    return first | {"content": _joined(first["content"], "\n\n", second["content"])}


def _with_names_as_text(messages: list[Message], probes: Probes) -> list[Message]:
    """A lone assistant's name tells no speakers apart, and the model would start its answers with it."""
    assistants = {str(message.get("name")) for message in messages if message["role"] == "assistant"}
    roles = (*_INSTRUCTIONS, "user", *(["assistant"] if len(assistants) > 1 else []))
    named = []
    for message in messages:
        name = message.get("name")
        if name and message["role"] in roles and _has_content(message) and not probes.shows_name(message["role"]):
            message = message | {"content": _joined([text_part(f"{name}:")], " ", message["content"])}
        named.append(message)
    return named


def _with_instructions_placed(messages: list[Message], probes: Probes) -> list[Message]:
    """Later ones stay in their place, as a user's text: at the top, they would change every turn's prefix."""
    placed: list[Message] = []
    for message in messages:
        role = message["role"]
        if role not in _INSTRUCTIONS or not placed or not probes.shows_text(role):
            placed.append(message)
            continue
        is_leading = placed[-1]["role"] in _INSTRUCTIONS
        if probes.shows_later(role, is_leading):
            placed.append(message)
        elif placed[-1]["role"] == "assistant":
            placed.append(message | {"role": "user"})
        else:
            placed[-1] = _merged(placed[-1], message)
    return placed


def _with_turns_alternating(messages: list[Message], probes: Probes) -> list[Message]:
    turns: list[Message] = []
    for message in messages:
        role = message["role"]
        is_repeated = role in ("user", "assistant") and turns and turns[-1]["role"] == role
        if is_repeated and "tool_calls" not in turns[-1] and not probes.takes_two_in_a_row(role):
            turns[-1] = message | _merged(turns[-1], message)
        else:
            turns.append(message)
    return turns


def _with_results_tied(messages: list[Message], probes: Probes) -> list[Message]:
    """Give calls ids that the template takes, and results the name of their tool if it needs that."""
    tied = []
    names: dict[str, str] = {}
    for message in messages:
        if calls := message.get("tool_calls"):
            names |= {str(call.get("id")): call["function"]["name"] for call in calls}
            if not probes.takes_any_call_id:
                message = message | {"tool_calls": [call | {"id": _short_id(call.get("id"))} for call in calls]}
        elif message["role"] == "tool":
            call_id = message.get("tool_call_id")
            if "name" not in message and probes.needs_name_of_result:
                message = message | {"name": names.get(str(call_id), "tool")}
            if not probes.takes_any_call_id:
                message = message | {"tool_call_id": _short_id(call_id)}
        tied.append(message)
    return tied


def _short_id(call_id: Any) -> str:
    """Mistral's templates want nine letters and digits."""
    text = unguarded(str(call_id))
    return text if len(text) == 9 and text.isalnum() else hashlib.sha256(text.encode()).hexdigest()[:9]


def _with_calls_apart(messages: list[Message], probes: Probes) -> Iterator[Message]:
    """Where a message has a place for one call alone, each goes just before its result."""
    waiting: list[dict[str, Any]] = []  # calls
    first: Message | None = None  # the message that they came in, until it has been used

    def with_call(place: int) -> Message:
        nonlocal first
        message, first = first or {"role": "assistant", "content": [text_part("")]}, None
        return message | {"tool_calls": [waiting.pop(place)]}

    for message in messages:
        if message["role"] == "tool" and waiting:
            ids = [call.get("id") for call in waiting]
            yield with_call(ids.index(message.get("tool_call_id")) if message.get("tool_call_id") in ids else 0)
        while message["role"] != "tool" and waiting:
            yield with_call(0)
        calls = message.get("tool_calls", [])
        if calls and _has_content(message) and probes.wants_text_before_calls:
            yield {"role": "assistant", "content": message["content"]}
            message = message | {"content": [text_part("")]}
        if len(calls) > 1 and not probes.shows_two_calls:
            waiting, first = list(calls), message
        else:
            yield message
    while waiting:
        yield with_call(0)
