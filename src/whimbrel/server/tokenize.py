"""/tokenize and /detokenize, which take both vLLM's and llama.cpp's fields, and vLLM's /tokenizer_info."""

import asyncio
from typing import Annotated, Any

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from whimbrel.core.errors import RequestError
from whimbrel.prompts.prepared import PreparedPrompt
from whimbrel.server.disconnect import while_connected
from whimbrel.server.encoding import JsonResponse, encode_each
from whimbrel.server.endpoint import Endpoint, registry_of
from whimbrel.server.leases import lease_model, lease_queried
from whimbrel.server.openai.chat import ChatExchange
from whimbrel.server.request_body import Body, Json, items_as, read_json
from whimbrel.serving.registry import ModelRegistry
from whimbrel.serving.served_model import ServedModel


class TokenizeBody(Body, kw_only=True):
    """One of `prompt`, `content` and `messages`."""

    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False
    content: str | None = None
    add_special: bool = False
    with_pieces: bool = False
    messages: Annotated[list[Any], items_as("Message")] | None = None
    tools: Annotated[list[Any], items_as("Tool")] | None = None
    tool_choice: str | dict[str, Any] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    enable_thinking: bool | None = None
    use_default_system_prompt: bool | None = None
    mm_processor_kwargs: dict[str, Any] | None = None


class Piece(Struct, gc=False):
    id: int
    piece: str | tuple[int, ...]  # the bytes, where they are only part of a character


class Tokens(Struct):
    count: int
    max_model_len: int
    tokens: list[int | Piece]
    token_strs: list[str | None] | None


class DetokenizeBody(Body, kw_only=True):
    tokens: list[int]


class Text(Struct):
    prompt: str
    content: str


class TokenizerInfo(Struct):
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    chat_template: str | None
    model_max_length: int


async def tokenizer_info(request: Request) -> Response:
    served = await lease_queried(request)
    _backend(served)
    named = served.prompts.special_tokens
    tokens = {name: named.get(name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
    template = served.prompts.chat_template
    return JsonResponse(TokenizerInfo(**tokens, chat_template=template, model_max_length=served.info.context_tokens))


async def tokenize(request: Request) -> Response:
    """The tokens of a text or, as the model would get them, of a conversation."""
    registry = registry_of(request)
    registry.check_open()
    content = await read_json(request, registry.settings)
    served = await _lease(request, content)
    body, backend = TokenizeBody.read(content), _backend(served)
    if [body.prompt, body.content, body.messages].count(None) != 2:
        raise RequestError("Give one of prompt, content and messages.", "prompt")
    with served.preparing():
        prepared = await while_connected(request.receive, _prepare(registry, served, body, content))
    token_ids = prepared.prompt.token_ids

    def describe() -> list[Tokens]:
        tokens = [_piece(served, each) if body.with_pieces else each for each in token_ids]
        token_strs = [backend.id_to_token(each) for each in token_ids] if body.return_token_strs else None
        return [Tokens(len(token_ids), served.info.context_tokens, tokens, token_strs)]

    (reply,) = await encode_each(describe, len(token_ids))
    return JsonResponse(reply)


async def detokenize(request: Request) -> Response:
    """The text of some tokens, special ones included."""
    registry = registry_of(request)
    registry.check_open()
    content = await read_json(request, registry.settings)
    tokens = DetokenizeBody.read(content).tokens
    served = await _lease(request, content)
    backend = _backend(served)
    num_ids = max(served.info.vocab_size, backend.get_vocab_size(with_added_tokens=False))
    if tokens and not 0 <= min(tokens) <= max(tokens) < num_ids:
        stray = min(tokens) if min(tokens) < 0 else max(tokens)
        raise RequestError(f"tokens has the id {stray!r:.30}; the model's run from 0 to {num_ids - 1}.", "tokens")
    # The batch call is the one that releases the GIL.
    (text,) = await asyncio.to_thread(backend.decode_batch, [tokens], skip_special_tokens=False)
    return JsonResponse(Text(text, text))


async def _lease(request: Request, content: Json) -> ServedModel:
    """All adapters share their model's tokenizer, so any name reaches an only model."""
    return await lease_model(request, content.get("model") if registry_of(request).has_several else None)


async def _prepare(registry: ModelRegistry, served: ServedModel, body: TokenizeBody, content: Json) -> PreparedPrompt:
    if body.prompt is not None:
        return await served.prompts.from_text(body.prompt, add_special_tokens=body.add_special_tokens)
    if body.content is not None:
        return await served.prompts.from_text(body.content, add_special_tokens=body.add_special)
    given = {name: content[name] for name in TokenizeBody.__struct_fields__ if content.get(name) is not None}
    given.setdefault("model", served.names[0])
    return await served.chat_prompt(ChatExchange.for_loaded_model(registry, given).request)


def _backend(served: ServedModel) -> Any:
    if served.prompts.backend is None:
        raise RequestError("The model's folder has no tokenizer, so its tokens have no text.")
    return served.prompts.backend


def _piece(served: ServedModel, token_id: int) -> Piece:
    spelling = served.vocabulary.spell(token_id)
    try:
        return Piece(token_id, spelling.decode())
    except UnicodeDecodeError:
        return Piece(token_id, tuple(spelling))


ENDPOINTS = [
    Endpoint("POST", "/tokenize", tokenize, "tokenize", "The tokens of a text or a conversation", TokenizeBody, Tokens),
    Endpoint("POST", "/detokenize", detokenize, "detokenize", "The text of some tokens", DetokenizeBody, Text),
    Endpoint(
        "GET",
        "/tokenizer_info",
        tokenizer_info,
        "tokenizer_info",
        "Special tokens and the template",
        gives=TokenizerInfo,
    ),
]
