"""Routes about the server itself."""

from dataclasses import replace

from fastapi import APIRouter, Request, Response

import whimbrel
from whimbrel.core.errors import RequestError
from whimbrel.core.sampling import SamplingParams
from whimbrel.server.state import state_of
from whimbrel.server.status import full_state, worker_states, write_state_file
from whimbrel.server.wire import JsonResponse, error_response, read_json_value

router = APIRouter()


@router.get("/health")
@router.get("/v1/health")
@router.head("/health", include_in_schema=False)
async def health(request: Request) -> Response:
    """The server's state. If there is an API key, a request without it gets the status alone."""
    state = state_of(request)
    is_stranger = getattr(request.state, "is_stranger", False)
    try:
        state.ready_service()
        if not state.cluster.is_ready:
            raise RequestError("No worker is ready; they are being restarted.", status=503)
    except RequestError as error:
        details = {} if is_stranger else {"workers": worker_states(state)}
        return error_response(error, status="draining" if state.is_draining else "loading", **details)
    return JsonResponse({"status": "ok"} if is_stranger else full_state(state))


@router.get("/props")
async def props(request: Request) -> Response:
    """What llama.cpp's clients ask about the model."""
    state = state_of(request)
    service = state.ready_service()
    sampling = replace(SamplingParams(max_tokens=None), **state.sampling_defaults)
    names = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")
    params = {name: getattr(sampling, name) for name in names}
    params |= dict.fromkeys(("max_tokens", "n_predict"), sampling.max_tokens or -1)
    params["repeat_penalty"] = sampling.repetition_penalty
    return JsonResponse(
        {
            "backend": "whimbrel",
            "build_info": f"whimbrel {whimbrel.__version__}",
            "model_alias": state.settings.names[0],
            "model_path": service.checkpoint.folder,
            "modalities": ["text", *service.prompts.modalities],
            "total_slots": service.info.max_num_seqs * len(state.cluster.workers()),
            "default_generation_settings": {"n_ctx": service.info.context_tokens, "params": params},
            "chat_template": service.prompts.chat_template or "",
            "is_sleeping": False,
        }
    )


@router.get("/lora-adapters")
async def adapters(request: Request) -> Response:
    """The adapters, each with its scale for requests that bring none."""
    served = state_of(request).ready_service().adapters
    return JsonResponse(
        [{"id": at, "path": info.path, "scale": served.scales.get(at, 0.0)} for at, info in enumerate(served.infos)]
    )


@router.post("/lora-adapters")
async def set_adapter_scales(request: Request) -> Response:
    """Set the scales for later requests. An adapter that is left out gets 0."""
    state = state_of(request)
    served = state.ready_service().adapters
    served.scales = served.read_scales(await read_json_value(request, state.settings))
    write_state_file(state)
    return JsonResponse({"success": True})


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    """Figures for Prometheus."""
    state = state_of(request)
    text = state.metrics.render(state.settings.names[0], state.cluster)
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


@router.get("/openapi.json", include_in_schema=False)
async def openapi(request: Request) -> Response:
    from whimbrel.server.openapi import document

    state = state_of(request)
    return JsonResponse(document(state.settings, state.limits))
