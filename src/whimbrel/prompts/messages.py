"""Read chat messages as clients write them, into the one form that chat templates expect."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from whimbrel.core.errors import RequestError
from whimbrel.core.request import Modality
from whimbrel.prompts.allowance import Allowance
from whimbrel.prompts.document_parts import DocumentPart, is_document, read_document
from whimbrel.prompts.placed_part import PlacedPart
from whimbrel.prompts.tokens import check_text

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {"function": "tool"}
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MODALITIES: tuple[Modality, ...] = ("image", "audio", "video")
_MEDIA_TYPES = {name: kind for kind in _MODALITIES for name in (kind, f"{kind}_url", f"input_{kind}")}
_MEDIA_TYPES["image_pil"] = "image"
_PART_OPTIONS = {
    "image": ("detail", "max_frames"),
    "audio": (),
    "video": ("fps", "max_frames", "start_time", "end_time", "size"),
}
_MAX_DEPTH = 64
_CHARACTERS_PER_VALUE = 16  # what any value or part counts as, so that a million empty ones are not free


@dataclass(frozen=True)
class MediaPart:
    modality: Modality
    source: Any  # a URL or a path; offline also bytes, an image or an array
    param: str  # where it stands in the request, for errors
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Conversation:
    # Plain JSON. Content is always a list of {"type": "text", "text": ...} and {"type": modality}.
    messages: list[dict[str, Any]]
    media: list[MediaPart]  # in the order of the messages
    unread: list[DocumentPart]  # files that are left out of `messages`, as their parts were not given


def read_messages(
    messages: Any, allowance: Allowance, documents: Mapping[str, list[Any]] | None = None
) -> Conversation:
    """`documents` has the parts that stand for each file, by its `param`."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message.", "messages")
    conversation = Conversation([], [], [])
    for at, message in enumerate(messages):
        conversation.messages.append(_message(message, f"messages[{at}]", conversation, documents or {}, allowance))
    _tie_old_calls(conversation.messages)
    return conversation


def _tie_old_calls(messages: list[dict[str, Any]]) -> None:
    """A `function_call` and its result have no id, and templates need one."""
    call_id = None
    for place, message in enumerate(messages):
        if message.pop("function_call", None):
            call_id = message["tool_calls"][0]["id"] = f"call{place:05}"
        elif message["role"] == "tool" and call_id:
            message.setdefault("tool_call_id", call_id)
        else:
            call_id = None


