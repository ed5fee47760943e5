"""From the body of an OpenAI request to a reply under way. The routes, `whimbrel chat` and `run-batch` share this."""

import time
from collections.abc import Callable, Coroutine
from typing import Any

from whimbrel.api.http.bodies import ChatBody, CompletionBody, GenerationBody
from whimbrel.api.http.layouts import ChatLayout, CompletionLayout, Layout
from whimbrel.api.http.state import ServerState
from whimbrel.api.http.wire import Json
from whimbrel.api.service import held_to_grammar
from whimbrel.core.errors import RequestError
from whimbrel.prompts.prepared import PreparedPrompt
from whimbrel.replies.tools.request import Tools

MAX_ANSWERS = 1024  # prompts times n, in one request

Starter = Callable[[ServerState, Json], Coroutine[Any, Any, Layout]]


async def start_chat(state: ServerState, content: Json) -> Layout:
    """The caller must abort the layout's reply in the end."""
    service, received_at = state.ready_service(), time.monotonic()
    body = ChatBody.read(content)
    sampling = body.sampling(state.sampling_defaults)
    model, adapters = state.model_name(body.model), service.adapters.choose(body.model, body.lora)
    prepared, tools = await chat_prompt_of(state, body)
    arguments = (state.settings.default_chat_template_kwargs or {}) | body.template_arguments
    has_shape, may_think = sampling.structured_outputs is not None, arguments.get("enable_thinking") is not False
    form = service.dialect.form(prepared.text or "", tools, has_shape, may_think)
    sampling = await held_to_grammar(sampling, form, body.shape_field)
    state.check_room([prepared], sampling)
    is_streamed = _is_streamed(state, body)
    reply = service.submit(
        [prepared], sampling, is_streamed=is_streamed, cache_salt=body.cache_salt, adapters=adapters, form=form
    )
    layout = ChatLayout(reply, body, model, service.vocabulary)
    injected = state.system_prompt if body.use_default_system_prompt else None
    layout.notes["system_prompt"] = {"default_injected": injected is not None, "sha256": injected and injected.sha256}
    layout.received_at, layout.is_streamed = received_at, is_streamed
    return layout


async def chat_prompt_of(state: ServerState, body: ChatBody) -> tuple[PreparedPrompt, Tools | None]:
    tools = Tools.read(body.tools, body.tool_choice, body.parallel_tool_calls)
    messages, shown_tools = state.ready_service().dialect.tool_format.for_template(body.messages, tools)
    opens_turn = not body.continue_final_message if body.add_generation_prompt is None else body.add_generation_prompt
    prepared = await state.chat_prompt(
        messages,
        with_system_prompt=body.use_default_system_prompt,
        add_generation_prompt=opens_turn,
        continue_final_message=body.continue_final_message,
        tools=shown_tools,
        chat_template_kwargs=body.template_arguments,
        mm_processor_kwargs=body.mm_processor_kwargs,
    )
    return prepared, tools


async def start_completion(state: ServerState, content: Json) -> Layout:
    service, received_at = state.ready_service(), time.monotonic()
    body = CompletionBody.read(content)
    sampling = body.sampling(state.sampling_defaults)
    model, adapters = state.model_name(body.model), service.adapters.choose(body.model, body.lora)
    given = body.prompts
    if len(given) * sampling.n > MAX_ANSWERS:
        raise RequestError(f"One request may ask for {MAX_ANSWERS} answers (prompts times n); split it.", "prompt")
    prompts = [
        await service.prompts.from_text(prompt, add_special_tokens=body.add_special_tokens)
        if isinstance(prompt, str)
        else await service.prompts.from_token_ids(prompt)
        for prompt in given
    ]
    sampling = await held_to_grammar(sampling, param=body.shape_field)
    state.check_room(prompts, sampling)
    is_streamed = _is_streamed(state, body)
    reply = service.submit(prompts, sampling, is_streamed=is_streamed, cache_salt=body.cache_salt, adapters=adapters)
    layout = CompletionLayout(reply, body, model, service.vocabulary)
    layout.received_at, layout.is_streamed = received_at, is_streamed
    return layout


def _is_streamed(state: ServerState, body: GenerationBody) -> bool:
    return state.settings.stream_by_default if body.stream is None else body.stream
