"""Make a ServedModel: find its checkpoint, start its workers and warm its cache."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import structs

from whimbrel.checkpoints.checkpoint import Checkpoint, open_checkpoint, read_json
from whimbrel.checkpoints.draft import with_draft
from whimbrel.cluster.cluster import Cluster
from whimbrel.core.errors import RequestError, StartupError
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import EngineSettings
from whimbrel.prompts.settings import PromptSettings
from whimbrel.serving.fit import check_memory, warn_of_cut_context
from whimbrel.serving.limits import Limits
from whimbrel.serving.requests import ChatRequest
from whimbrel.serving.served_model import PreparedRequest, ServedModel
from whimbrel.serving.settings import GENERATION_KEYS, ModelSettings
from whimbrel.serving.system_prompt import SystemPrompt

if TYPE_CHECKING:
    from whimbrel.prompts.builder import PromptBuilder
    from whimbrel.serving.speech.transcriber import Transcriber

T = TypeVar("T")


async def load_model(
    settings: ModelSettings, checkpoint: Checkpoint, cluster: Cluster, prompt_settings: PromptSettings, limits: Limits
) -> ServedModel:
    """For a server or a command: with the checkpoint's defaults for requests, and a system prompt.

    Raises StartupError.
    """
    system_prompt = SystemPrompt.read(settings.system_prompt_file) if settings.system_prompt_file else None
    defaults = sampling_defaults(checkpoint, settings.override_generation_config)
    served = await start_model(settings, checkpoint, cluster, prompt_settings, limits)
    served.sampling_defaults = defaults
    served.system_prompt = system_prompt
    if system_prompt and checkpoint.task == "generate":
        try:
            await _compute_system_prompt(served)
        except RequestError as error:
            raise StartupError(f"The system prompt in {system_prompt.file_name} is refused. {error}") from None
    return served


async def start_model(
    settings: ModelSettings,
    checkpoint: Checkpoint,
    cluster: Cluster,
    prompt_settings: PromptSettings,
    limits: Limits,
    *,
    trusted: bool = False,
) -> ServedModel:
    """The workers load the weights while this process loads the tokenizer and the processor."""

    def load_prompts() -> "PromptBuilder":
        from whimbrel.prompts.builder import PromptBuilder

        return PromptBuilder(checkpoint, prompt_settings, trusted=trusted)

    for_workers = structs.replace(checkpoint, max_image_pixels=prompt_settings.max_image_pixels)
    starting = asyncio.ensure_future(cluster.start(for_workers))
    loading = in_background(load_prompts)
    try:
        info, prompts = await asyncio.gather(starting, loading)
    finally:
        starting.cancel()
        loading.cancel()
    warn_of_cut_context(str(settings.model), info, cluster.engine_settings)
    if prompts.backend is None:
        logging.getLogger("whimbrel").warning(
            "%s has no tokenizer: prompts must be token ids, and answers have no text.", checkpoint.folder
        )
    served = ServedModel(settings, checkpoint, cluster, info, prompts, prompt_settings, limits)
    if checkpoint.task == "transcribe":
        served.transcriber = await in_background(lambda: _transcriber_of(served))
    return served


def _transcriber_of(served: ServedModel) -> "Transcriber":
    from whimbrel.serving.speech.transcriber import Transcriber

    return Transcriber(served.checkpoint, served.cluster, served.info, served.prompts.backend)


def find_checkpoint(settings: ModelSettings, engine: EngineSettings, must_fit: bool = True) -> Checkpoint:
    """With `must_fit`, weights that are too large for this machine's memory are refused before their download."""
    _refuse_adapter(str(settings.model))
    with_weights = engine.load_format != "dummy"
    check_size = partial(check_memory, engine) if must_fit else None
    checkpoint = open_checkpoint(
        str(settings.model),
        settings.revision,
        with_weights,
        engine.mmproj,
        engine.tokenizer,
        check_size,
        engine.task,
        engine.pooling,
    )
    model_type = checkpoint.config.get("model_type")
    if settings.model_type not in (None, model_type):
        raise StartupError(
            f"--model-type is {settings.model_type}, but {settings.model} is a {model_type} model; leave it out."
        )
    if not engine.draft_model:
        return checkpoint
    if engine.speculation != "auto":
        raise StartupError(f"--draft-model has no effect with --speculation {engine.speculation}; leave one out.")
    return with_draft(checkpoint, engine.draft_model, with_weights)


def sampling_defaults(checkpoint: Checkpoint, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The arguments of SamplingParams that the checkpoint's generation config sets, and then `overrides`."""
    own = checkpoint.generation_config | {"max_tokens": None}  # not a key of transformers'
    if overrides and (overrides.get("do_sample") or overrides.get("temperature")):
        own["do_sample"] = True
    defaults: dict[str, Any] = {}
    sources = {str(checkpoint.path_of("generation_config.json")): own, "--override-generation-config": overrides or {}}
    for source, config in sources.items():
        defaults |= {name: config[key] for key, name in GENERATION_KEYS.items() if config.get(key) is not None}
        if config.get("do_sample") is False:
            defaults["temperature"] = 0.0
        try:
            SamplingParams(**defaults)
        except RequestError as error:
            raise StartupError(f"Mend {source}: {error}") from None
    return defaults


def in_background(work: Callable[[], T]) -> "asyncio.Future[T]":
    """Unlike `asyncio.to_thread`, this lets the program end in the middle of a download or an import."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, name="whimbrel-load", daemon=True).start()
    return asyncio.wrap_future(future)


def _refuse_adapter(model: str) -> None:
    folder = Path(os.path.expanduser(model))
    if os.path.isfile(folder / "adapter_config.json") and not os.path.lexists(folder / "config.json"):
        base = read_json(folder / "adapter_config.json").get("base_model_name_or_path")
        named = f", {base!s:.200}," if base else ""
        raise StartupError(f"{model} is a LoRA adapter; name its base model{named} and add --lora {model}.")


async def _compute_system_prompt(served: ServedModel) -> None:
    """Each served name has KV of its own. Those that would push the first out of the pool are left cold."""
    request = ChatRequest(messages=[{"role": "user", "content": "Hello"}], sampling=SamplingParams(max_tokens=1))
    num_tokens = len((await served.chat_prompt(request)).prompt.token_ids)
    num_that_fit = max(served.info.kv_capacity_tokens // num_tokens - 1, 1)
    for name in [None, *served.adapters.ids_by_name][:num_that_fit]:
        adapters = served.adapters.choose(name)
        prompt = await served.chat_prompt(replace(request, adapters=adapters))
        prepared = PreparedRequest([prompt], request.sampling, adapters=adapters)
        completions = [served.submit(prepared, worker.id) for worker in served.cluster.workers()]
        await asyncio.gather(*(completion.whole() for completion in completions))
