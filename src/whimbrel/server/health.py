"""The server's state, for /health and --state-file."""

import json
import logging
import os
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType
from starlette.requests import Request
from starlette.responses import Response

from whimbrel.compat.persona_replies import PersonaState
from whimbrel.core.errors import RequestError, StartupError
from whimbrel.core.events import EngineLoad
from whimbrel.server.encoding import JsonResponse
from whimbrel.server.endpoint import Endpoint, registry_of
from whimbrel.server.errors import Error, describe_error, error_headers
from whimbrel.serving.registry import ModelRegistry
from whimbrel.serving.served_model import ServedModel


class Worker(Struct):
    id: int
    pid: int | None
    state: str
    load: EngineLoad | None


class Health(PersonaState, kw_only=True):
    status: str
    workers: list[Worker]


class Status(Struct):
    """All that /health tells a request without the key."""

    status: Literal["ok"]


class Unhealthy(Error):
    status: Literal["loading", "draining"]
    workers: list[Worker] | UnsetType


async def health(request: Request) -> Response:
    """If there is an API key, a request without it gets the status alone."""
    registry = registry_of(request)
    is_stranger = getattr(request.state, "is_stranger", False)
    try:
        served = registry.find()
        if not registry.cluster.is_ready:
            raise RequestError("No worker is ready; they are being restarted.", status=503)
    except RequestError as error:
        status: Literal["loading", "draining"] = "draining" if registry.is_draining else "loading"
        reply = Unhealthy(describe_error(error), status, UNSET if is_stranger else _workers(registry))
        return JsonResponse(reply, error.status, error_headers(error))
    return JsonResponse(Status("ok") if is_stranger else _full_state(registry, served, "ok"))


def clear_state_file(registry: ModelRegistry) -> None:
    """Launchers wait for the file to appear, so that of an earlier run must go."""
    if registry.settings.state_file:
        path = Path(registry.settings.state_file)
        if path.exists() and not path.is_file():
            raise StartupError(f"{path} is not a plain file; name one with --state-file.")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _draft_of(path).touch()
            _draft_of(path).unlink()
            path.unlink(missing_ok=True)
        except OSError as error:
            raise StartupError(f"{path} cannot be written ({error.strerror}); name another --state-file.") from None


def write_state_file(registry: ModelRegistry, status: str = "ok") -> None:
    """A reader sees the old content or the new, never a part. The server outlives a failure, such as a full disk."""
    if registry.settings.state_file and registry.served:
        path = Path(registry.settings.state_file)
        state = msgspec.to_builtins(_full_state(registry, registry.served, status))
        try:
            _draft_of(path).write_text(json.dumps(state, indent=2) + "\n")
            os.replace(_draft_of(path), path)
        except OSError as error:
            logging.getLogger("whimbrel").warning("The state file %s cannot be written: %s.", path, error.strerror)


def _workers(registry: ModelRegistry) -> list[Worker]:
    return [Worker(worker.id, worker.pid, worker.state, worker.load) for worker in registry.cluster.workers()]


def _full_state(registry: ModelRegistry, served: ServedModel, status: str) -> Health:
    return Health.of(served, registry.load_seconds, status=status, workers=_workers(registry))


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}")


_SUMMARY = "The server's state; without a key that it needs, the status alone"
ENDPOINTS = [
    Endpoint("GET", "/health", health, "health", _SUMMARY, gives=Health),
    Endpoint("GET", "/v1/health", health, "v1_health", _SUMMARY, gives=Health),
]
