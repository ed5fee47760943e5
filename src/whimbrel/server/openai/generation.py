"""What the replies of chat completions and completions share."""

import time
from abc import abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any, ClassVar, Literal, TypeVar

from msgspec import UNSET, Struct, UnsetType

from whimbrel.compat.llama_cpp import PromptProgress, Timings, prompt_progress_of, timings_of
from whimbrel.compat.persona_replies import SystemPromptUse, Timing
from whimbrel.compat.request_fields import translate_fields
from whimbrel.core.errors import RequestError
from whimbrel.offline.outputs import Logprob, prompt_logprob_tables
from whimbrel.prompts.prepared import Truncation
from whimbrel.server.encoding import encode, encode_each
from whimbrel.server.errors import Error
from whimbrel.server.exchange import Exchange
from whimbrel.server.openai.fields import CONSTRAINT_FIELDS, GenerationBody
from whimbrel.server.request_body import Json, ModelBody
from whimbrel.server.sse import frame
from whimbrel.serving.completion import Completion
from whimbrel.serving.events import Answer, Update
from whimbrel.serving.registry import ModelRegistry

BodyT = TypeVar("BodyT", bound=GenerationBody)

_DONE = frame(b"[DONE]")


class PromptTokensDetails(Struct):
    cached_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class Choice(Struct, kw_only=True):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls", "function_call"] | None = None
    # The rest are vLLM's.
    stop_reason: str | int | UnsetType | None = UNSET
    token_ids: list[int] | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: list[dict[int, Logprob] | None] | UnsetType = UNSET


class Reply(Struct, kw_only=True, tag_field="object"):
    """A whole reply or a chunk. Of a stream, only the last chunk has the fields after `usage`."""

    id: str
    created: int
    model: str
    prompt_progress: PromptProgress | UnsetType = UNSET
    usage: Usage | UnsetType | None = UNSET
    truncated: Truncation | UnsetType = UNSET
    timings: Timings | UnsetType = UNSET
    timing: Timing | UnsetType = UNSET
    system_prompt: SystemPromptUse | UnsetType = UNSET


