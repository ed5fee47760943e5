"""/v1/responses."""

import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from whimbrel.compat.request_fields import note_ignored, unknown_fields
from whimbrel.core.errors import RequestError
from whimbrel.server.conversation import Conversation
from whimbrel.server.encoding import encode
from whimbrel.server.endpoint import Endpoint
from whimbrel.server.errors import ErrorDetail, describe_error
from whimbrel.server.exchange import Exchange
from whimbrel.server.openai.responses import objects, stored
from whimbrel.server.openai.responses.body import WITHOUT_EFFECT, ResponsesBody, refuse_unsupported
from whimbrel.server.openai.responses.items import ItemReader
from whimbrel.server.openai.responses.objects import ResponseEvent, ResponseObject
from whimbrel.server.openai.responses.tools import ResponseTools
from whimbrel.server.openai.responses.writer import ItemWriter
from whimbrel.server.request_body import Json, ModelBody
from whimbrel.server.sse import frame
from whimbrel.serving.completion import Completion
from whimbrel.serving.events import Finish
from whimbrel.serving.registry import ModelRegistry
from whimbrel.serving.requests import ChatRequest
from whimbrel.serving.response_store import StoredResponse
from whimbrel.serving.served_model import ServedModel


class ResponsesExchange(Exchange):
    reads_in_thread = True

    def __init__(self, registry: ModelRegistry, content: Json) -> None:
        head = ModelBody.read(content)
        refuse_unsupported(content)
        self.model, self.is_streamed = head.model, bool(head.stream)
        self._registry = registry
        self._content = content
        self._key = uuid.uuid4().hex
        name = registry.describe(self.model, "generate").name
        self._response = ResponseObject(id=f"resp_{self._key}", created_at=int(time.time()), model=name)
        self._tools = ResponseTools()
        self._history: tuple[bytes, ...] = ()  # as a StoredResponse has it
        self._frames: list[bytes] = []  # that have yet to go out
        self._num_events = 0

    def read(self, served: ServedModel) -> ChatRequest:
        body = self._body = ResponsesBody.read(self._content)
        self._tools.add(body.tools, "tools")
        reader = self._read_items(served)
        if not (messages := reader.conversation.messages()):
            raise RequestError("input must be a string, or a list with at least one message.", "input")
        request = ChatRequest(
            **body.request_fields(served, **body.sampling_arguments()),
            constraint_param="text",
            logprobs_param="top_logprobs",
            messages=messages,
            tools=self._tools.functions,
            tool_choice=self._tools.choice(body.tool_choice),
            parallel_tool_calls=body.parallel_tool_calls,
            reasoning_effort=body.reasoning.effort,
        )
        left_out = unknown_fields(self._content, ResponsesBody.__struct_fields__, WITHOUT_EFFECT)
        left_out += [f"tools.{kind}" for kind in self._tools.left_out]
        left_out += [f"input.{kind}" for kind in reader.left_out] + reader.conversation.left_out
        left_out += ["text.verbosity"] if body.text.verbosity else []
        self.ignored_fields = note_ignored(left_out, ResponsesBody.__struct_fields__)
        self._repeat_in_response(request)
        return request

    async def whole(self, completion: Completion) -> bytes:
        async for _ in self._write(completion):
            pass
        return encode(self._response)

    async def stream(self, completion: Completion) -> AsyncGenerator[bytes, None]:
        yield self.heartbeat()
        async with aclosing(self._write(completion)) as steps:
            async for _ in steps:
                if self._frames:
                    yield self._take_frames()

    def heartbeat(self) -> bytes:
        """Codex counts no comment as life."""
        self._open()
        self._emit("response.in_progress", response=self._response)
        return self._take_frames()

    def stream_error(self, error: Exception) -> bytes:
        detail = describe_error(error)
        failure = objects.ResponseFailure(_error_code(detail), detail.message)
        self._open()
        self._emit("error", code=failure.code, message=detail.message, param=detail.param, error=detail)
        self._emit("response.failed", response=replace(self._response, status="failed", error=failure, store=False))
        return self._take_frames()

    def _read_items(self, served: ServedModel) -> ItemReader:
        body, store = self._body, self._registry.stored_responses
        if body.previous_response_id:
            self._history = stored.find_response(store, body.previous_response_id, "previous_response_id").history
        earlier = stored.items_of(self._history, self._registry)
        served.limits.check_messages(earlier + body.items)
        items = stored.with_references_resolved(body.items, store, self._registry.settings.max_body_size)
        reader = ItemReader(Conversation(served.prompts.modalities), self._tools)
        reader.conversation.add_instructions([body.instructions or ""])
        reader.read(earlier, "previous_response_id")
        reader.read(items, "input")
        if body.store:
            self._history += (encode(items),)
        return reader

    def _repeat_in_response(self, request: ChatRequest) -> None:
        body = self._body
        self._response = replace(
            self._response,
            instructions=body.instructions,
            previous_response_id=body.previous_response_id,
            store=body.store,
            max_output_tokens=body.max_output_tokens,
            temperature=request.sampling.temperature,
            top_p=request.sampling.top_p,
            tools=self._tools.accepted,
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
            reasoning=body.reasoning,
            text=replace(body.text, format=body.text.format or {"type": "text"}),
            truncation=body.truncation,
            metadata=body.metadata,
        )

    async def _write(self, completion: Completion) -> AsyncGenerator[None, None]:
        """Complete the response, with a pause after each update."""
        writer = ItemWriter(self._key, self._tools, self.served.vocabulary, self._body.wants_summary, self._emit)
        async with aclosing(completion.updates()) as updates:
            async for update in updates:
                if update.logprobs:  # a stream too ends with them all
                    num_entries = completion.usage.num_output_tokens * (1 + self._body.top_logprobs)
                    self.served.limits.check_reply(num_entries, "top_logprobs")
                writer.write(update)
                if update.finish:
                    self._finish(completion, writer, update.finish)
                yield

    def _finish(self, completion: Completion, writer: ItemWriter, finish: Finish) -> None:
        response, usage = self._response, completion.usage
        response.output = writer.items
        response.truncated = completion.truncation or UNSET
        response.usage = objects.ResponseUsage(
            input_tokens=usage.num_prompt_tokens,
            input_tokens_details=objects.InputTokensDetails(usage.num_cached_tokens),
            output_tokens=usage.num_output_tokens,
            output_tokens_details=objects.OutputTokensDetails(writer.num_reasoning_tokens),
            total_tokens=usage.num_prompt_tokens + usage.num_output_tokens,
        )
        if finish.reason == "length":
            response.status, response.incomplete_details = "incomplete", objects.IncompleteDetails()
        else:
            response.status, response.completed_at = "completed", int(time.time())
        if response.store:
            entry = StoredResponse(encode(response), (*self._history, encode(response.output)))
            response.store = self._registry.stored_responses.add(response.id, entry)
        self._emit(f"response.{response.status}", response=response)

    def _open(self) -> None:
        if not self._num_events:
            self._emit("response.created", response=self._response)

    def _emit(self, kind: str, **fields: Any) -> None:
        if self.is_streamed:
            self._frames.append(frame(encode(ResponseEvent(kind, self._num_events, **fields)), kind))
            self._num_events += 1

    def _take_frames(self) -> bytes:
        frames, self._frames = self._frames, []
        return b"".join(frames)


def _error_code(detail: ErrorDetail) -> str:
    """Codex chooses by it whether to shorten its history, to try again or to give up."""
    if "prompt is too long" in detail.message:
        return "context_length_exceeded"
    if detail.code == 429:
        return "rate_limit_exceeded"
    return "invalid_prompt" if detail.code < 500 else "server_error"


ENDPOINTS = [
    Endpoint(
        "POST",
        "/v1/responses",
        ResponsesExchange.respond,
        "create_response",
        "Answer a conversation, as OpenAI's Responses API does",
        takes=ResponsesBody,
        gives=ResponseObject,
        streams=ResponseEvent,
    ),
    Endpoint(
        "GET", "/v1/responses/{name}", stored.get_response, "get_response", "A stored response", gives=ResponseObject
    ),
    Endpoint(
        "DELETE",
        "/v1/responses/{name}",
        stored.delete_response,
        "delete_response",
        "Forget a stored response",
        gives=objects.DeletedResponse,
    ),
]
