"""What a worker takes, and what it gives back."""

from bisect import bisect_left, bisect_right
from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING, Literal, TypeAlias

from msgspec import Struct

from whimbrel.core.errors import RequestError, overflow_words
from whimbrel.core.sampling import SamplingParams

if TYPE_CHECKING:  # a command reads its flags, and limits numpy's threads, before numpy is imported
    import numpy as np

Modality: TypeAlias = Literal["image", "audio", "video"]
FinishReason: TypeAlias = Literal["stop", "length"]
MediaTensors: TypeAlias = dict[str, "np.ndarray"]
"""What a family's processor makes of one item, for its tower."""

_START, _END, _SPAN_END = attrgetter("start"), attrgetter("end"), itemgetter(1)


class MediaItem(Struct, frozen=True):
    """One image, clip or recording in a prompt. Its tensors travel apart, under the digest."""

    modality: Modality
    digest: str  # SHA-256 in hex, of the content and of every option that shapes its tensors
    start: int
    end: int  # the item's tokens are token_ids[start:end], markers and time stamps included
    placeholder_id: int  # the tokens of the span that have this id take the tower's rows, in order
    num_rows: int  # rows that the tower puts out


class Prompt(Struct, frozen=True):
    token_ids: list[int]
    media: tuple[MediaItem, ...] = ()  # in order, and none inside another; spans likewise
    # [axes][tokens], where positions differ from slots (M-RoPE). Output goes on from the highest one.
    positions: list[list[int]] | None = None
    # [start, end) of tokens that see each other in both directions, so that no step may split them.
    spans: tuple[tuple[int, int], ...] = ()

    def media_in(self, start: int, end: int) -> tuple[MediaItem, ...]:
        """The items that end after `start` and begin before `end`."""
        media = self.media
        return media and media[bisect_right(media, start, key=_END) : bisect_left(media, end, key=_START)]

    def spans_in(self, start: int, end: int) -> tuple[tuple[int, int], ...]:
        """The spans that end after `start` and begin before `end`."""
        spans = self.spans
        return spans and spans[bisect_right(spans, start, key=_SPAN_END) : bisect_left(spans, (end,))]


class AdapterInfo(Struct, frozen=True):
    """A verified LoRA adapter. Its tensors stay in its folder, where each worker reads them."""

    name: str
    path: str  # absolute
    digest: str  # SHA-256 in hex, of its tensors, of each module's own scale and of any chat template
    num_modules: int
    num_tensors: int
    num_nonzero_tensors: int


class AdapterUse(Struct, frozen=True):
    digest: str  # of the adapter's content
    scale: float  # multiplies the adapter's own


class PooledText(Struct, frozen=True, array_like=True):
    """One of the texts, or pairs of texts, that lie end to end in a prompt. Places count from its own start."""

    num_tokens: int
    first_of_second: int  # tokens from here on have type 1
    first_pooled: int  # the tokens before this one are read, but left out of the vector


class TimestampRules(Struct, frozen=True):
    """For a transcript in Whisper's tokens: text, then `end_id`, then markers, and then timestamps."""

    end_id: int
    first_timestamp_id: int
    max_first_timestamp: int  # counted from `first_timestamp_id`
    suppressed_ids: list[int]  # of text


class Request(Struct, frozen=True):
    """One completion. Admission has fixed all that is left to chance, so any worker gives the same answer."""

    request_id: str
    prompt: Prompt
    sampling: SamplingParams  # its seed is set and its n is 1; stop strings are the front end's job
    adapters: tuple[AdapterUse, ...] = ()
    cache_salt: str | None = None
    # Whether someone waits for each token (a stream, a stop string). If not, a worker may send them in bulk.
    is_watched: bool = True
    # What an earlier worker has already produced; the answer goes on from there.
    output_token_ids: tuple[int, ...] = ()
    # Shared by the completions of one call (its prompts, times n), which together get one share of the engine.
    parent_id: str | None = None
    texts: tuple[PooledText, ...] = ()  # if any, it asks for a vector or a score of each, in place of tokens
    # Only with `sampling.logprobs`, which are then taken among the tokens that the rules allow.
    timestamp_rules: TimestampRules | None = None


class TokenLogprobs(Struct, frozen=True):
    """The logprob of one token at its place, and the likeliest tokens there, best first. All are finite."""

    logprob: float
    top_token_ids: list[int]
    top_logprobs: list[float]


class NewTokens(Struct, frozen=True, omit_defaults=True):
    """The next piece of one request's answer."""

    request_id: str
    offset: int  # output tokens that came before these
    token_ids: list[int]  # a token that ends the answer (EOS, a stop id) is the last one here
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None
    # The next two come with the piece at offset 0.
    num_cached_tokens: int = 0
    prompt_logprobs: list[TokenLogprobs] | None = None  # of every prompt token but the first
    pooled: bytes = b""  # little-endian float32, a row for each of the request's texts


class EngineInfo(Struct, frozen=True):
    """What a started engine says about itself."""

    device: str
    instruction_set: str
    num_threads: int
    precision: str
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    max_model_len: int
    max_num_seqs: int
    block_size: int
    kv_capacity_tokens: int  # the longest sequence that the KV pool can hold
    adapters: tuple[AdapterInfo, ...] = ()  # those of `EngineSettings.adapter_paths`, in its order

    @property
    def context_tokens(self) -> int:
        """Prompt and output together end here."""
        return min(self.max_model_len, self.kv_capacity_tokens)

    def check(self, prompt: Prompt, sampling: SamplingParams) -> None:
        """Refuse what this engine can never run."""
        num_tokens = len(prompt.token_ids)
        if num_tokens == 0:
            raise RequestError("The prompt is empty; send at least one token.", "prompt")
        if num_tokens + (sampling.max_tokens != 0) > self.context_tokens:
            limit = (
                f"the model's context is {self.max_model_len} tokens (--max-model-len)"
                if self.context_tokens == self.max_model_len
                else f"the KV cache holds {self.kv_capacity_tokens} tokens (--kv-cache-memory)"
            )
            raise RequestError(
                f"The prompt has {num_tokens} tokens, but {limit}, answer included. Shorten the prompt. "
                + overflow_words(self.context_tokens, num_tokens),
                "prompt",
            )
        named = {
            "prompt": prompt.token_ids,
            "stop_token_ids": sampling.stop_token_ids,
            "logit_bias": [*sampling.logit_bias],
        }
        for name, ids in named.items():
            if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
                stray = min(ids) if min(ids) < 0 else max(ids)
                raise RequestError(
                    f"{name} has token id {stray}; the model's run from 0 to {self.vocab_size - 1}.", name
                )
