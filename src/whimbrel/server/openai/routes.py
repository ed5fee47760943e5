"""OpenAI's routes."""

from fastapi import APIRouter, Request, Response

from whimbrel.core.errors import RequestError
from whimbrel.server.encoding import Json
from whimbrel.server.openai.calls import Starter, start_chat, start_completion
from whimbrel.server.state import ServerState, state_of
from whimbrel.server.wire import EventStream, JsonResponse, json_response, read_json, while_connected
from whimbrel.serving.completion import Completion

router = APIRouter()


@router.post("/v1/chat/completions")
async def chat_completions(request: Request) -> Response:
    return await _respond(request, start_chat)


@router.post("/v1/completions")
async def completions(request: Request) -> Response:
    return await _respond(request, start_completion)


@router.get("/v1/models")
async def models(request: Request) -> Response:
    state = state_of(request)
    return JsonResponse({"object": "list", "data": [_model_card(state, name) for name in state.model_names]})


@router.get("/v1/models/{name:path}")
async def model(request: Request, name: str) -> Response:
    state = state_of(request)
    if name not in state.model_names:
        raise RequestError(f"No model is named {name!r:.100}; /v1/models lists the names.", "model", 404)
    return JsonResponse(_model_card(state, name))


async def _respond(request: Request, start: Starter) -> Response:
    state = state_of(request)
    state.check_queue()  # before a large body is read
    content = await read_json(request, state.settings)
    with state.preparing():
        layout = await while_connected(request.receive, start(state, content))
    reply = request.state.reply = layout.reply  # for the log line and the metrics
    if layout.is_streamed:
        return EventStream(layout.chunks(), _headers(reply), on_close=reply.abort)
    try:
        whole = await while_connected(request.receive, layout.whole())
        return await json_response(whole, _headers(reply))
    finally:
        reply.abort()


def _headers(reply: Completion) -> dict[str, str]:
    worker = {} if reply.worker_id is None else {"x-whimbrel-worker": str(reply.worker_id)}
    return {"x-request-id": reply.id, **worker}


def _model_card(state: ServerState, name: str) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": state.started_at,
        "owned_by": "whimbrel",
        "parent": None if name in state.settings.names else state.settings.names[0],
        "max_model_len": state.ready_service().info.context_tokens,
    }
