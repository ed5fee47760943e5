"""The course of a request that generates, in any protocol."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Sequence
from contextlib import ExitStack, aclosing
from typing import ClassVar, Self

from starlette.requests import Request
from starlette.responses import Response

from whimbrel.server import sse
from whimbrel.server.disconnect import while_connected
from whimbrel.server.encoding import JsonResponse
from whimbrel.server.endpoint import registry_of
from whimbrel.server.errors import note_refusal
from whimbrel.server.request_body import Json, read_json
from whimbrel.serving.completion import Completion
from whimbrel.serving.registry import ModelRegistry
from whimbrel.serving.requests import ChatRequest, TextRequest
from whimbrel.serving.served_model import ServedModel


class Exchange(ABC):
    """One request and its reply. A protocol is a subclass: it parses the body, and renders the answers."""

    stream_type: ClassVar[str] = sse.EVENTS
    reads_in_thread: ClassVar[bool] = False  # for a `read` that walks every message, which would hold up the streams

    model: str | None  # the name that the request gives
    is_streamed: bool
    served: ServedModel
    request: ChatRequest | TextRequest
    ignored_fields: Sequence[str] = ()  # of the body; the reply names them in a header

    @abstractmethod
    def __init__(self, registry: ModelRegistry, content: Json) -> None:
        """Set `model` and `is_streamed`. From here on, `heartbeat` and `stream_error` work. Raises RequestError."""

    @abstractmethod
    def read(self, served: ServedModel) -> ChatRequest | TextRequest:
        """The rest of the body, once the model is loaded. Raises RequestError."""

    @abstractmethod
    async def whole(self, completion: Completion) -> bytes:
        """The reply as JSON."""

    @abstractmethod
    def stream(self, completion: Completion) -> AsyncGenerator[bytes, None]:
        """The reply as frames, the protocol's last words included."""

    @abstractmethod
    def stream_error(self, error: Exception) -> bytes:
        """The frames that end a stream which has failed."""

    def heartbeat(self) -> bytes:
        """A frame that shows a waiting client that the request is alive."""
        return sse.COMMENT

    @classmethod
    def for_loaded_model(cls, registry: ModelRegistry, content: Json) -> Self:
        """With its `request` set, for a caller that keeps the model loaded."""
        exchange = cls(registry, content)
        exchange.served = registry.find(exchange.model)
        exchange.request = exchange.read(exchange.served)
        return exchange

    @classmethod
    async def receive(cls, http: Request) -> Self:
        registry = registry_of(http)
        registry.check_queue()  # before a large body is read
        return cls(registry, await read_json(http, registry.settings))

    @classmethod
    async def respond(cls, http: Request) -> Response:
        exchange = await cls.receive(http)
        return await exchange.answer(http)

    async def answer(self, http: Request) -> Response:
        if self.is_streamed and not registry_of(http).resolve(self.model, "generate").is_ready:
            return await self._answer_while_loading(http)
        completion = await while_connected(http.receive, self._start(http))
        if self.is_streamed:
            return self._event_stream(http, self.stream(completion), completion)
        reply = await while_connected(http.receive, self.whole(completion))
        return JsonResponse(reply, headers=self.headers(completion))

    async def load(self, http: Request) -> None:
        """Set `served`, which stays loaded until the reply has gone out."""
        registry = registry_of(http)
        registry.check_task(self.model, "generate")
        lease = await registry.acquire(self.model)
        _cleanups(http).callback(lease.release)
        self.served = lease.served
        self.served.check_task("generate")

    async def prepare(self, http: Request) -> None:
        """Set `served` and `request`."""
        await self.load(http)
        if self.reads_in_thread:
            with self.served.preparing():
                self.request = await asyncio.to_thread(self.read, self.served)
        else:
            self.request = self.read(self.served)

    def headers(self, completion: Completion | None = None) -> dict[str, str]:
        headers = {"x-request-id": completion.id} if completion else {}
        if completion and completion.worker_id is not None:
            headers["x-whimbrel-worker"] = str(completion.worker_id)
        if self.ignored_fields:
            headers["x-whimbrel-ignored"] = ", ".join(self.ignored_fields)
        return headers

    async def _start(self, http: Request) -> Completion:
        await self.prepare(http)
        completion = await self.served.generate(self.request)
        _cleanups(http).callback(completion.abort)
        http.state.completion = completion  # for the log line and the metrics
        return completion

    async def _answer_while_loading(self, http: Request) -> Response:
        """A refusal that comes soon has its own status. After that the stream opens, so that its client waits."""
        starting = asyncio.create_task(self._start(http))
        _cleanups(http).callback(_abandon, starting)
        await while_connected(http.receive, asyncio.wait([starting], timeout=sse.HEARTBEAT_SECONDS))
        completion = starting.result() if starting.done() else None
        return self._event_stream(http, self._stream_once(starting), completion)

    async def _stream_once(self, starting: Awaitable[Completion]) -> AsyncGenerator[bytes, None]:
        async with aclosing(self.stream(await starting)) as frames:
            async for frame in frames:
                yield frame

    def _event_stream(
        self, http: Request, frames: AsyncGenerator[bytes, None], completion: Completion | None
    ) -> Response:
        def on_error(error: Exception) -> bytes:
            note_refusal(http.scope, error)
            return self.stream_error(error)

        return sse.EventStream(
            frames,
            self.headers(completion),
            heartbeat=self.heartbeat,
            on_error=on_error,
            on_close=_cleanups(http).close,
            media_type=self.stream_type,
        )


def _cleanups(http: Request) -> ExitStack:
    """They run however the request ends."""
    return http.state.releases


def _abandon(task: asyncio.Task[Completion]) -> None:
    if not task.cancel() and not task.cancelled():
        task.exception()  # or asyncio would log a refusal whose client has left
