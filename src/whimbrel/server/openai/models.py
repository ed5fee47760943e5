"""/v1/models."""

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from whimbrel.server.encoding import JsonResponse
from whimbrel.server.endpoint import Endpoint, registry_of
from whimbrel.serving.listing import ModelListing, ModelState
from whimbrel.serving.registry import ModelRegistry


class Model(Struct, tag_field="object", tag="model"):
    id: str
    created: int
    owned_by: str
    parent: str | None  # of an adapter
    max_model_len: int | None  # None if its files cannot be read
    tasks: list[str]
    modalities: list[str]
    size_bytes: int
    state: ModelState


class Models(Struct, tag_field="object", tag="list"):
    data: list[Model]


async def list_models(request: Request) -> Response:
    registry = registry_of(request)
    return JsonResponse(Models([_describe(registry, entry) for entry in registry.listing()]))


async def get_model(request: Request) -> Response:
    registry, name = registry_of(request), request.path_params["name"]
    for entry in registry.listing():
        if entry.name == name:
            return JsonResponse(_describe(registry, entry))
    raise registry.unknown_name(name)


def _describe(registry: ModelRegistry, entry: ModelListing) -> Model:
    return Model(
        id=entry.name,
        created=registry.created,
        owned_by="whimbrel",
        parent=entry.parent,
        max_model_len=entry.context_tokens,
        tasks=list(entry.tasks),
        modalities=["text", *entry.modalities],
        size_bytes=entry.size_bytes,
        state=entry.state,
    )


ENDPOINTS = [
    Endpoint("GET", "/v1/models", list_models, "list_models", "The models and their adapters", gives=Models),
    Endpoint("GET", "/v1/models/{name:path}", get_model, "get_model", "One of those names", gives=Model),
]