class OpenAIExchange(Exchange):
    id_prefix: ClassVar[str]
    body_type: ClassVar[type[GenerationBody]]
    whole_type: ClassVar[Any]  # subclasses of Reply, with `choices`
    chunk_type: ClassVar[Any]

    def __init__(self, registry: ModelRegistry, content: Json) -> None:
        self._fields, self.ignored_fields = translate_fields(content, self.body_type.__struct_fields__)
        head = ModelBody.read(self._fields)
        self.model = head.model
        self.is_streamed = registry.settings.stream_by_default if head.stream is None else head.stream
        self._received_at = time.monotonic()
        self._created = int(time.time())
        self._system_prompt: SystemPromptUse | UnsetType = UNSET

    def _read_body(self, kind: type[BodyT]) -> BodyT:
        """The first step of a subclass's `read`."""
        self._check_sizes(self._fields)
        body = kind.read(self._fields)
        self._body: GenerationBody = body
        self._model_name = self.served.reply_name(body.model)
        return body

    async def whole(self, completion: Completion) -> bytes:
        answers = await completion.whole()

        def make() -> list[Reply]:
            choices = [self._whole_choice(completion, answer) for answer in answers]
            reply = self._reply(self.whole_type, completion, choices)
            reply.usage = _usage(completion)
            return [self._closed(reply, completion)]

        (data,) = await encode_each(make, sum(self._num_entries(completion, answer) for answer in answers))
        return data

    async def stream(self, completion: Completion) -> AsyncGenerator[bytes, None]:
        includes_usage = self._body.stream_options.include_usage
        num_unfinished = completion.num_answers
        if self._body.return_progress:
            async for progress in completion.prefill():
                chunk = self._reply(self.chunk_type, completion, [self._empty_choice()])
                chunk.prompt_progress = prompt_progress_of(completion, progress)
                yield frame(encode(chunk))
        async with aclosing(completion.updates()) as updates:
            async for update in updates:
                if not (update.events or update.is_first or update.logprobs or self._body.return_token_ids):
                    continue
                num_unfinished -= update.finish is not None
                is_last = not (num_unfinished or includes_usage)
                make = partial(self._chunks, completion, update, is_last)
                chunks = await encode_each(make, self._num_entries(completion, update))
                yield b"".join(map(frame, chunks))
        if includes_usage:
            last = self._reply(self.chunk_type, completion, [])
            last.usage = _usage(completion)
            yield frame(encode(self._closed(last, completion)))
        yield _DONE

    def stream_error(self, error: Exception) -> bytes:
        return frame(encode(Error.of(error))) + _DONE

    @abstractmethod
    def _whole_choice(self, completion: Completion, answer: Answer) -> Choice: ...

    @abstractmethod
    def _streamed_choices(self, completion: Completion, update: Update) -> list[Choice]:
        """Each gets a chunk of its own."""

    @abstractmethod
    def _empty_choice(self) -> Choice:
        """For a chunk that adds nothing to the answer."""

    def _check_sizes(self, fields: Json) -> None:
        """Count what is long before it is read entry by entry, which would hold up every stream."""
        limits, vocab_size = self.served.limits, self.served.info.vocab_size
        for name in ("stop_token_ids", "logit_bias"):
            if isinstance(listed := fields.get(name), list | dict) and len(listed) > vocab_size:
                finding = f"{name} has {len(listed)} entries, but the model has only {vocab_size} tokens."
                raise RequestError(finding, name)
        if isinstance(stop := fields.get("stop"), list):
            limits.check_stop_count(len(stop) - stop.count(""))
        for name in CONSTRAINT_FIELDS & fields.keys():
            limits.check_schema_size(fields[name], name)

    def _request_fields(self, default_max_tokens: int | None, **logprob_counts: int | None) -> dict[str, Any]:
        """Those of a GenerationRequest."""
        body, served = self._body, self.served
        constraint_param, constraint = body.constraint()
        arguments = body.sampling_arguments() | logprob_counts
        return {
            "sampling": served.sampling(
                None if body.is_unlimited else default_max_tokens, structured_outputs=constraint, **arguments
            ),
            "adapters": served.adapters.choose(body.model, body.lora),
            "cache_salt": body.cache_salt,
            "is_streamed": self.is_streamed,
            "constraint_param": constraint_param,
        }

    def _add_finish(self, choice: Choice, update: Update) -> None:
        finish = update.finish
        choice.finish_reason = finish.reason if finish else None
        choice.stop_reason = finish.stop_reason if finish else None

    def _add_tokens(self, choice: Choice, completion: Completion, update: Update) -> None:
        """What vLLM adds on request."""
        if self._body.return_token_ids:
            choice.token_ids = update.token_ids
        if not update.is_first:
            return
        prompt_ids = completion.prompt_of(update.index).prompt.token_ids
        if self._body.return_token_ids:
            choice.prompt_token_ids = prompt_ids
        if self._body.prompt_logprobs is not None:
            choice.prompt_logprobs = prompt_logprob_tables(prompt_ids, update, self.served.vocabulary)

    def _chunks(self, completion: Completion, update: Update, is_last: bool) -> list[Reply]:
        choices = self._streamed_choices(completion, update)
        chunks = [self._reply(self.chunk_type, completion, [choice]) for choice in choices]
        if is_last:
            self._closed(chunks[-1], completion)
        return chunks

    def _reply(self, kind: Any, completion: Completion, choices: list[Choice]) -> Reply:
        return kind(
            id=f"{self.id_prefix}-{completion.id}",
            created=self._created,
            model=self._model_name,
            choices=choices,
            usage=None if self._body.stream_options.include_usage else UNSET,
        )

    def _closed(self, reply: Reply, completion: Completion) -> Reply:
        reply.truncated = completion.truncation or UNSET
        reply.timings = timings_of(completion)
        reply.timing = Timing(time.monotonic() - self._received_at)
        reply.system_prompt = self._system_prompt
        return reply

    def _num_entries(self, completion: Completion, update: Update) -> int:
        sampling = completion.sampling
        num_entries = len(update.logprobs or ()) * (1 + (sampling.logprobs or 0))
        if update.is_first and (self.request.echo_param or update.prompt_logprobs):
            num_tokens = len(completion.prompt_of(update.index).prompt.token_ids) + len(update.token_ids)
            num_entries += num_tokens * (1 + (sampling.prompt_logprobs or 0))
        return num_entries


def _usage(completion: Completion) -> Usage:
    usage = completion.usage
    return Usage(
        prompt_tokens=usage.num_prompt_tokens,
        completion_tokens=usage.num_output_tokens,
        total_tokens=usage.num_prompt_tokens + usage.num_output_tokens,
        prompt_tokens_details=PromptTokensDetails(usage.num_cached_tokens),
    )
