"""/tokenize and /detokenize, which take both vLLM's and llama.cpp's fields."""

import asyncio
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, ValidationError

from whimbrel.api.http.bodies import ChatBody
from whimbrel.api.http.calls import chat_prompt_of
from whimbrel.api.http.state import ServerState, state_of
from whimbrel.api.http.wire import Json, JsonResponse, read_json, while_connected
from whimbrel.api.service import Service
from whimbrel.core.errors import RequestError
from whimbrel.prompts.prepared import PreparedPrompt

Body = TypeVar("Body", bound=BaseModel)

router = APIRouter()


class TokenizeBody(BaseModel):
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
    chat_template_kwargs: dict[str, Any] = {}
    enable_thinking: StrictBool | None = None
    use_default_system_prompt: StrictBool = True
    mm_processor_kwargs: dict[str, Any] | None = None


class DetokenizeBody(BaseModel):
    model_config = ConfigDict(defer_build=True)

    tokens: list[Annotated[StrictInt, Field(ge=0)]] = Field(max_length=2**22)


@router.post("/tokenize")
async def tokenize(request: Request) -> Response:
    """The tokens of a text or, as the model would get them, of a conversation."""
    state = state_of(request)
    service = state.ready_service()
    body, backend = await _read(request, TokenizeBody), _backend(service)
    if [body.prompt, body.content, body.messages].count(None) != 2:
        raise RequestError("Give one of prompt, content and messages.", "prompt")
    token_ids = (await while_connected(request.receive, _prepare(state, body))).prompt.token_ids
    content: Json = {"count": len(token_ids), "max_model_len": service.info.context_tokens, "tokens": token_ids}
    content["token_strs"] = list(map(backend.id_to_token, token_ids)) if body.return_token_strs else None
    if body.with_pieces:
        content["tokens"] = [{"id": each, "piece": _piece(service.vocabulary.spell(each))} for each in token_ids]
    return JsonResponse(content)


@router.post("/detokenize")
async def detokenize(request: Request) -> Response:
    """The text of some tokens, special ones included."""
    service = state_of(request).ready_service()
    tokens, backend = (await _read(request, DetokenizeBody)).tokens, _backend(service)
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
    prepared, _ = await chat_prompt_of(state, ChatBody.read(dict(body)))
    return prepared


async def _read(request: Request, kind: type[Body]) -> Body:
    content = await read_json(request, state_of(request).settings.max_body_size)
    try:
        return kind.model_validate({name: value for name, value in content.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        raise RequestError(f"{'.'.join(map(str, first['loc'])):.80}: {first['msg']}.", str(first["loc"][0])) from None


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
