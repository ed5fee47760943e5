"""What the clients of llama.cpp's server read: /props, /lora-adapters, and the timings of a reply."""

import time

from msgspec import Struct

from whimbrel.core.events import PrefillProgress
from whimbrel.serving.completion import Completion
from whimbrel.serving.served_model import ServedModel


class Timings(Struct):
    cache_n: int
    prompt_n: int  # without the cached tokens
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float


class PromptProgress(Struct):
    total: int
    cache: int
    processed: int  # with the cached tokens
    time_ms: int


class GenerationParams(Struct):
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repeat_penalty: float
    max_tokens: int
    n_predict: int


class GenerationSettings(Struct):
    n_ctx: int
    params: GenerationParams


class Props(Struct):
    backend: str
    build_info: str
    model_alias: str
    model_path: str
    modalities: list[str]  # a list, as from the persona server
    total_slots: int
    default_generation_settings: GenerationSettings
    chat_template: str
    is_sleeping: bool


class AdapterScale(Struct):
    id: int
    scale: float


class Adapter(AdapterScale):
    path: str


class Success(Struct):
    success: bool


def prompt_progress_of(completion: Completion, progress: PrefillProgress) -> PromptProgress:
    return PromptProgress(
        total=len(completion.prompt_of(0).prompt.token_ids),
        cache=progress.num_cached_tokens,
        processed=progress.num_computed_tokens,
        time_ms=round(1000 * (time.monotonic() - completion.started_at)),
    )


def timings_of(completion: Completion) -> Timings:
    usage = completion.usage
    return Timings(
        usage.num_cached_tokens,
        *_speed(usage.num_prompt_tokens - usage.num_cached_tokens, completion.prompt_seconds),
        *_speed(usage.num_output_tokens, completion.output_seconds),
    )


def props_of(served: ServedModel, version: str) -> Props:
    sampling = served.sampling()
    params = GenerationParams(
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repeat_penalty=sampling.repetition_penalty,
        max_tokens=sampling.max_tokens or -1,
        n_predict=sampling.max_tokens or -1,
    )
    return Props(
        backend="whimbrel",
        build_info=f"whimbrel {version}",
        model_alias=served.names[0],
        model_path=served.checkpoint.folder,
        modalities=["text", *served.prompts.modalities],
        total_slots=served.num_slots,
        default_generation_settings=GenerationSettings(served.info.context_tokens, params),
        chat_template=served.prompts.chat_template or "",
        is_sleeping=False,
    )


def adapters_of(served: ServedModel) -> list[Adapter]:
    """Each with its scale for requests that bring none."""
    adapters = served.adapters
    return [Adapter(place, adapters.scales.get(place, 0.0), info.path) for place, info in enumerate(adapters.infos)]


def _speed(num_tokens: int, seconds: float) -> tuple[int, float, float, float]:
    per_token_ms = 1000 * seconds / num_tokens if num_tokens else 0.0
    per_second = num_tokens / seconds if seconds else 0.0
    return num_tokens, 1000 * seconds, per_token_ms, per_second
