"""A loaded model as every entry point sees it: a request in, a Completion out."""

import secrets
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.cluster.cluster import Cluster
from whimbrel.core.errors import ContextError, RequestError, overflow_words
from whimbrel.core.hashing import hash_bytes
from whimbrel.core.request import AdapterUse, EngineInfo, Prompt, Request
from whimbrel.core.sampling import SamplingParams, for_one_answer, is_text
from whimbrel.core.tasks import Task, check_task
from whimbrel.prompts.prepared import PreparedPrompt
from whimbrel.prompts.settings import PromptSettings
from whimbrel.replies.chat_format import ChatFormat, OutputFormat
from whimbrel.replies.choice import Choice
from whimbrel.replies.grammar.compile import checked_grammar
from whimbrel.replies.tools.request import Tools
from whimbrel.replies.vocabulary import Vocabulary
from whimbrel.serving.adapters import ServedAdapters
from whimbrel.serving.chat_styles import ChatStyle, ChatStyles
from whimbrel.serving.completion import Completion
from whimbrel.serving.limits import Limits
from whimbrel.serving.requests import ChatRequest, GenerationRequest, TextRequest
from whimbrel.serving.settings import ModelSettings
from whimbrel.serving.system_prompt import SystemPrompt
from whimbrel.serving.truncation import token_limit, truncate_chat, truncate_text

if TYPE_CHECKING:
    from whimbrel.prompts.builder import PromptBuilder
    from whimbrel.serving.speech.transcriber import Transcriber

MAX_SALT_CHARACTERS = 1024
RequestT = TypeVar("RequestT", bound=GenerationRequest)


@dataclass(frozen=True)
class PreparedRequest:
    """A request whose prompts are tokens and tensors, and whose constraints are one checked grammar."""

    prompts: Sequence[PreparedPrompt]
    sampling: SamplingParams
    output_format: OutputFormat | None = None  # None if the answers are plain text
    adapters: tuple[AdapterUse, ...] | None = None
    cache_salt: str | None = None
    is_streamed: bool = False

    @property
    def num_media_bytes(self) -> int:
        items = [tensors for prepared in self.prompts for tensors in prepared.tensors.values()]
        return sum(array.nbytes for tensors in items for array in tensors.values())


