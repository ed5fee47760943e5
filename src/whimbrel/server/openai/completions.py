"""/v1/completions."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from whimbrel.core.request import TokenLogprobs
from whimbrel.replies.detokenizer import locate_tokens
from whimbrel.server.endpoint import Endpoint
from whimbrel.server.openai.fields import GenerationBody
from whimbrel.server.openai.generation import Choice, OpenAIExchange, Reply
from whimbrel.serving.completion import Completion
from whimbrel.serving.events import Update
from whimbrel.serving.requests import TextRequest
from whimbrel.serving.served_model import ServedModel

_DEFAULT_MAX_TOKENS = 16


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    logprobs: int | bool | None = None
    echo: bool = False
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[Any]:
        if isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int):
            return self.prompt
        return [self.prompt]

    def logprob_counts(self) -> dict[str, int | None]:
        count = None if self.logprobs is None or self.logprobs is False else int(self.logprobs)
        # A request that generates nothing is one that scores its prompt, even if no score is shown.
        if self.echo and (count is not None or self.token_limit == 0):
            return {"logprobs": count, "prompt_logprobs": max(count or 0, self.prompt_logprobs or 0)}
        return {"logprobs": count}


class TextLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(Choice, kw_only=True):
    text: str
    logprobs: TextLogprobs | None = None


class TextCompletion(Reply, kw_only=True, tag="text_completion"):
    choices: list[TextChoice]


class CompletionExchange(OpenAIExchange):
    id_prefix = "cmpl"
    body_type = CompletionBody
    whole_type = chunk_type = TextCompletion

    def read(self, served: ServedModel) -> TextRequest:
        body = self._read_body(CompletionBody)
        self._echoes = body.echo
        self._echo_lengths: dict[int, int] = {}  # characters, by answer
        return TextRequest(
            **self._request_fields(_DEFAULT_MAX_TOKENS, **body.logprob_counts()),
            echo_param="echo" if body.echo else "return_token_ids" if body.return_token_ids else None,
            prompts=body.prompts,
            add_special_tokens=body.add_special_tokens,
        )

    def _whole_choice(self, completion: Completion, answer: Update) -> TextChoice:
        vocabulary = self.served.vocabulary
        text, token_ids = answer.text(), answer.token_ids
        logprobs: Sequence[TokenLogprobs | None] = answer.logprobs or []
        offsets: list[int] = []
        if self._echoes and answer.is_first:
            prepared = completion.prompt_of(answer.index)
            echo, offsets = locate_tokens(vocabulary, prepared.prompt.token_ids, prepared.text)
            self._echo_lengths[answer.index] = len(echo)
            text = echo + text
            token_ids = prepared.prompt.token_ids + token_ids
            logprobs = [None, *(answer.prompt_logprobs or []), *logprobs]
        choice = TextChoice(index=answer.index, text=text)
        if answer.logprobs is not None:
            echo_length = self._echo_lengths.get(answer.index, 0)
            choice.logprobs = TextLogprobs(
                tokens=[vocabulary.name(token_id) for token_id in token_ids],
                token_logprobs=[entry.logprob if entry else None for entry in logprobs],
                top_logprobs=[self._top(*pair) for pair in zip(token_ids, logprobs, strict=True)],
                text_offset=offsets + [echo_length + offset for offset in answer.text_offsets],
            )
        self._add_finish(choice, answer)
        self._add_tokens(choice, completion, answer)
        return choice

    def _streamed_choices(self, completion: Completion, update: Update) -> list[Choice]:
        return [self._whole_choice(completion, update)]

    def _empty_choice(self) -> Choice:
        return TextChoice(index=0, text="")

    def _top(self, token_id: int, entry: TokenLogprobs | None) -> dict[str, float] | None:
        """The likeliest tokens, best first, and then the chosen one if it is not among them."""
        if entry is None:
            return None
        top: dict[str, float] = {}
        likeliest = list(zip(entry.top_token_ids, entry.top_logprobs, strict=True))[: self.request.sampling.logprobs]
        for top_id, logprob in [*likeliest, (token_id, entry.logprob)]:
            top.setdefault(self.served.vocabulary.name(top_id), logprob)
        return top


ENDPOINTS = [
    Endpoint(
        "POST",
        "/v1/completions",
        CompletionExchange.respond,
        "complete",
        "Continue prompts",
        takes=CompletionBody,
        gives=TextCompletion,
        streams=TextCompletion,
    )
]