def plain_data(value: Any, param: str, allowance: Allowance, depth: int = 0) -> Any:
    """A copy made of JSON's types alone, so that a template can reach no method of a caller's object."""
    if depth > _MAX_DEPTH:
        raise RequestError(f"{param} is nested more than {_MAX_DEPTH} levels deep.", param)
    value = _dumped(value)
    allowance.spend(_CHARACTERS_PER_VALUE + (len(value) if isinstance(value, str) else 0), param)
    if isinstance(value, str):
        return check_text(str.__str__(value), param)
    if isinstance(value, Mapping):
        return {
            plain_data(str(key), param, allowance): plain_data(item, param, allowance, depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [plain_data(item, param, allowance, depth + 1) for item in value]
    if value is None or isinstance(value, bool | int | float):
        return value
    raise RequestError(f"{param} holds a {type(value).__name__}, which is not JSON data.", param)


def _dumped(value: Any) -> Any:
    """The `openai` client's reply objects are often put straight back into a conversation."""
    return value.model_dump() if hasattr(value, "model_dump") else value


def _message(
    message: Any, param: str, found: Conversation, documents: Mapping[str, list[Any]], allowance: Allowance
) -> dict[str, Any]:
    message = _dumped(message)
    if not isinstance(message, Mapping):
        raise RequestError(f"{param} must be an object with a role and content.", param)
    role = message.get("role")
    if not isinstance(role, str) or role.lower() not in _ROLES:
        raise RequestError(f"{param}.role must be one of {', '.join(_ROLES)}, not {role!r:.60}.", f"{param}.role")
    # A null or an empty list must look absent, or templates print it or take the wrong branch.
    extras = {key: value for key, value in message.items() if key != "content" and value is not None}
    tidy = {key: value for key, value in plain_data(extras, param, allowance).items() if value != []}
    tidy["role"] = _ROLES[role.lower()]
    if "tool_calls" in tidy:
        tidy.pop("function_call", None)  # some clients write a call both ways
        tidy["tool_calls"] = _tool_calls(tidy["tool_calls"], f"{param}.tool_calls", allowance)
    elif function := tidy.get("function_call"):
        calls = [{"type": "function", "function": function}]
        tidy["tool_calls"] = _tool_calls(calls, f"{param}.function_call", allowance)
    if isinstance(reasoning := tidy.get("reasoning_content", tidy.get("reasoning")), str):
        tidy |= {"reasoning": reasoning, "reasoning_content": reasoning}

    content = message.get("content")
    if content in (None, "") and isinstance(tidy.get("refusal"), str):
        content = tidy.pop("refusal")
    if content is None and tidy["role"] == "user":
        raise RequestError(f"{param} has no content.", f"{param}.content")
    if content is None or isinstance(content, str | Mapping):
        content = [content or ""]
    if not isinstance(content, list | tuple):
        raise RequestError(f"{param}.content must be a string or a list of parts.", f"{param}.content")
    tidy["content"] = []
    for at, part in enumerate(map(_dumped, content or [""])):
        place = part.place if isinstance(part, PlacedPart) else f"{param}.content[{at}]"
        if is_document(part) and place not in documents:
            allowance.spend(_CHARACTERS_PER_VALUE, place)
            found.unread.append(read_document(part, place))
        else:
            tidy["content"] += [_part(each, place, found.media, allowance) for each in documents.get(place, [part])]
    return tidy


def _tool_calls(calls: Any, param: str, allowance: Allowance) -> list[dict[str, Any]]:
    if not isinstance(calls, list):
        raise RequestError(f"{param} must be a list.", param)
    for call in calls:
        function = call.get("function") if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RequestError(f"Each of {param} must have a function with a name.", param)
        arguments = function.get("arguments") or {}
        if isinstance(arguments, str) and arguments.strip() in ("", "null"):
            arguments = {}
        if isinstance(arguments, str):  # the wire has JSON text, and templates want the object
            try:
                parsed = json.loads(arguments)
            except (ValueError, RecursionError):
                parsed = None  # a call that max_tokens cut off is shown as the model wrote it
            arguments = plain_data(parsed, param, allowance) if isinstance(parsed, dict) else arguments
        function["arguments"] = arguments
    return calls


def _part(part: Any, param: str, media: list[MediaPart], allowance: Allowance) -> dict[str, str]:
    part = {"text": part} if isinstance(part, str) else _dumped(part)
    if not isinstance(part, Mapping):
        raise RequestError(f"{param} must be an object with a type.", param)
    kind = part.get("type") or next((name for name in (*_MEDIA_TYPES, "text") if part.get(name) is not None), None)
    if isinstance(kind, str) and kind in _TEXT_KEYS:
        if not isinstance(text := part.get(_TEXT_KEYS[kind]), str):
            raise RequestError(f"{param}.{_TEXT_KEYS[kind]} must be a string.", param)
        return {"type": "text", "text": plain_data(text, param, allowance)}
    if isinstance(kind, str) and kind in _MEDIA_TYPES:
        allowance.spend(_CHARACTERS_PER_VALUE, param)
        media.append(_media_part(part, _MEDIA_TYPES[kind], param))
        return {"type": _MEDIA_TYPES[kind]}
    raise RequestError(f"{param} has type {kind!r:.60}; use text, image_url, input_audio, video_url or file.", param)


def _media_part(part: Mapping[str, Any], modality: Modality, param: str) -> MediaPart:
    keys = [name for name, kind in _MEDIA_TYPES.items() if kind == modality]
    keys += ["url", "path", f"{modality}_path", "data"]
    options: dict[str, Any] = {}
    source: Any = part
    for _ in range(2):  # the source is in the part, or in an object inside it
        if isinstance(source, Mapping):
            options |= {name: source[name] for name in _PART_OPTIONS[modality] if source.get(name) is not None}
            key = next((key for key in keys if source.get(key) is not None), "")
            source = source.get(key)
    if source is None or isinstance(source, Mapping):
        raise RequestError(f'{param} names no {modality}; give "{modality}_url": {{"url": ...}}.', param)
    if key == "data" and isinstance(source, str) and "://" not in source[:16] and source[:5].lower() != "data:":
        source = f"data:;base64,{source}"
    return MediaPart(modality, source, param, options)
