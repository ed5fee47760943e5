"""A model as a Python object."""

import copy
import logging
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from difflib import get_close_matches
from functools import partial
from typing import Any, Self, TypeVar

from whimbrel.checkpoints.adapters import adapter_uses
from whimbrel.cluster.cluster import Cluster
from whimbrel.cluster.settings import ClusterSettings
from whimbrel.compat.vllm_flags import UNNEEDED_OPTIONS
from whimbrel.core.errors import RequestError, StartupError
from whimbrel.core.request import AdapterUse
from whimbrel.core.settings import EngineSettings, Settings
from whimbrel.offline import pooling
from whimbrel.offline.items import Params, chat_items, text_items
from whimbrel.offline.jobs import Item, Result, answer_items
from whimbrel.offline.outputs import RequestOutput
from whimbrel.offline.pooling import EmbeddingRequestOutput, ScoringRequestOutput
from whimbrel.offline.runtime import Runtime
from whimbrel.prompts.settings import PromptSettings
from whimbrel.serving.adapters import AdapterFolders, LoRARequest
from whimbrel.serving.limits import OFFLINE_DEFAULTS, Limits
from whimbrel.serving.loading import find_checkpoint, start_model
from whimbrel.serving.pooling import EmbedRequest, ScoreRequest, listed_inputs
from whimbrel.serving.settings import ModelSettings
from whimbrel.serving.speech.transcript import SpeechRequest, Transcript

S = TypeVar("S", bound=Settings)
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
Outcome = RequestOutput | Any  # an exception, only where the caller has asked for those


