"""What `LLM` returns. The names are vLLM's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from whimbrel.core.request import FinishReason, TokenLogprobs
from whimbrel.prompts.prepared import Truncation
from whimbrel.replies.vocabulary import Vocabulary
from whimbrel.serving.completion import Completion
from whimbrel.serving.events import Answer, Update


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int | None  # from 1; None for a token that is not among the likeliest ones listed
    decoded_token: str


@dataclass(frozen=True)
class CompletionOutput:
    """One answer. `token_ids` ends with the token that ended it, whose text is left out."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None
    cumulative_logprob: float | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    # From `chat(parse=True)`, whose `text` is then the content alone.
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None  # in OpenAI's form, as a later message takes them


@dataclass(frozen=True)
class RequestOutput:
    """The answers to one prompt. `output["text"]` and `output["token_ids"]` are those of the first."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True
    truncated: Truncation | None = None  # what `truncate_prompt_tokens` has left out

    def keys(self) -> tuple[str, ...]:
        return ("text", "token_ids")

    def __contains__(self, key: object) -> bool:
        return key in self.keys()

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        return getattr(self.outputs[0], key)

    def get(self, key: str, default: Any = None) -> Any:
        return dict(self).get(key, default)


def request_output(completion: Completion, answers: Sequence[Answer], vocabulary: Vocabulary) -> RequestOutput:
    (prepared,) = completion.prompts
    token_ids = prepared.prompt.token_ids
    is_scored = completion.sampling.prompt_logprobs is not None
    return RequestOutput(
        request_id=completion.id,
        prompt=prepared.text,
        prompt_token_ids=token_ids,
        prompt_logprobs=prompt_logprob_tables(token_ids, answers[0], vocabulary) if is_scored else None,
        outputs=[_completion_output(answer, vocabulary) for answer in answers],
        num_cached_tokens=completion.usage.num_cached_tokens,
        truncated=completion.truncation,
    )


def prompt_logprob_tables(
    token_ids: Sequence[int], first: Update, vocabulary: Vocabulary
) -> list[dict[int, Logprob] | None]:
    """Nothing predicts a prompt's first token, so its table is None."""
    return [None, *_tables(token_ids[1:], first.prompt_logprobs or [], vocabulary)]


def _completion_output(answer: Answer, vocabulary: Vocabulary) -> CompletionOutput:
    logprobs = answer.logprobs
    calls = [
        {"id": block.call_id, "type": "function", "function": {"name": block.name, "arguments": block.text}}
        for block in answer.blocks
        if block.kind == "call"
    ]
    return CompletionOutput(
        index=answer.index,
        text=answer.text(),
        token_ids=answer.token_ids,
        logprobs=None if logprobs is None else _tables(answer.token_ids, logprobs, vocabulary),
        cumulative_logprob=None if logprobs is None else sum(entry.logprob for entry in logprobs),
        finish_reason="length" if answer.finish.reason == "length" else "stop",
        stop_reason=answer.finish.stop_reason,
        reasoning=answer.text("reasoning") or None,
        tool_calls=calls or None,
    )


def _tables(
    token_ids: Sequence[int], logprobs: Sequence[TokenLogprobs], vocabulary: Vocabulary
) -> list[dict[int, Logprob]]:
    tables = []
    for token_id, entry in zip(token_ids, logprobs, strict=True):
        table = {token_id: Logprob(entry.logprob, None, vocabulary.name(token_id))}
        for rank, (top_id, logprob) in enumerate(zip(entry.top_token_ids, entry.top_logprobs, strict=True), 1):
            table[top_id] = Logprob(logprob, rank, vocabulary.name(top_id))
        tables.append(table)
    return tables
