"""/v1/messages and /v1/messages/count_tokens."""

import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType
from starlette.requests import Request
from starlette.responses import Response

from whimbrel.compat.request_fields import note_ignored
from whimbrel.prompts.prepared import Truncation
from whimbrel.server.anthropic.body import MessagesBody, MessagesReader
from whimbrel.server.conversation import arguments_object
from whimbrel.server.disconnect import while_connected
from whimbrel.server.encoding import JsonResponse, encode
from whimbrel.server.endpoint import Endpoint
from whimbrel.server.errors import AnthropicError
from whimbrel.server.exchange import Exchange
from whimbrel.server.request_body import Json, ModelBody
from whimbrel.server.sse import frame
from whimbrel.serving.completion import Completion
from whimbrel.serving.events import Block, BlockDelta, BlockEnd, BlockStart, Event, Finish
from whimbrel.serving.registry import ModelRegistry
from whimbrel.serving.requests import ChatRequest
from whimbrel.serving.served_model import ServedModel

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"]

# Claude Code gives up after ten minutes of pings alone. Other clients may not expect what is sent from then on.
PINGS_ALONE_SECONDS = 240.0
_SIGNATURE = "unsigned"  # never checked; clients do not send thinking back unless it has one


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


ContentBlock = TextBlock | ThinkingBlock | ToolUseBlock


class AnthropicUsage(Struct):
    input_tokens: int  # without the cached ones
    cache_read_input_tokens: int
    output_tokens: int
    cache_creation_input_tokens: int = 0


class AnthropicMessage(Struct, tag="message"):
    id: str
    model: str
    content: list[ContentBlock]
    usage: AnthropicUsage
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None
    role: Literal["assistant"] = "assistant"
    truncated: Truncation | UnsetType = UNSET


class TextDelta(Struct, tag="text_delta"):
    text: str


class ThinkingDelta(Struct, tag="thinking_delta"):
    thinking: str


class SignatureDelta(Struct, tag="signature_delta"):
    signature: str


class InputJsonDelta(Struct, tag="input_json_delta"):
    partial_json: str


class MessageEnding(Struct):
    stop_reason: StopReason | None
    stop_sequence: str | None


class MessageStart(Struct, tag="message_start"):
    message: AnthropicMessage


class ContentBlockStart(Struct, tag="content_block_start"):
    index: int
    content_block: ContentBlock


class ContentBlockDelta(Struct, tag="content_block_delta"):
    index: int
    delta: TextDelta | ThinkingDelta | SignatureDelta | InputJsonDelta


class ContentBlockStop(Struct, tag="content_block_stop"):
    index: int


class MessageDelta(Struct, tag="message_delta"):
    delta: MessageEnding
    usage: AnthropicUsage
    truncated: Truncation | UnsetType = UNSET


class MessageStop(Struct, tag="message_stop"):
    pass


class Ping(Struct, tag="ping"):
    pass


MessageEvent = (
    MessageStart | ContentBlockStart | ContentBlockDelta | ContentBlockStop | MessageDelta | MessageStop | Ping
)


class TokenCount(Struct):
    input_tokens: int


_DELTA_TYPES: dict[str, Any] = {"text": TextDelta, "reasoning": ThinkingDelta, "call": InputJsonDelta}


