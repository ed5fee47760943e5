"""/v1/models."""

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from whimbrel.core.errors import RequestError
from whimbrel.server.encoding import JsonResponse
from whimbrel.server.endpoint import Endpoint, registry_of
from whimbrel.serving.registry import ModelRegistry


class Model(Struct, tag_field="object", tag="model"):
    id: str
    created: int
    owned_by: str
    parent: str | None  # of an adapter
    max_model_len: int


class Models(Struct, tag_field="object", tag="list"):
    data: list[Model]


async def list_models(request: Request) -> Response:
    registry = registry_of(request)
    return JsonResponse(Models([_describe(registry, name) for name in registry.find().names]))


async def get_model(request: Request) -> Response:
    registry, name = registry_of(request), request.path_params["name"]
    if name not in registry.find().names:
        raise RequestError(f"No model is named {name!r:.100}; /v1/models lists the names.", "model", 404)
    return JsonResponse(_describe(registry, name))


def _describe(registry: ModelRegistry, name: str) -> Model:
    served = registry.find(name)
    parent = None if name in served.settings.names else served.names[0]
    return Model(name, registry.created, "whimbrel", parent, served.info.context_tokens)


ENDPOINTS = [
    Endpoint("GET", "/v1/models", list_models, "list_models", "The names of the model and its adapters", gives=Models),
    Endpoint("GET", "/v1/models/{name:path}", get_model, "get_model", "One of those names", gives=Model),
]
