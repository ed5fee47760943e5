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
from whimbrel.serving.listing import ModelState
from whimbrel.serving.managed_model import ManagedModel
from whimbrel.serving.registry import ModelRegistry


class Worker(Struct):
    id: int
    pid: int | None
    state: str
    load: EngineLoad | None


class ModelHealth(Struct):
    name: str
    state: ModelState
    error: str | None  # why its last load failed
    workers: list[Worker]


class Health(PersonaState, kw_only=True):
    """Of one model, while it is loaded."""

    status: str
    workers: list[Worker]
    models: list[ModelHealth]


class Overview(Struct):
    """Of a server whose models come and go."""

    status: str
    workers: list[Worker]
    models: list[ModelHealth]


class Status(Struct):
    """All that /health tells a request without the key."""

    status: Literal["ok"]


class Unhealthy(Error):
    status: Literal["loading", "draining"]
    workers: list[Worker] | UnsetType


async def health(request: Request) -> Response:
    """If there is an API key, a request without it gets the status alone. It loads no model.

    A server of several is healthy whatever befalls one of them; `?model=` asks about that one.
    """
    registry = registry_of(request)
    is_stranger = getattr(request.state, "is_stranger", False)
    model = _only_model(registry)
    if registry.has_several and registry.is_started and not is_stranger and (name := request.query_params.get("model")):
        model = registry.resolve(name)
    try:
        registry.check_open()
        if model:
            _check_model(model)
    except RequestError as error:
        status: Literal["loading", "draining"] = "draining" if registry.is_draining else "loading"
        reply = Unhealthy(describe_error(error), status, UNSET if is_stranger else _workers(registry.models))
        return JsonResponse(reply, error.status, error_headers(error))
    return JsonResponse(Status("ok") if is_stranger else _full_state(registry, model, "ok"))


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
    if registry.settings.state_file and registry.is_started:
        path = Path(registry.settings.state_file)
        state = msgspec.to_builtins(_full_state(registry, _only_model(registry), status))
        try:
            _draft_of(path).write_text(json.dumps(state, indent=2) + "\n")
            os.replace(_draft_of(path), path)
        except OSError as error:
            logging.getLogger("whimbrel").warning("The state file %s cannot be written: %s.", path, error.strerror)


def _only_model(registry: ModelRegistry) -> ManagedModel | None:
    return None if registry.has_several else registry.models[0]


def _check_model(model: ManagedModel) -> None:
    if model.state == "failed":
        raise RequestError(f"The model {model.name} failed to load.", status=503)
    if model.served and not model.served.cluster.is_ready:
        raise RequestError("No worker is ready; they are being restarted.", status=503)


def _workers(models: list[ManagedModel]) -> list[Worker]:
    return [Worker(each.id, each.pid, each.state, each.load) for model in models for each in model.workers()]


def _full_state(registry: ModelRegistry, model: ManagedModel | None, status: str) -> Health | Overview:
    shown = [model] if model else registry.models
    models = [ModelHealth(each.name, each.state, each.error, _workers([each])) for each in shown]
    if model is None or model.served is None:
        return Overview(status, _workers(shown), models)
    load_seconds = model.load_seconds if model.is_on_demand else registry.load_seconds
    return Health.of(model.served, load_seconds, status=status, workers=_workers(shown), models=models)


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}")


_SUMMARY = "The server's state; without a key that it needs, the status alone"
ENDPOINTS = [
    Endpoint("GET", "/health", health, "health", _SUMMARY, gives=Health),
    Endpoint("GET", "/v1/health", health, "v1_health", _SUMMARY, gives=Health),
]
