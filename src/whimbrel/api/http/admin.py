"""Routes about the server itself."""

import msgspec
from fastapi import APIRouter, Request, Response

from whimbrel.api.http.state import state_of
from whimbrel.api.http.wire import JsonResponse, error_response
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
