"""From the arguments of `LLM.generate` and `LLM.chat` to one request for each prompt."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from whimbrel.core.errors import RequestError
from whimbrel.core.sampling import SamplingParams
from whimbrel.offline.jobs import Item
from whimbrel.serving.requests import ChatRequest, TextRequest

Params = SamplingParams | Sequence[SamplingParams] | None
_CHAT_OPTIONS = ("add_generation_prompt", "continue_final_message", "tools", "mm_processor_kwargs", "tool_choice")
_PROMPT_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "mm_processor_kwargs", "cache_salt")


def chat_items(
    messages: Sequence[Any],
    sampling_params: Params,
    *,
    chat_template_kwargs: dict[str, Any] | None = None,
    parse: bool = False,
    **options: Any,
) -> list[Item]:
    """`options` are fields of ChatRequest."""
    if strays := [name for name in options if name not in _CHAT_OPTIONS]:
        raise TypeError(f"chat has no keyword {strays[0]!r}.")
    if options.get("tool_choice") is not None and not parse:
        raise RequestError("tool_choice needs parse=True.", "tool_choice")
    if not isinstance(chat_template_kwargs, Mapping | None):
        raise RequestError("chat_template_kwargs must be an object.", "chat_template_kwargs")
    is_batch = isinstance(messages, list | tuple) and all(isinstance(each, list | tuple) for each in messages)
    conversations = messages if is_batch else [messages]
    options |= {"chat_template_kwargs": chat_template_kwargs or {}, "is_raw": not parse}
    return [
        ChatRequest(sampling=sampling, messages=conversation, **options)
        for conversation, sampling in zip(conversations, _one_each(sampling_params, len(conversations)), strict=True)
    ]


def text_items(prompts: Any, sampling_params: Params) -> list[Item]:
    listed = _list_prompts(prompts)
    samplings = _one_each(sampling_params, len(listed))
    return [_text_item(prompt, sampling) for prompt, sampling in zip(listed, samplings, strict=True)]


def _text_item(prompt: Any, sampling: SamplingParams) -> Item:
    if not isinstance(prompt, Mapping):
        prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    if strays := [key for key in prompt if key not in _PROMPT_KEYS]:
        return RequestError(f"A prompt has no key {strays[0]!r}; its keys are {', '.join(_PROMPT_KEYS)}.", "prompt")
    token_ids, text = prompt.get("prompt_token_ids"), prompt.get("prompt")
    if isinstance(token_ids, str) or (token_ids is None and not isinstance(text, str)):
        return RequestError('A prompt needs a string under "prompt", or a list under "prompt_token_ids".', "prompt")
    return TextRequest(
        sampling=sampling,
        prompts=[text if token_ids is None else token_ids],
        cache_salt=prompt.get("cache_salt"),
        multi_modal_data=prompt.get("multi_modal_data"),
        mm_processor_kwargs=prompt.get("mm_processor_kwargs"),
    )


def _list_prompts(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | Mapping):
        return [prompts]
    try:
        listed = list(prompts.tolist() if hasattr(prompts, "tolist") else prompts)
    except TypeError:
        raise RequestError(f"prompts must be a prompt or a list of prompts, not {prompts!r:.60}.", "prompt") from None
    return [listed] if listed and isinstance(listed[0], Integral) else listed


def _one_each(params: Params, num_prompts: int) -> Sequence[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * num_prompts
    if not isinstance(params, Sequence) or not all(isinstance(each, SamplingParams) for each in params):
        raise RequestError("sampling_params must be a SamplingParams or a list of them.", "sampling_params")
    if len(params) != num_prompts:
        raise RequestError(
            f"There are {num_prompts} prompts and {len(params)} SamplingParams; give one, or one each.",
            "sampling_params",
        )
    return params
