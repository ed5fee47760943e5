"""/api/chat and /api/generate."""

import re
import time
from abc import abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import ClassVar, Literal

from msgspec import UNSET, Struct, UnsetType
from starlette.requests import Request
from starlette.responses import Response

from whimbrel.compat.request_fields import note_ignored, unknown_fields
from whimbrel.core.errors import RequestError
from whimbrel.prompts.prepared import Truncation
from whimbrel.server.conversation import arguments_object
from whimbrel.server.disconnect import while_connected
from whimbrel.server.encoding import JsonResponse, encode, encode_each
from whimbrel.server.endpoint import Endpoint, registry_of
from whimbrel.server.errors import OllamaError
from whimbrel.server.exchange import Exchange
from whimbrel.server.logprobs import TokenLogprob, token_logprobs
from whimbrel.server.ollama.body import (
    OllamaBody,
    OllamaCall,
    OllamaChatBody,
    OllamaFunction,
    OllamaGenerateBody,
    OllamaOptions,
)
from whimbrel.server.ollama.models import served_name, timestamp
from whimbrel.server.request_body import Json, ModelBody
from whimbrel.server.sse import JSON_LINES
from whimbrel.serving.completion import Completion
from whimbrel.serving.events import BlockDelta, BlockEnd, BlockStart, Update
from whimbrel.serving.registry import ModelRegistry
from whimbrel.serving.requests import ChatRequest, TextRequest
from whimbrel.serving.served_model import ServedModel

_NANOSECONDS = 10**9


class OllamaReply(Struct, kw_only=True):
    """A whole reply or a line of a stream. Only one that is `done` has the fields after that."""

    model: str
    created_at: str
    logprobs: list[TokenLogprob] | UnsetType = UNSET
    done: bool = False
    done_reason: Literal["stop", "length", "load", "unload"] | UnsetType = UNSET
    total_duration: int | UnsetType = UNSET  # in nanoseconds, as are the other durations
    load_duration: int | UnsetType = UNSET  # until the prompt was ready
    prompt_eval_count: int | UnsetType = UNSET
    prompt_eval_cached_count: int | UnsetType = UNSET  # of those
    prompt_eval_duration: int | UnsetType = UNSET
    eval_count: int | UnsetType = UNSET
    eval_duration: int | UnsetType = UNSET
    truncated: Truncation | UnsetType = UNSET


class OllamaMessage(Struct):
    role: Literal["assistant"]
    content: str
    thinking: str | UnsetType = UNSET
    tool_calls: list[OllamaCall] | UnsetType = UNSET


class OllamaChatReply(OllamaReply, kw_only=True):
    message: OllamaMessage


class OllamaGenerateReply(OllamaReply, kw_only=True):
    response: str
    thinking: str | UnsetType = UNSET