class LLM:
    """Load `model`, a name on the Hugging Face hub, a folder or a GGUF file.

    The options are the flags of `whimbrel serve` for the engine, prompts, workers and limits, with underscores:
    `LLM(model, max_model_len=4096, quantization="int8")`. `close()` or `del` frees everything.
    """

    def __init__(self, model: str | os.PathLike[str], *, revision: str | None = None, **options: Any) -> None:
        _check_names(options)
        engine, prompts, limits = _pick(EngineSettings, options), _pick(PromptSettings, options), _pick(Limits, options)
        # The queue's bound guards a server from its clients; a batch paces itself.
        workers = _pick(ClusterSettings, options | {"max_queued_requests": 2**31 - 1})
        self._adapter_folders = AdapterFolders()
        self._runtime = Runtime(Cluster(engine, workers))
        self._finalizer = weakref.finalize(self, self._runtime.close)
        try:
            settings = ModelSettings(model=os.fspath(model), revision=revision)
            checkpoint = find_checkpoint(settings, engine, must_fit=workers.ray_address is None)
            cluster = self._runtime.cluster
            self._runtime.start(start_model(settings, checkpoint, cluster, prompts, limits, trusted=True))
        except BaseException:
            self.close()
            raise

    def generate(
        self,
        prompts: Any,
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        lora_request: Adapters = None,
        return_exceptions: bool = False,
    ) -> list[Outcome]:
        """Complete one prompt or a list of them, and return the results in the same order.

        A prompt is a string, a list of token ids, or a dict with "prompt" or "prompt_token_ids" and, if wanted,
        "multi_modal_data", "mm_processor_kwargs" and "cache_salt". `lora_request` is one for all, or one each.
        With `return_exceptions`, a prompt that fails has its error for a result, and the others go on.
        """
        items = text_items(prompts, sampling_params)
        return _in_order(self._results(items, lora_request, use_tqdm, return_exceptions))

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        lora_request: Adapters = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
        parse: bool = False,
        tool_choice: str | dict[str, Any] | None = None,
        return_exceptions: bool = False,
    ) -> list[Outcome]:
        """Answer one conversation (a list of messages in OpenAI's form) or a list of them.

        With `parse`, thinking and tool calls are told apart from the text, as the server does. `tool_choice` needs it.
        """
        items = chat_items(
            messages,
            sampling_params,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            mm_processor_kwargs=mm_processor_kwargs,
            parse=parse,
            tool_choice=tool_choice,
        )
        return _in_order(self._results(items, lora_request, use_tqdm, return_exceptions))

    def generate_as_completed(
        self,
        prompts: Any,
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        lora_request: Adapters = None,
        return_exceptions: bool = False,
    ) -> Iterator[tuple[int, Outcome]]:
        """Like `generate`, but yields (place, result) as each finishes. Closing the iterator aborts the rest."""
        return self._results(text_items(prompts, sampling_params), lora_request, use_tqdm, return_exceptions)

    def chat_as_completed(
        self,
        messages: Sequence[Any],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        lora_request: Adapters = None,
        return_exceptions: bool = False,
        **options: Any,
    ) -> Iterator[tuple[int, Outcome]]:
        """Like `chat`, whose keywords it takes, but yields (place, result) as each finishes."""
        items = chat_items(messages, sampling_params, **options)
        return self._results(items, lora_request, use_tqdm, return_exceptions)

    def embed(
        self,
        prompts: Any,
        use_tqdm: bool = True,
        *,
        dimensions: int | None = None,
        normalize: bool | None = None,
        prompt_name: str | None = None,
        truncate_prompt_tokens: int | None = None,
        return_exceptions: bool = False,
    ) -> list[EmbeddingRequestOutput | Any]:
        """A vector for one text or list of token ids, or for each of many, as `output.outputs.embedding`.

        `prompt_name` is "query", "document" or another of the checkpoint's prompts. A text that is too long is an
        error, unless `truncate_prompt_tokens` says where to cut it; -1 is the model's limit.
        """
        request = EmbedRequest(
            inputs=listed_inputs(prompts),
            dimensions=dimensions,
            normalize=normalize,
            prompt_name=prompt_name,
            truncate_prompt_tokens=truncate_prompt_tokens,
            param="prompts",
        )
        embed = pooling.embed_each if return_exceptions else pooling.embed
        return self._runtime.run(embed(self._runtime.served, request, use_tqdm))

    def score(
        self,
        queries: Any,
        documents: Any,
        use_tqdm: bool = True,
        *,
        instruction: str | None = None,
        use_activation: bool = True,
        truncate_prompt_tokens: int | None = None,
        return_exceptions: bool = False,
    ) -> list[ScoringRequestOutput | Any]:
        """How well each document answers one query, or its own of many, as `output.outputs.score`."""
        request = ScoreRequest(
            pairs=pooling.paired(queries, documents),
            instruction=instruction,
            use_activation=use_activation,
            truncate_prompt_tokens=truncate_prompt_tokens,
            param="documents",
        )
        score = pooling.score_each if return_exceptions else pooling.score
        return self._runtime.run(score(self._runtime.served, request, use_tqdm))

    def transcribe(
        self,
        audio: Any,
        use_tqdm: bool = True,
        *,
        language: str | None = None,
        translate: bool = False,
        prompt: str | None = None,
        temperature: float = 0.0,
        seed: int | None = None,
        lora_request: LoRARequest | None = None,
        return_exceptions: bool = False,
    ) -> list[Transcript | Any]:
        """Write down one recording or a list of them, with a Whisper model. `translate` gives English.

        A recording is a path, the bytes of a file, samples at 16 kHz, or (samples, rate).
        """
        from whimbrel.offline.speech import list_recordings, transcribe_all

        served = self._runtime.served
        request = SpeechRequest(
            language=language,
            translates=translate,
            prompt=prompt,
            temperature=temperature,
            seed=seed,
            adapters=self._adapters(lora_request) if lora_request else served.adapters.choose(),
        )
        return self._runtime.run(transcribe_all(served, list_recordings(audio), request, use_tqdm, return_exceptions))

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, from transformers."""
        return self._runtime.served.prompts.tokenizer

    def close(self) -> None:
        """End the workers and free their memory."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _results(
        self, items: Sequence[Item], lora_request: Adapters, use_tqdm: bool, return_exceptions: bool
    ) -> Iterator[Result]:
        served = self._runtime.served
        loras = lora_request if isinstance(lora_request, list | tuple) else [lora_request] * len(items)
        if len(loras) != len(items):
            raise RequestError(
                f"There are {len(items)} prompts and {len(loras)} LoRARequests; give one, or one each.", "lora"
            )
        items = [self._with_adapter(item, lora) for item, lora in zip(items, loras, strict=True)]
        faults = [item for item in items if isinstance(item, RequestError)]
        if faults and not return_exceptions:
            raise copy.copy(faults[0])  # the original would be in a cycle with this frame, and so with the LLM
        work = partial(answer_items, served, items, show_progress=use_tqdm, return_exceptions=return_exceptions)
        yield from self._runtime.stream(work)

    def _with_adapter(self, item: Item, lora: Any) -> Item:
        if lora is None or isinstance(item, RequestError):
            return item
        try:
            return replace(item, adapters=self._adapters(lora))
        except RequestError as error:
            return copy.copy(error)

    def _adapters(self, lora: Any) -> tuple[AdapterUse, ...]:
        """The requested adapter, on top of the `lora` option's."""
        served, info = self._runtime.served, self._adapter_folders.read(lora)
        try:
            served.chat_styles.add(info)
        except StartupError as error:
            raise RequestError(str(error), "lora") from None
        served.cluster.add_adapter(info)
        scales = {use.digest: use.scale for use in served.adapters.choose()} | {info.digest: 1.0}
        return adapter_uses(scales.items())


def _in_order(results: Iterator[Result]) -> list[Outcome]:
    return [outcome for _, outcome in sorted(results, key=lambda result: result[0])]


def _check_names(options: Mapping[str, Any]) -> None:
    known = [entry.name for kind in (EngineSettings, PromptSettings, ClusterSettings, Limits) for entry in fields(kind)]
    for name in options:
        if name in UNNEEDED_OPTIONS:
            logging.getLogger("whimbrel").warning("%s is not needed by Whimbrel, and has no effect.", name)
        elif name not in known:
            close = get_close_matches(name, known, n=1)
            advice = f"did you mean {close[0]}?" if close else "`whimbrel serve --help` lists them."
            raise StartupError(f"LLM has no option {name}; {advice}")


def _pick(kind: type[S], options: Mapping[str, Any]) -> S:
    """None stands for the default."""
    values = OFFLINE_DEFAULTS | {name: value for name, value in options.items() if value is not None}
    return kind(**{entry.name: values[entry.name] for entry in fields(kind) if entry.name in values})
