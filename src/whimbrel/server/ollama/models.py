"""/api/tags, /api/show, /api/ps and /api/version. None of them loads a model."""

import asyncio
import hashlib
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

import whimbrel
from whimbrel.core.errors import RequestError, StartupError
from whimbrel.server.encoding import JsonResponse
from whimbrel.server.endpoint import Endpoint, registry_of
from whimbrel.server.request_body import Body, read_json
from whimbrel.serving.listing import ModelListing
from whimbrel.serving.managed_model import ManagedModel
from whimbrel.serving.registry import ModelRegistry

_API_VERSION = "0.13.0"  # clients compare it, as plain numbers, before they use tools or thinking
_NEVER = 2**33  # in the year 2242; clients need a date, and Go's nanoseconds end soon after
_CAPABILITIES = {"generate": ["completion", "tools"], "embed": ["embedding"]}
_MODALITY_CAPABILITIES = {"image": "vision", "audio": "audio"}


class OllamaDetails(Struct):
    parent_model: str
    format: str
    family: str
    families: list[str]
    parameter_size: str  # empty: it is not known without reading the weights
    quantization_level: str  # empty until the model has been loaded


class OllamaModel(Struct):
    name: str
    model: str
    modified_at: str
    size: int
    digest: str  # of its name; clients use it as a key
    details: OllamaDetails


class OllamaLoadedModel(OllamaModel):
    expires_at: str
    size_vram: int
    context_length: int | None


class OllamaModels(Struct):
    models: list[OllamaModel]


class OllamaLoadedModels(Struct):
    models: list[OllamaLoadedModel]


class OllamaShowBody(Body, kw_only=True):
    model: str | None = None
    name: str | None = None  # its older name


class OllamaShown(Struct):
    modified_at: str
    details: OllamaDetails
    model_info: dict[str, Any]
    capabilities: list[str]
    template: str  # in Jinja
    modelfile: str = ""
    parameters: str = ""


class OllamaVersion(Struct):
    version: str
    whimbrel_version: str


def served_name(registry: ModelRegistry, name: str | None) -> str | None:
    """Without the tag that clients add to a name which has none."""
    if name is None or any(name in model.names for model in registry.models):
        return name
    return name.removesuffix(":latest")


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


async def list_models(request: Request) -> Response:
    """Those that Ollama's routes can use."""
    registry = registry_of(request)
    entries = [entry for entry in registry.listing() if _CAPABILITIES.keys() & entry.tasks]
    return JsonResponse(OllamaModels([OllamaModel(**_fields(registry, entry)) for entry in entries]))


async def list_loaded_models(request: Request) -> Response:
    registry = registry_of(request)
    models = []
    for entry in registry.listing():
        if served := registry.resolve(entry.name).served:
            loaded = OllamaLoadedModel(
                **_fields(registry, entry),
                expires_at=timestamp(entry.unloads_at or _NEVER),
                size_vram=0 if served.info.device == "cpu" else entry.size_bytes,
                context_length=entry.context_tokens,
            )
            models.append(loaded)
    return JsonResponse(OllamaLoadedModels(models))


async def show_model(request: Request) -> Response:
    registry = registry_of(request)
    body = OllamaShowBody.read(await read_json(request, registry.settings))
    name = served_name(registry, body.model or body.name)
    entry, model = registry.describe(name), registry.resolve(name)
    capabilities = [each for task in entry.tasks for each in _CAPABILITIES.get(task, ())]
    template = ""
    if "generate" in entry.tasks:
        template, thinks = await _template_of(model)
        capabilities += [_MODALITY_CAPABILITIES[each] for each in entry.modalities if each in _MODALITY_CAPABILITIES]
        capabilities += ["thinking"] if thinks else []
    details = _details(entry)
    info = {
        "general.architecture": details.family,
        "general.basename": entry.name,
        f"{details.family}.context_length": entry.context_tokens,
    }
    return JsonResponse(OllamaShown(timestamp(registry.created), details, info, capabilities, template))


async def version(request: Request) -> Response:
    return JsonResponse(OllamaVersion(_API_VERSION, whimbrel.__version__))


async def _template_of(model: ManagedModel) -> tuple[str, bool]:
    """And whether the model thinks. Until it is loaded, that is judged by the template's words."""
    if model.served:
        return model.served.prompts.chat_template or "", model.served.chat_format.thinking is not None

    def read() -> str:
        from whimbrel.prompts.tokenizer import templates_of

        assert model.checkpoint
        return templates_of(model.checkpoint, model.spec.prompts.chat_template).get("default", "")

    try:
        template = await asyncio.to_thread(read)
    except (StartupError, OSError) as error:
        raise RequestError(f"The files of {model.name} cannot be read. {error}", "model", 503) from None
    return template, any(word in template.lower() for word in ("think>", "think]", "thinking", "reasoning_content"))


def _fields(registry: ModelRegistry, entry: ModelListing) -> dict[str, Any]:
    return {
        "name": entry.name,
        "model": entry.name,
        "modified_at": timestamp(registry.created),
        "size": entry.size_bytes,
        "digest": hashlib.sha256(entry.name.encode(errors="replace")).hexdigest(),
        "details": _details(entry),
    }


def _details(entry: ModelListing) -> OllamaDetails:
    family = entry.model_type or ""
    return OllamaDetails(entry.parent or "", entry.file_format or "", family, [family], "", entry.precision or "")


ENDPOINTS = [
    Endpoint("GET", "/api/tags", list_models, "ollama_tags", "The models, as from Ollama", gives=OllamaModels),
    Endpoint("GET", "/api/ps", list_loaded_models, "ollama_ps", "Those that are loaded", gives=OllamaLoadedModels),
    Endpoint("POST", "/api/show", show_model, "ollama_show", "What a model can do", OllamaShowBody, OllamaShown),
    Endpoint("GET", "/api/version", version, "ollama_version", "The level of Ollama's API", gives=OllamaVersion),
]
