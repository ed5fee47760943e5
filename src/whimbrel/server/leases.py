"""A request keeps its model loaded until the last of its reply has gone out."""

from contextlib import ExitStack

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from whimbrel.core.tasks import Task
from whimbrel.server.disconnect import while_connected
from whimbrel.server.endpoint import registry_of
from whimbrel.serving.served_model import ServedModel


async def lease_model(request: Request, name: object, task: Task | None = "generate") -> ServedModel:
    """The model that `name` chooses, loaded. Call it once a request, after the body has been read.

    Without a name, it is the first model that does `task`. Raises RequestError.
    """
    name = name if isinstance(name, str) else None
    if registry_of(request).resolve(name, task).is_ready:
        return await acquire_model(request, name, task)
    return await while_connected(request.receive, acquire_model(request, name, task))


async def acquire_model(request: Request, name: str | None, task: Task | None) -> ServedModel:
    """The same, for a caller that itself watches whether the client leaves."""
    lease = await registry_of(request).acquire(name, task)
    releases: ExitStack = request.state.releases
    releases.callback(lease.release)
    return lease.served


async def lease_queried(request: Request) -> ServedModel:
    """For a route whose body has no place for a name: `?model=` chooses."""
    return await lease_model(request, request.query_params.get("model"))


class LeaseKeeper:
    """Middleware that releases a request's lease, however the request ends."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as releases:
            scope.setdefault("state", {})["releases"] = releases
            await self._app(scope, receive, send)
