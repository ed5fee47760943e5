"""The course of a request that generates, in any protocol."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence

from starlette.requests import Request
from starlette.responses import Response

from whimbrel.server.disconnect import while_connected
from whimbrel.server.encoding import JsonResponse
from whimbrel.server.endpoint import registry_of
from whimbrel.server.leases import lease_model
from whimbrel.server.request_body import Json, read_json
from whimbrel.server.sse import COMMENT, EventStream
from whimbrel.serving.completion import Completion
from whimbrel.serving.registry import ModelRegistry
from whimbrel.serving.requests import ChatRequest, TextRequest
from whimbrel.serving.served_model import ServedModel


class Exchange(ABC):
    """One request and its reply. A protocol is a subclass: it parses the body, and renders the answers."""

    served: ServedModel
    request: ChatRequest | TextRequest
    ignored_fields: Sequence[str] = ()  # of the body; the reply names them in a header

    @abstractmethod
    def __init__(self, registry: ModelRegistry, content: Json) -> None:
        """Set `served` and `request`. Raises RequestError."""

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
        return COMMENT

    @classmethod
    async def respond(cls, http: Request) -> Response:
        registry = registry_of(http)
        registry.check_queue()  # before a large body is read
        content = await read_json(http, registry.settings)
        await lease_model(http, content.get("model"))
        exchange = cls(registry, content)
        completion = await while_connected(http.receive, exchange.served.generate(exchange.request))
        http.state.completion = completion  # for the log line and the metrics
        if exchange.request.is_streamed:
            return EventStream(
                exchange.stream(completion),
                exchange._headers(completion),
                heartbeat=exchange.heartbeat,
                on_error=exchange.stream_error,
                on_close=completion.abort,
            )
        try:
            reply = await while_connected(http.receive, exchange.whole(completion))
            return JsonResponse(reply, headers=exchange._headers(completion))
        finally:
            completion.abort()

    def _headers(self, completion: Completion) -> dict[str, str]:
        headers = {"x-request-id": completion.id}
        if completion.worker_id is not None:
            headers["x-whimbrel-worker"] = str(completion.worker_id)
        if self.ignored_fields:
            headers["x-whimbrel-ignored"] = ", ".join(self.ignored_fields)
        return headers
