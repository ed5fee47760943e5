"""/tokenize and /detokenize, which take both vLLM's and llama.cpp's fields."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field, StrictBool, StrictInt

from whimbrel.core.errors import RequestError
from whimbrel.prompts.prepared import PreparedPrompt
from whimbrel.server.encoding import MANY_ENTRIES, Json, Large, run_in_thread
from whimbrel.server.openai.bodies import Body, ChatBody
from whimbrel.server.openai.calls import chat_prompt_of
from whimbrel.server.state import ServerState, state_of
from whimbrel.server.wire import JsonResponse, json_response, read_json, while_connected
from whimbrel.serving.service import Service

router = APIRouter()


class TokenizeBody(Body):
    """One of `prompt`, `content` and `messages`."""

    model_config = ConfigDict(defer_build=True)

    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False
    content: str | None = None
    add_special: bool = False
    with_pieces: bool = False
    messages: list[Any] | None = None
    tools: list[Any] | None = None
    tool_choice: Any = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    enable_thinking: StrictBool | None = None
    use_default_system_prompt: StrictBool | None = None
    mm_processor_kwargs: dict[str, Any] | None = None


class DetokenizeBody(Body):
    model_config = ConfigDict(defer_build=True)

    tokens: Annotated[list[Annotated[StrictInt, Field(ge=0)]], Field(fail_fast=True)]


@router.post("/tokenize")
async def tokenize(request: Request) -> Response:
    """The tokens of a text or, as the model would get them, of a conversation."""
    state = state_of(request)
    service = state.ready_service()
    body, backend = TokenizeBody.read(await read_json(request, state.settings)), _backend(service)
    if [body.prompt, body.content, body.messages].count(None) != 2:
        raise RequestError("Give one of prompt, content and messages.", "prompt")
    with state.preparing():
        token_ids = (await while_connected(request.receive, _prepare(state, body))).prompt.token_ids

    def describe() -> Json:
        content: Json = {"count": len(token_ids), "max_model_len": service.info.context_tokens, "tokens": token_ids}
        content["token_strs"] = [backend.id_to_token(each) for each in token_ids] if body.return_token_strs else None
        if body.with_pieces:
            content["tokens"] = [{"id": each, "piece": _piece(service.vocabulary.spell(each))} for each in token_ids]
        return content

    return await json_response(Large(await run_in_thread(describe)) if len(token_ids) > MANY_ENTRIES else describe())


@router.post("/detokenize")
async def detokenize(request: Request) -> Response:
    """The text of some tokens, special ones included."""
    state = state_of(request)
    service = state.ready_service()
    tokens, backend = DetokenizeBody.read(await read_json(request, state.settings)).tokens, _backend(service)
    num_ids = max(service.info.vocab_size, backend.get_vocab_size(with_added_tokens=False))
    if tokens and max(tokens) >= num_ids:
        raise RequestError(f"tokens has the id {max(tokens)!r:.30}; the model's run from 0 to {num_ids - 1}.", "tokens")
    # The batch call is the one that releases the GIL.
    (text,) = await asyncio.to_thread(backend.decode_batch, [tokens], skip_special_tokens=False)
    return JsonResponse({"prompt": text, "content": text})


async def _prepare(state: ServerState, body: TokenizeBody) -> PreparedPrompt:
    prompts = state.ready_service().prompts
    if body.prompt is not None:
        return await prompts.from_text(body.prompt, add_special_tokens=body.add_special_tokens)
    if body.content is not None:
        return await prompts.from_text(body.content, add_special_tokens=body.add_special)
    prepared, _ = await chat_prompt_of(state, ChatBody.read({name: value for name, value in body if value is not None}))
    return prepared


def _backend(service: Service) -> Any:
    if service.prompts.backend is None:
        raise RequestError("The model's folder has no tokenizer, so its tokens have no text.")
    return service.prompts.backend


def _piece(spelling: bytes) -> str | list[int]:
    """As llama.cpp gives it: the bytes, where they are only part of a character."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return list(spelling)