class ServedModel:
    """Used from one event loop. Its methods raise RequestError. serving/loading.py makes one."""

    def __init__(
        self,
        settings: ModelSettings,
        checkpoint: Checkpoint,
        cluster: Cluster,
        info: EngineInfo,
        prompts: "PromptBuilder",
        prompt_settings: PromptSettings,
        limits: Limits,
    ) -> None:
        self.settings = settings
        self.checkpoint = checkpoint
        self.cluster = cluster
        self.info = info
        self.prompts = prompts
        self.prompt_settings = prompt_settings
        self.limits = limits
        self.vocabulary = Vocabulary(prompts.backend)
        self.chat_format = ChatFormat.learn(prompts.tool_template, self.vocabulary, info.eos_token_ids)
        self.adapters = ServedAdapters(cluster.engine_settings, info.adapters)
        base_style, is_fixed = ChatStyle(prompts, self.chat_format), bool(prompt_settings.chat_template)
        self.chat_styles = ChatStyles(checkpoint, base_style, self.vocabulary, info.eos_token_ids, is_fixed)
        for adapter in info.adapters:
            self.chat_styles.add(adapter)
        self.sampling_defaults: dict[str, Any] = {}
        self.system_prompt: SystemPrompt | None = None
        self.transcriber: Transcriber | None = None  # of a model that transcribes
        self._num_preparing = 0

    @property
    def names(self) -> tuple[str, ...]:
        """Its own, and then those of its adapters."""
        return (*self.settings.names, *self.adapters.ids_by_name)

    @property
    def num_slots(self) -> int:
        """Answers that the workers make at once."""
        return self.info.max_num_seqs * len(self.cluster.workers())

    def check_task(self, wanted: Task) -> None:
        check_task(self.names[0], self.checkpoint.task, wanted)

    def reply_name(self, requested: str | None) -> str:
        """The name under which a request for `requested` is answered."""
        return requested if requested is not None and requested in self.names else self.names[0]

    def sampling(self, default_max_tokens: int | None = None, **given: Any) -> SamplingParams:
        """The `given` arguments that are not None, over the model's defaults."""
        arguments = {name: value for name, value in given.items() if value is not None}
        return SamplingParams(**{"max_tokens": default_max_tokens, **self.sampling_defaults, **arguments})

    async def generate(self, request: ChatRequest | TextRequest) -> Completion:
        """Start the answers to a request. The caller must abort them in the end."""
        with self.preparing():
            prepared = await self.prepare(request)
        return self.submit(prepared)

    def check_queue(self) -> None:
        """Refuse a request that cannot be taken now."""
        self.cluster.check_queue(1, self._num_preparing)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Hold a place in the queue while a request waits for its media, its tokens or its grammar."""
        self.check_queue()
        self._num_preparing += 1
        try:
            yield
        finally:
            self._num_preparing -= 1

    async def prepare(self, request: ChatRequest | TextRequest) -> PreparedRequest:
        """The slow half of `generate`. What is cheap to refuse is refused before any media is fetched."""
        self.check_task("generate")
        check_salt(request.cache_salt)
        request = self._with_adapters(request)
        try:
            prompts, output_format = await self._prompts_of(request)
        except ContextError as error:
            raise RequestError(f"{error} {overflow_words(self.info.context_tokens)}", error.param) from None
        if request.echo_param:
            num_tokens = sum(len(prepared.prompt.token_ids) for prepared in prompts)
            self.limits.check_reply(request.sampling.n * num_tokens, request.echo_param)
        sampling = await self._with_grammar(request, output_format)
        return PreparedRequest(
            prompts, sampling, output_format, request.adapters, request.cache_salt, request.is_streamed
        )

    async def chat_prompt(self, request: ChatRequest) -> PreparedPrompt:
        """The prompt that the model would get, even if it is too long. It is cut only if the request asks."""
        prompt, _ = await self._render(self._with_adapters(request))
        return prompt

    def submit(self, prepared: PreparedRequest, worker_id: int | None = None) -> Completion:
        """Start `sampling.n` answers to each prompt: all of them, or none."""
        self._check(prepared)
        sampling, output_format = prepared.sampling, prepared.output_format
        adapters = self.adapters.choose() if prepared.adapters is None else prepared.adapters
        # A stop string, or the reader of calls, may end an answer that the worker would go on with.
        may_end_here = bool(sampling.stop or (output_format and output_format.tools))
        is_watched = prepared.is_streamed or may_end_here
        has_parts = bool(output_format and output_format.has_parts)
        completion = Completion(uuid.uuid4().hex, prepared.prompts, sampling, self.limits, has_parts)
        completion.model_name = self.settings.names[0]
        try:
            for index in range(completion.num_answers):
                prompt = completion.prompt_of(index)
                child = for_one_answer(sampling, _child_seed(sampling.seed, index % sampling.n))
                request = Request(
                    f"{completion.id}-{index}",
                    prompt.prompt,
                    child,
                    adapters,
                    prepared.cache_salt,
                    is_watched,
                    parent_id=completion.id,
                )
                choice = Choice(index, self.vocabulary, sampling, self.info.eos_token_ids, output_format)
                completion.add(self.cluster.submit(request, prompt.tensors, worker_id), choice)
        except BaseException:
            completion.abort()
            raise
        return completion

    def _with_adapters(self, request: RequestT) -> RequestT:
        """Settle its adapters before its prompt is written, since they may bring a template and an end of a turn."""
        adapters = self.adapters.choose() if request.adapters is None else request.adapters
        sampling = request.sampling
        if (end_ids := self.chat_styles.turn_end_ids(adapters)) and not sampling.ignore_eos:
            sampling = replace(sampling, stop_token_ids=(*sampling.stop_token_ids, *end_ids))
        return replace(request, adapters=adapters, sampling=sampling)

    async def _prompts_of(self, request: ChatRequest | TextRequest) -> tuple[list[PreparedPrompt], OutputFormat | None]:
        if isinstance(request, TextRequest):
            self.limits.check_sampling(request.sampling, len(request.prompts), request.logprobs_param)
            return [await self._text_prompt(request, prompt) for prompt in request.prompts], None
        self.limits.check_sampling(request.sampling, logprobs_param=request.logprobs_param)
        prompt, tools = await self._render(request)
        self.info.check(prompt.prompt, request.sampling)
        return [prompt], self._output_format(request, prompt, tools)

    async def _render(self, request: ChatRequest) -> tuple[PreparedPrompt, Tools | None]:
        self.limits.check_messages(request.messages, request.tools)
        style = self.chat_styles.of(request.adapters or ())
        tools = None if request.is_raw else Tools.read(request.tools, request.tool_choice, request.parallel_tool_calls)
        write = partial(self._write_chat, request, style, tools)
        if (limit := token_limit(request.sampling, self.info.context_tokens)) is None:
            return await write(request.messages), tools
        is_stepwise = request.sampling.truncate_prompt_tokens == -1
        return await truncate_chat(request.messages, write, limit, is_stepwise), tools

    async def _write_chat(
        self, request: ChatRequest, style: ChatStyle, tools: Tools | None, messages: Any
    ) -> PreparedPrompt:
        shown_tools = request.tools
        if not request.is_raw:
            messages, shown_tools = style.chat_format.tool_format.for_template(messages, tools)
        continues = self._continues(request)
        opens_turn = not continues if request.add_generation_prompt is None else request.add_generation_prompt
        system_prompt = self.system_prompt if request.uses_system_prompt else None
        with system_prompt.put_before(messages) if system_prompt else nullcontext(messages) as merged:
            return await style.prompts.from_messages(
                merged,
                add_generation_prompt=opens_turn,
                continue_final_message=continues,
                tools=shown_tools,
                chat_template_kwargs=self._template_arguments(request),
                mm_processor_kwargs=request.mm_processor_kwargs,
                cache_salt=request.cache_salt,
            )

    def _continues(self, request: ChatRequest) -> bool:
        if request.continue_final_message is not None:
            return request.continue_final_message
        if not self.settings.prefill_assistant or request.add_generation_prompt is not None:
            return False
        match request.messages:
            case [*_, {"role": "assistant", "content": content} as last]:
                return bool(content) and not last.get("tool_calls")
        return False

    def _template_arguments(self, request: ChatRequest) -> dict[str, Any]:
        return (self.settings.default_chat_template_kwargs or {}) | request.template_arguments

    def _output_format(self, request: ChatRequest, prompt: PreparedPrompt, tools: Tools | None) -> OutputFormat | None:
        if request.is_raw:
            return None
        is_constrained = request.sampling.structured_outputs is not None
        may_think = self._template_arguments(request).get("enable_thinking") is not False
        chat_format = self.chat_styles.of(request.adapters or ()).chat_format
        return chat_format.form(prompt.text or "", tools, is_constrained, may_think)

    async def _text_prompt(self, request: TextRequest, prompt: Any) -> PreparedPrompt:
        """Each is checked at once, so that a list of overlong prompts costs no more than its first."""
        if (limit := token_limit(request.sampling, self.info.context_tokens)) is not None:
            prepared = await truncate_text(prompt, partial(self._encode, request), limit, self.prompts.bos_ids)
        else:
            if isinstance(prompt, list) and len(prompt) > self.info.context_tokens:  # before they are read one by one
                self.info.check(Prompt(prompt), request.sampling)
            prepared = await self._encode(request, prompt)
        self.info.check(prepared.prompt, request.sampling)
        return prepared

    async def _encode(self, request: TextRequest, prompt: Any) -> PreparedPrompt:
        media = {
            "multi_modal_data": request.multi_modal_data,
            "mm_processor_kwargs": request.mm_processor_kwargs,
            "cache_salt": request.cache_salt,
        }
        if isinstance(prompt, str):
            return await self.prompts.from_text(prompt, add_special_tokens=request.add_special_tokens, **media)
        return await self.prompts.from_token_ids(prompt, **media)

    async def _with_grammar(self, request: GenerationRequest, output_format: OutputFormat | None) -> SamplingParams:
        """Put the request's constraint, and the tools' schemas, into one checked grammar."""
        sampling = request.sampling
        if not (output_format.is_held if output_format else sampling.structured_outputs):
            return sampling
        constraint = None if output_format and output_format.must_call else sampling.structured_outputs
        blamed = request.constraint_param if constraint else "tools"
        if constraint:
            self.limits.check_constraint(constraint, blamed)
        frame = output_format.grammar() if output_format else "start: shaped"
        return replace(sampling, structured_outputs=await checked_grammar(constraint, frame, blamed))

    def _check(self, prepared: PreparedRequest) -> None:
        sampling = prepared.sampling
        lengths = [len(each.prompt.token_ids) for each in prepared.prompts]
        self.limits.check_sampling(sampling, len(lengths))
        for each in prepared.prompts:
            self.info.check(each.prompt, sampling)
        if self.settings.strict_max_tokens and sampling.max_tokens:
            self._check_context(max(lengths), sampling.max_tokens)
        if sampling.prompt_logprobs is not None:
            self.limits.check_reply(sampling.n * sum(lengths) * (1 + sampling.prompt_logprobs), "prompt_logprobs")
        if sampling.stop and self.prompts.backend is None:
            raise RequestError("The model's folder has no tokenizer, so use stop_token_ids in place of stop.", "stop")
        self.cluster.check_queue(len(lengths) * sampling.n)

    def _check_context(self, num_prompt_tokens: int, max_tokens: int) -> None:
        if num_prompt_tokens + max_tokens > self.info.context_tokens:
            raise RequestError(
                f"The prompt has {num_prompt_tokens} tokens and max_tokens is {max_tokens}, but the context "
                f"is {self.info.context_tokens} tokens. Shorten the prompt, or lower max_tokens. "
                + overflow_words(self.info.context_tokens),
                "max_tokens",
            )


def _child_seed(seed: int | None, child: int) -> int:
    """The first child keeps the seed. The others hash it, so that seeds 1 and 2 share no answer."""
    if seed is None:
        return secrets.randbits(63)
    seed %= 2**64
    return seed if child == 0 else int.from_bytes(hash_bytes(f"{seed} {child}".encode())[:8]) >> 1


def check_salt(salt: object) -> None:
    if salt is not None and not (is_text(salt) and len(str(salt)) <= MAX_SALT_CHARACTERS):
        raise RequestError(f"cache_salt must be text of at most {MAX_SALT_CHARACTERS} characters.", "cache_salt")