class MessagesExchange(Exchange):
    reads_in_thread = True
    request: ChatRequest

    def __init__(self, registry: ModelRegistry, content: Json) -> None:
        head = ModelBody.read(content)
        self.model, self.is_streamed = head.model, bool(head.stream)
        self._content = content
        self._id = f"msg_{uuid.uuid4().hex}"
        self._reply_name = registry.describe(self.model, "generate").name
        self._received_at = time.monotonic()
        self._has_started = self._has_tokens = False

    def read(self, served: ServedModel) -> ChatRequest:
        reader = MessagesReader(self._content, served)
        request = reader.request()
        self.ignored_fields = note_ignored(reader.left_out, MessagesBody.__struct_fields__)
        return request

    def headers(self, completion: Completion | None = None) -> dict[str, str]:
        return super().headers(completion) | ({"request-id": completion.id} if completion else {})

    async def whole(self, completion: Completion) -> bytes:
        (answer,) = await completion.whole()
        message, ending = self._message(completion), _ending(completion, answer.finish)
        message.content = [_content_block(block, _SIGNATURE) for block in answer.blocks]
        message.stop_reason, message.stop_sequence = ending.stop_reason, ending.stop_sequence
        return encode(message)

    async def stream(self, completion: Completion) -> AsyncGenerator[bytes, None]:
        """The message starts with its first token, since only then is it known how much of the prompt was cached."""
        async with aclosing(completion.updates()) as updates:
            async for update in updates:
                events: list[MessageEvent] = [] if self._has_started else [MessageStart(self._message(completion))]
                self._has_started = self._has_tokens = True
                for event in update.events:
                    events += _events(completion, event)
                if events:
                    yield b"".join(map(_frame, events))

    def stream_error(self, error: Exception) -> bytes:
        return _frame(AnthropicError.of(error))

    def heartbeat(self) -> bytes:
        """After a long wait, the message starts without its counts and gets deltas that change nothing."""
        events: list[MessageEvent] = [Ping()]
        if not self._has_tokens and time.monotonic() > self._received_at + PINGS_ALONE_SECONDS:
            no_usage = AnthropicUsage(0, 0, 0)
            if not self._has_started:
                events.append(MessageStart(AnthropicMessage(self._id, self._reply_name, [], no_usage)))
                self._has_started = True
            events.append(MessageDelta(MessageEnding(None, None), no_usage))
        return b"".join(map(_frame, events))

    def _message(self, completion: Completion) -> AnthropicMessage:
        truncated = completion.truncation or UNSET
        return AnthropicMessage(self._id, self._reply_name, [], _usage(completion), truncated=truncated)


async def count_tokens(http: Request) -> Response:
    exchange = await MessagesExchange.receive(http)

    async def count() -> int:
        await exchange.prepare(http)
        with exchange.served.preparing():
            prepared = await exchange.served.chat_prompt(exchange.request)
        return len(prepared.prompt.token_ids)

    num_tokens = await while_connected(http.receive, count())
    return JsonResponse(TokenCount(num_tokens), headers=exchange.headers())


def _events(completion: Completion, event: Event) -> list[MessageEvent]:
    match event:
        case BlockStart(index, kind, call_id, name):
            return [ContentBlockStart(index, _content_block(Block(kind, "", call_id, name), signature=""))]
        case BlockDelta(index, kind, text):
            return [ContentBlockDelta(index, _DELTA_TYPES[kind](text))]
        case BlockEnd(index, "reasoning"):
            return [ContentBlockDelta(index, SignatureDelta(_SIGNATURE)), ContentBlockStop(index)]
        case BlockEnd(index):
            return [ContentBlockStop(index)]
    assert isinstance(event, Finish)
    return [MessageDelta(_ending(completion, event), _usage(completion), completion.truncation or UNSET), MessageStop()]


def _content_block(block: Block, signature: str) -> ContentBlock:
    if block.kind == "call":
        return ToolUseBlock(block.call_id, block.name, arguments_object(block.text))
    return ThinkingBlock(block.text, signature) if block.kind == "reasoning" else TextBlock(block.text)


def _ending(completion: Completion, finish: Finish) -> MessageEnding:
    if finish.reason == "length":
        is_at_limit = completion.usage.num_output_tokens == completion.sampling.max_tokens
        return MessageEnding("max_tokens" if is_at_limit else "model_context_window_exceeded", None)
    if finish.reason == "tool_calls":
        return MessageEnding("tool_use", None)
    if isinstance(finish.stop_reason, str):
        return MessageEnding("stop_sequence", finish.stop_reason)
    return MessageEnding("end_turn", None)


def _usage(completion: Completion) -> AnthropicUsage:
    usage = completion.usage
    num_computed_tokens = usage.num_prompt_tokens - usage.num_cached_tokens
    return AnthropicUsage(num_computed_tokens, usage.num_cached_tokens, usage.num_output_tokens)


def _frame(event: Struct) -> bytes:
    return frame(encode(event), str(event.__struct_config__.tag))


ENDPOINTS = [
    Endpoint(
        "POST",
        "/v1/messages",
        MessagesExchange.respond,
        "create_message",
        "Answer a conversation, as Anthropic's API does",
        takes=MessagesBody,
        gives=AnthropicMessage,
        streams=MessageEvent,
    ),
    Endpoint(
        "POST",
        "/v1/messages/count_tokens",
        count_tokens,
        "count_message_tokens",
        "The length of a conversation's prompt",
        takes=MessagesBody,
        gives=TokenCount,
    ),
]