class OllamaExchange(Exchange):
    stream_type = JSON_LINES
    reads_in_thread = True
    body_type: ClassVar[type[OllamaBody]]
    input_fields: ClassVar[tuple[str, ...]]  # a request with none of them only loads its model, or unloads it

    def __init__(self, registry: ModelRegistry, content: Json) -> None:
        head = ModelBody.read(content)
        self.model = served_name(registry, head.model)
        self.is_streamed = head.stream is not False
        self._content = content | {"model": self.model}
        self._reply_name = registry.describe(self.model, "generate").name
        self._received_at = time.monotonic()
        self._open_call: tuple[BlockStart, list[str]] | None = None
        self._num_calls = 0

    def read(self, served: ServedModel) -> ChatRequest | TextRequest:
        body = self.body_type.read(self._content)
        own = (*body.__struct_fields__, *(f"options.{name}" for name in OllamaOptions.__struct_fields__))
        left_out = body.left_out(self._content)
        request = body.request(served, left_out)
        self.ignored_fields = note_ignored(left_out, own)
        return request

    async def answer(self, http: Request) -> Response:
        if any(self._content.get(name) for name in self.input_fields):
            return await super().answer(http)
        body = self.body_type.read(self._content)
        self.ignored_fields = note_ignored(unknown_fields(self._content, body.__struct_fields__, ()), self.input_fields)
        reply = self._reply()
        reply.done = True
        if re.fullmatch(r"[0.]+[a-z]*", str(body.keep_alive)):
            _unload(registry_of(http), self.model)
            reply.done_reason = "unload"
        else:
            await while_connected(http.receive, self.load(http))
            reply.done_reason = "load"
        return JsonResponse(_line(reply), headers=self.headers())

    async def whole(self, completion: Completion) -> bytes:
        (answer,) = await completion.whole()
        num_entries = len(answer.logprobs or ()) * (1 + (completion.sampling.logprobs or 0))
        (data,) = await encode_each(lambda: [self._done(self._reply_of(answer), completion)], num_entries)
        return data

    async def stream(self, completion: Completion) -> AsyncGenerator[bytes, None]:
        """The last line has no text, since some clients read none in it."""
        async with aclosing(completion.updates()) as updates:
            async for update in updates:
                num_calls = self._num_calls
                reply = self._reply_of(update)
                if update.text() or update.text("reasoning") or update.logprobs or self._num_calls > num_calls:
                    yield _line(reply)
        yield _line(self._done(self._reply(), completion))

    def stream_error(self, error: Exception) -> bytes:
        return _line(OllamaError.of(error))

    def heartbeat(self) -> bytes:
        """Clients parse every line, so it is a piece of the answer with no text."""
        return _line(self._reply())

    @abstractmethod
    def _reply(self, text: str = "", thinking: str = "", calls: list[OllamaCall] | None = None) -> OllamaReply: ...

    def _reply_of(self, update: Update) -> OllamaReply:
        reply = self._reply(update.text(), update.text("reasoning"), self._ended_calls(update))
        reply.logprobs = token_logprobs(update, self.served.vocabulary) or UNSET
        return reply

    def _ended_calls(self, update: Update) -> list[OllamaCall]:
        """A call is sent whole."""
        calls = []
        for event in update.events:
            match event, self._open_call:
                case BlockStart(kind="call") as start, _:
                    self._open_call = start, []
                case BlockDelta(kind="call", text=text), (_, pieces):
                    pieces.append(text)
                case BlockEnd(kind="call"), (start, pieces):
                    function = OllamaFunction(start.name, arguments_object("".join(pieces)), self._num_calls)
                    calls.append(OllamaCall(function, start.call_id))
                    self._num_calls += 1
        return calls

    def _done(self, reply: OllamaReply, completion: Completion) -> OllamaReply:
        usage = completion.usage
        reply.done = True
        reply.done_reason = completion.finish_reasons[0]
        reply.total_duration = nanoseconds(time.monotonic() - self._received_at)
        reply.load_duration = nanoseconds(completion.started_at - self._received_at)
        reply.prompt_eval_count = usage.num_prompt_tokens
        reply.prompt_eval_cached_count = usage.num_cached_tokens
        reply.prompt_eval_duration = nanoseconds(completion.prompt_seconds)
        reply.eval_count = usage.num_output_tokens
        reply.eval_duration = nanoseconds(completion.output_seconds)
        reply.truncated = completion.truncation or UNSET
        return reply


class OllamaChatExchange(OllamaExchange):
    body_type = OllamaChatBody
    input_fields = ("messages",)

    def _reply(self, text: str = "", thinking: str = "", calls: list[OllamaCall] | None = None) -> OllamaReply:
        message = OllamaMessage("assistant", text, thinking or UNSET, calls or UNSET)
        return OllamaChatReply(model=self._reply_name, created_at=timestamp(time.time()), message=message)


class OllamaGenerateExchange(OllamaExchange):
    body_type = OllamaGenerateBody
    input_fields = ("prompt", "images")

    def _reply(self, text: str = "", thinking: str = "", calls: list[OllamaCall] | None = None) -> OllamaReply:
        now = timestamp(time.time())
        return OllamaGenerateReply(model=self._reply_name, created_at=now, response=text, thinking=thinking or UNSET)


def nanoseconds(seconds: float) -> int:
    """Never 0, since clients divide by it."""
    return max(round(seconds * _NANOSECONDS), 1)


def _unload(registry: ModelRegistry, name: str | None) -> None:
    """Once the requests that it has are answered."""
    model = registry.resolve(name, "generate")
    if not model.is_on_demand:
        raise RequestError(f"{model.name} stays loaded, unless the server is given --idle-timeout.", "keep_alive")
    if model.instance:
        model.instance.retire("a client has asked for that")


def _line(content: Struct) -> bytes:
    return encode(content) + b"\n"


ENDPOINTS = [
    Endpoint(
        "POST",
        "/api/chat",
        OllamaChatExchange.respond,
        "ollama_chat",
        "Answer a conversation, as Ollama does",
        takes=OllamaChatBody,
        gives=OllamaChatReply,
        streams=OllamaChatReply,
        stream_type=JSON_LINES,
    ),
    Endpoint(
        "POST",
        "/api/generate",
        OllamaGenerateExchange.respond,
        "ollama_generate",
        "Answer a prompt, as Ollama does",
        takes=OllamaGenerateBody,
        gives=OllamaGenerateReply,
        streams=OllamaGenerateReply,
        stream_type=JSON_LINES,
    ),
]
