"""OpenAI's routes."""

import time
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

from fastapi import APIRouter, Request, Response

from whimbrel.api.http.bodies import ChatBody, CompletionBody, GenerationBody
from whimbrel.api.http.layouts import ChatLayout, CompletionLayout, Layout
from whimbrel.api.http.state import ServerState, state_of
from whimbrel.api.http.wire import EventStream, Json, JsonResponse, read_json, while_connected
from whimbrel.api.reply import Reply
from whimbrel.api.service import Service
from whimbrel.core.errors import RequestError

if TYPE_CHECKING:
    from whimbrel.prompts.builder import PreparedPrompt

MAX_ANSWERS = 1024  # prompts times n, in one request

router = APIRouter()


@router.post("/v1/chat/completions")
async def chat_completions(request: Request) -> Response:
    state, received_at = state_of(request), time.monotonic()
    service = state.ready_service()
    body = ChatBody.read(await read_json(request, state.settings.max_body_size))
    sampling = body.sampling(state.sampling_defaults)
    model, adapters = state.model_name(body.model), service.adapters.choose(body.model, body.lora)
    opens_turn = not body.continue_final_message if body.add_generation_prompt is None else body.add_generation_prompt
    preparing = state.chat_prompt(
        body.messages,
        with_system_prompt=body.use_default_system_prompt,
        add_generation_prompt=opens_turn,
        continue_final_message=body.continue_final_message,
        chat_template_kwargs=body.template_arguments,
        mm_processor_kwargs=body.mm_processor_kwargs,
    )
    prompts = [await while_connected(request.receive, preparing)]
    is_streamed = _is_streamed(state, body)
    state.check_room(prompts, sampling)
    reply = service.submit(prompts, sampling, is_streamed=is_streamed, cache_salt=body.cache_salt, adapters=adapters)
    layout = ChatLayout(reply, body, model, service.vocabulary)
    injected = state.system_prompt if body.use_default_system_prompt else None
    layout.notes["system_prompt"] = {"default_injected": injected is not None, "sha256": injected and injected.sha256}
    layout.received_at = received_at
    return await _respond(request, layout, is_streamed)


@router.post("/v1/completions")
async def completions(request: Request) -> Response:
    state, received_at = state_of(request), time.monotonic()
    service = state.ready_service()
    body = CompletionBody.read(await read_json(request, state.settings.max_body_size))
    sampling = body.sampling(state.sampling_defaults)
    model, adapters = state.model_name(body.model), service.adapters.choose(body.model, body.lora)
    given = body.prompts
    if len(given) * sampling.n > MAX_ANSWERS:
        raise RequestError(f"One request may ask for {MAX_ANSWERS} answers (prompts times n); split it.", "prompt")

    async def prepare_all() -> list["PreparedPrompt"]:
        return [await _prepare(service, prompt, body) for prompt in given]

    prompts = await while_connected(request.receive, prepare_all())
    is_streamed = _is_streamed(state, body)
    state.check_room(prompts, sampling)
    reply = service.submit(prompts, sampling, is_streamed=is_streamed, cache_salt=body.cache_salt, adapters=adapters)
    layout = CompletionLayout(reply, body, model, service.vocabulary)
    layout.received_at = received_at
    return await _respond(request, layout, is_streamed)


@router.get("/v1/models")
async def models(request: Request) -> Response:
    state = state_of(request)
    return JsonResponse({"object": "list", "data": [_model_card(state, name) for name in state.model_names]})


@router.get("/v1/models/{name:path}")
async def model(request: Request, name: str) -> Response:
    state = state_of(request)
    if name not in state.model_names:
        raise RequestError(f"No model is named {name!r}; /v1/models lists the names.", "model", 404)
    return JsonResponse(_model_card(state, name))


def _prepare(service: Service, prompt: str | list[int], body: CompletionBody) -> Coroutine[Any, Any, "PreparedPrompt"]:
    if isinstance(prompt, str):
        return service.prompts.from_text(prompt, add_special_tokens=body.add_special_tokens)
    return service.prompts.from_token_ids(prompt)


def _is_streamed(state: ServerState, body: GenerationBody) -> bool:
    return state.settings.stream_by_default if body.stream is None else body.stream


async def _respond(request: Request, layout: Layout, is_streamed: bool) -> Response:
    reply = request.state.reply = layout.reply  # for the log line and the metrics
    if is_streamed:
        return EventStream(layout.chunks(), _headers(reply), on_close=reply.abort)
    try:
        content = await while_connected(request.receive, layout.whole())
        return JsonResponse(content, headers=_headers(reply))
    finally:
        reply.abort()


def _headers(reply: Reply) -> dict[str, str]:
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
