"""Routes about the server itself."""

from starlette.requests import Request
from starlette.responses import Response

import whimbrel
from whimbrel.compat.llama_cpp import Adapter, AdapterScale, Props, Success, adapters_of, props_of
from whimbrel.server.encoding import JsonResponse
from whimbrel.server.endpoint import Endpoint, registry_of
from whimbrel.server.health import write_state_file
from whimbrel.server.request_body import read_json_value


async def props(request: Request) -> Response:
    return JsonResponse(props_of(registry_of(request).find(), whimbrel.__version__))


async def list_adapters(request: Request) -> Response:
    return JsonResponse(adapters_of(registry_of(request).find()))


async def scale_adapters(request: Request) -> Response:
    registry = registry_of(request)
    adapters = registry.find().adapters
    adapters.scales = adapters.read_scales(await read_json_value(request, registry.settings))
    write_state_file(registry)
    return JsonResponse(Success(True))


async def metrics(request: Request) -> Response:
    registry = registry_of(request)
    text = registry.access_log.metrics.render(registry.settings.names[0], registry.cluster)
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


ENDPOINTS = [
    Endpoint("GET", "/props", props, "props", "The model and its defaults, as from llama.cpp", gives=Props),
    Endpoint(
        "GET", "/lora-adapters", list_adapters, "list_adapters", "The adapters and their scales", gives=list[Adapter]
    ),
    Endpoint(
        "POST",
        "/lora-adapters",
        scale_adapters,
        "scale_adapters",
        "Set the scales for later requests; those left out get 0",
        takes=list[AdapterScale],
        gives=Success,
    ),
    Endpoint("GET", "/metrics", metrics, "metrics", "Figures for Prometheus"),
]
