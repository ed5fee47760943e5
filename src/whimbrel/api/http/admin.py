"""Routes about the server itself."""

import msgspec
from fastapi import APIRouter, Request, Response

from whimbrel.api.http.state import state_of
from whimbrel.api.http.wire import JsonResponse, error_response, read_json_value
from whimbrel.core.errors import RequestError

router = APIRouter()


@router.get("/health")
@router.get("/v1/health")
@router.head("/health", include_in_schema=False)
async def health(request: Request) -> Response:
    state = state_of(request)
    workers = [
        {"id": worker.id, "pid": worker.pid, "state": worker.state, "load": msgspec.to_builtins(worker.load)}
        for worker in state.cluster.workers()
    ]
    try:
        state.ready_service()
        if not state.cluster.is_ready:
            raise RequestError("No worker is ready; they are being restarted.", status=503)
    except RequestError as error:
        status = "draining" if state.is_draining else "loading"
        return error_response(error, status=status, workers=workers)
    return JsonResponse({"status": "ok", "workers": workers})


@router.get("/lora-adapters")
async def adapters(request: Request) -> Response:
    served = state_of(request).ready_service().adapters
    return JsonResponse(
        [{"id": at, "path": info.path, "scale": served.scales.get(at, 0.0)} for at, info in enumerate(served.infos)]
    )


@router.post("/lora-adapters")
async def set_adapter_scales(request: Request) -> Response:
    state = state_of(request)
    served = state.ready_service().adapters
    served.scales = served.read_scales(await read_json_value(request, state.settings.max_body_size))
    return JsonResponse({"success": True})
