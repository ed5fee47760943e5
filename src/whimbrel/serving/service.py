"""A loaded model as every door sees it: prompts in, a reply out."""

import asyncio
import logging
import secrets
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

from whimbrel.checkpoints.checkpoint import Checkpoint, open_checkpoint
from whimbrel.cluster.cluster import Cluster
from whimbrel.core.errors import RequestError, StartupError
from whimbrel.core.hashing import hash_bytes
from whimbrel.core.request import AdapterUse, EngineInfo, Request
from whimbrel.core.sampling import SamplingParams, is_text
from whimbrel.core.settings import EngineSettings
from whimbrel.prompts.settings import PromptSettings
from whimbrel.replies.chat_format import ChatFormat, OutputFormat
from whimbrel.replies.choice import Choice
from whimbrel.replies.grammar.compile import checked_grammar
from whimbrel.replies.vocabulary import Vocabulary
from whimbrel.serving.adapters import ServedAdapters
from whimbrel.serving.completion import Completion
from whimbrel.serving.limits import Limits
from whimbrel.serving.settings import GENERATION_KEYS

if TYPE_CHECKING:
    from whimbrel.prompts.builder import PreparedPrompt, PromptBuilder

T = TypeVar("T")
MAX_SALT_CHARACTERS = 1024

_logger = logging.getLogger("whimbrel")


@dataclass(frozen=True)
class Service:
    checkpoint: Checkpoint
    info: EngineInfo
    cluster: Cluster
    prompts: "PromptBuilder"
    vocabulary: Vocabulary
    chat_format: ChatFormat
    adapters: ServedAdapters
    limits: Limits

    @classmethod
    async def start(
        cls,
        checkpoint: Checkpoint,
        cluster: Cluster,
        settings: PromptSettings,
        limits: Limits,
        *,
        trusted: bool = False,
    ) -> "Service":
        """The workers load the weights while this process loads the tokenizer and the processor."""

        def load_prompts() -> "PromptBuilder":
            from whimbrel.prompts.builder import PromptBuilder

            return PromptBuilder(checkpoint, settings, trusted=trusted)

        starting = asyncio.ensure_future(cluster.start(checkpoint))
        loading = in_background(load_prompts)
        try:
            info, prompts = await asyncio.gather(starting, loading)
        finally:
            starting.cancel()
            loading.cancel()
        if prompts.backend is None:
            _logger.warning(
                "%s has no tokenizer: prompts must be token ids, and answers have no text.", checkpoint.folder
            )
        adapters = ServedAdapters(cluster.engine_settings, info.adapters)
        vocabulary = Vocabulary(prompts.backend)
        chat_format = ChatFormat.of(prompts.chat_template or "", vocabulary)
        return cls(checkpoint, info, cluster, prompts, vocabulary, chat_format, adapters, limits)

    def submit(
        self,
        prompts: Sequence["PreparedPrompt"],
        sampling: SamplingParams,
        *,
        is_streamed: bool = False,
        cache_salt: str | None = None,
        adapters: tuple[AdapterUse, ...] | None = None,
        form: OutputFormat | None = None,
        worker_id: int | None = None,
    ) -> Completion:
        """Start `sampling.n` answers to each prompt: all of them, or none. Without `adapters`, --lora applies.

        A `sampling` with `structured_outputs` must come from `with_grammar`.
        """
        if adapters is None:
            adapters = self.adapters.choose()
        self.limits.check_sampling(sampling, len(prompts))
        for prepared in prompts:
            self.info.check(prepared.prompt, sampling)
        if sampling.prompt_logprobs is not None:
            num_tokens = sampling.n * sum(len(prepared.prompt.token_ids) for prepared in prompts)
            self.limits.check_reply(num_tokens * (1 + sampling.prompt_logprobs), "prompt_logprobs")
        _check_salt(cache_salt)
        if sampling.stop and self.prompts.backend is None:
            raise RequestError("The model's folder has no tokenizer, so use stop_token_ids in place of stop.", "stop")
        self.cluster.check_queue(len(prompts) * sampling.n)
        reply = Completion(uuid.uuid4().hex, prompts, sampling, self.limits)
        is_watched = is_streamed or bool(sampling.stop)
        try:
            for index in range(len(prompts) * sampling.n):
                prepared = reply.prompt_of(index)
                child = replace(sampling, n=1, stop=(), seed=_child_seed(sampling.seed, index % sampling.n))
                request = Request(f"{reply.id}-{index}", prepared.prompt, child, adapters, cache_salt, is_watched)
                answer = Choice(index, self.vocabulary, sampling, self.info.eos_token_ids, form)
                reply.add(self.cluster.submit(request, prepared.tensors, worker_id), answer)
        except BaseException:
            reply.abort()
            raise
        return reply

    async def with_grammar(
        self, sampling: SamplingParams, form: OutputFormat | None = None, param: str | None = "structured_outputs"
    ) -> SamplingParams:
        """Put the shape that `param` gave, and the tools' schemas, into one checked grammar. Raises RequestError."""
        if not (form.is_held if form else sampling.structured_outputs):
            return sampling
        shape = None if form and form.must_call else sampling.structured_outputs
        blamed = param if shape and param else "tools"
        if shape:
            self.limits.check_shape(shape, blamed)
        grammar = await checked_grammar(shape, form.grammar() if form else "start: shaped", blamed)
        return replace(sampling, structured_outputs=grammar)


def find_checkpoint(model: str, revision: str | None, engine: EngineSettings) -> Checkpoint:
    return open_checkpoint(model, revision, with_weights=engine.load_format != "dummy")


def sampling_defaults(checkpoint: Checkpoint, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The arguments of SamplingParams that the checkpoint's generation config sets, and then `overrides`."""
    own = checkpoint.generation_config | {"max_tokens": None}  # not a key of transformers'
    if overrides and (overrides.get("do_sample") or overrides.get("temperature")):
        own["do_sample"] = True
    defaults: dict[str, Any] = {}
    sources = {f"generation_config.json in {checkpoint.folder}": own, "--override-generation-config": overrides or {}}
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


def _child_seed(seed: int | None, child: int) -> int:
    """The first child keeps the seed. The others hash it, so that seeds 1 and 2 share no answer."""
    if seed is None:
        return secrets.randbits(63)
    seed %= 2**64
    return seed if child == 0 else int.from_bytes(hash_bytes(f"{seed} {child}".encode())[:8]) >> 1


def _check_salt(salt: object) -> None:
    if salt is not None and not (is_text(salt) and len(str(salt)) <= MAX_SALT_CHARACTERS):
        raise RequestError(f"cache_salt must be text of at most {MAX_SALT_CHARACTERS} characters.", "cache_salt")
