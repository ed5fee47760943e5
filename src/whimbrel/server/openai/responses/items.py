"""From the items of a request's `input` to a conversation."""

from typing import Literal

from msgspec import Struct

from whimbrel.core.errors import RequestError
from whimbrel.prompts.placed_part import PlacedPart
from whimbrel.server.conversation import Conversation, Parts
from whimbrel.server.openai.responses.tools import ResponseTools, custom_arguments, flat_name
from whimbrel.server.request_body import Json, convert

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
_MEDIA_PARTS = ("input_image", "input_file", "input_audio", "input_video")
# The traces of tools that OpenAI defines or runs, by how their types end.
_HOSTED_ITEMS = ("_call", "_output", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response")


class _Message(Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[Json]


class _Text(Struct):
    text: str


class _Refusal(Struct):
    refusal: str


class _Reasoning(Struct):
    content: list[_Text] | None = None
    summary: list[_Text] | None = None


class _FunctionCall(Struct):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class _CustomCall(Struct):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class _CallOutput(Struct):
    call_id: str
    output: str | list[Json]


class _AdditionalTools(Struct):
    tools: list[Json]


class ItemReader:
    def __init__(self, conversation: Conversation, tools: ResponseTools) -> None:
        self.conversation = conversation
        self.left_out: list[str] = []  # types of items
        self._tools = tools

    def read(self, items: list[Json], param: str) -> None:
        for index, item in enumerate(items):
            self._read_item(item, f"{param}[{index}]")

    def _read_item(self, item: Json, place: str) -> None:
        conversation = self.conversation
        match kind := item.get("type") or "message":
            case "message":
                self._read_message(convert(place, item, _Message), place)
            case "reasoning":
                reasoning = convert(place, item, _Reasoning)
                for part in reasoning.content or reasoning.summary or ():
                    conversation.add_thinking(part.text)
            case "function_call":
                call = convert(place, item, _FunctionCall)
                conversation.add_call(call.call_id, flat_name(call.name, call.namespace), call.arguments)
            case "custom_tool_call":
                call = convert(place, item, _CustomCall)
                conversation.add_call(call.call_id, flat_name(call.name, call.namespace), custom_arguments(call.input))
            case "function_call_output" | "custom_tool_call_output":
                result = convert(place, item, _CallOutput)
                conversation.add_result(result.call_id, _parts(result.output, f"{place}.output"))
            case "additional_tools":
                self._tools.add(convert(place, item, _AdditionalTools).tools, f"{place}.tools")
            case str() if kind.endswith(_HOSTED_ITEMS):
                self.left_out.append(kind)
            case _:
                raise RequestError(
                    f"{place} has the type {kind!r:.60}; use message, reasoning, function_call, custom_tool_call or "
                    "the output of a call.",
                    place,
                )

    def _read_message(self, message: _Message, place: str) -> None:
        parts = _parts(message.content, f"{place}.content")
        if message.role == "user":
            self.conversation.add_question(parts)
        elif message.role == "assistant":
            self.conversation.add_answer(parts)
        else:
            self.conversation.add_instructions(parts)


def _parts(content: str | list[Json], param: str) -> Parts:
    if isinstance(content, str):
        return [content]
    return [_part(part, f"{param}[{index}]") for index, part in enumerate(content)]


def _part(part: Json, place: str) -> str | Json:
    kind = part.get("type")
    if kind in _TEXT_PARTS:
        return convert(place, part, _Text).text
    if kind == "refusal":
        return convert(place, part, _Refusal).refusal
    if kind == "input_image" and part.get("file_id") and not part.get("image_url"):
        raise RequestError(f"{place} has a file_id, but this server stores no files; send image_url.", place)
    if kind in _MEDIA_PARTS:
        return PlacedPart(place, part)
    raise RequestError(f"{place} has the type {kind!r:.60}; use input_text, input_image or input_file.", place)
