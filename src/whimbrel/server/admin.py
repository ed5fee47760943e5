"""Routes about the server itself. Of several models, `?model=` chooses."""

from starlette.requests import Request
from starlette.responses import Response

import whimbrel
from whimbrel.compat.llama_cpp import Adapter, AdapterScale, Props, Success, adapters_of, props_of
from whimbrel.server.encoding import JsonResponse
from whimbrel.server.endpoint import Endpoint, registry_of
from whimbrel.server.health import write_state_file
from whimbrel.server.leases import lease_queried
from whimbrel.server.request_body import read_json_value
from whimbrel.serving.metrics import render


async def props(request: Request) -> Response:
    return JsonResponse(props_of(await lease_queried(request), whimbrel.__version__))


async def list_adapters(request: Request) -> Response:
    return JsonResponse(adapters_of(await lease_queried(request)))


async def scale_adapters(request: Request) -> Response:
    registry = registry_of(request)
    registry.check_open()
    entries = await read_json_value(request, registry.settings)
    adapters = (await lease_queried(request)).adapters
    adapters.scales = adapters.read_scales(entries)
    write_state_file(registry)
    return JsonResponse(Success(True))


async def metrics(request: Request) -> Response:
    registry = registry_of(request)
    text = render(registry.models, registry.access_log.metrics)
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
