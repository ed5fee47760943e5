"""From the body of an OpenAI request to a reply under way. The routes, `whimbrel chat` and `run-batch` share this."""

import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from whimbrel.core.errors import RequestError
from whimbrel.core.request import Prompt
from whimbrel.core.sampling import SamplingParams
from whimbrel.prompts.prepared import PreparedPrompt
from whimbrel.replies.tools.request import Tools
from whimbrel.server.encoding import Json
from whimbrel.server.openai.bodies import ChatBody, CompletionBody, GenerationBody
from whimbrel.server.openai.layouts import ChatLayout, CompletionLayout, Layout
from whimbrel.server.state import ServerState

Body = TypeVar("Body", bound=GenerationBody)
Starter = Callable[[ServerState, Json], Coroutine[Any, Any, Layout]]


async def start_chat(state: ServerState, content: Json) -> Layout:
    """The caller must abort the layout's reply in the end."""
    service, received_at = state.ready_service(), time.monotonic()
    body, sampling = _read(state, ChatBody, content)
    state.limits.check_sampling(sampling, logprobs_param="top_logprobs")  # before any media is fetched
    model, adapters = state.model_name(body.model), service.adapters.choose(body.model, body.lora)
    prepared, tools = await chat_prompt_of(state, body)
    arguments = (state.settings.default_chat_template_kwargs or {}) | body.template_arguments
    has_shape, may_think = sampling.structured_outputs is not None, arguments.get("enable_thinking") is not False
    form = service.chat_format.form(prepared.text or "", tools, has_shape, may_think)
    sampling = await service.with_grammar(sampling, form, body.shape_field)
    _check_sizes(state, body, [prepared], sampling)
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
    state.limits.check_messages(body.messages, body.tools)
    tools = Tools.read(body.tools, body.tool_choice, body.parallel_tool_calls)
    messages, shown_tools = state.ready_service().chat_format.tool_format.for_template(body.messages, tools)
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
    body, sampling = _read(state, CompletionBody, content)
    model, adapters = state.model_name(body.model), service.adapters.choose(body.model, body.lora)
    state.limits.check_sampling(sampling, len(body.prompts))
    prompts = [await _completion_prompt(state, body, prompt, sampling) for prompt in body.prompts]
    sampling = await service.with_grammar(sampling, param=body.shape_field)
    _check_sizes(state, body, prompts, sampling)
    is_streamed = _is_streamed(state, body)
    reply = service.submit(prompts, sampling, is_streamed=is_streamed, cache_salt=body.cache_salt, adapters=adapters)
    layout = CompletionLayout(reply, body, model, service.vocabulary)
    layout.received_at, layout.is_streamed = received_at, is_streamed
    return layout


def _read(state: ServerState, kind: type[Body], content: Json) -> tuple[Body, SamplingParams]:
    vocab_size = state.ready_service().info.vocab_size
    for name in ("stop_token_ids", "logit_bias"):  # which are read entry by entry
        if isinstance(listed := content.get(name), list | dict) and len(listed) > vocab_size:
            raise RequestError(f"{name} has {len(listed)} entries, but the model has only {vocab_size} tokens.", name)
    body = kind.read(content)
    return body, body.sampling(state.sampling_defaults)


async def _completion_prompt(
    state: ServerState, body: CompletionBody, prompt: Any, sampling: SamplingParams
) -> PreparedPrompt:
    """Each is checked at once, so that a list of overlong prompts costs no more than its first."""
    service = state.ready_service()
    if isinstance(prompt, str):
        prepared = await service.prompts.from_text(prompt, add_special_tokens=body.add_special_tokens)
        service.info.check(prepared.prompt, sampling)
        return prepared
    if not (isinstance(prompt, list) and set(map(type, prompt)) <= {int}):
        raise RequestError("prompt must be a string, a list of token ids, or a list of either.", "prompt")
    service.info.check(Prompt(prompt), sampling)
    return await service.prompts.from_token_ids(prompt)


def _check_sizes(
    state: ServerState, body: GenerationBody, prompts: list[PreparedPrompt], sampling: SamplingParams
) -> None:
    state.check_context(prompts, sampling)
    if param := body.repeats_prompt:
        state.limits.check_reply(sampling.n * sum(len(prepared.prompt.token_ids) for prepared in prompts), param)


def _is_streamed(state: ServerState, body: GenerationBody) -> bool:
    return state.settings.stream_by_default if body.stream is None else body.stream
