"""One answer, from a worker's tokens to the pieces that a client is shown."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from whimbrel.core.request import FinishReason, NewTokens, TokenLogprobs
from whimbrel.core.sampling import SamplingParams
from whimbrel.replies.chat_format import OutputFormat
from whimbrel.replies.detokenizer import Detokenizer
from whimbrel.replies.message import CallPiece, MessageReader, join_calls
from whimbrel.replies.stop_strings import StopStrings
from whimbrel.replies.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class Delta:
    """A stretch of one answer. The whole answer is a piece too: see `join`."""

    index: int  # of the answer, among those of its reply
    text: str
    token_ids: list[int]
    text_offsets: list[int]  # characters of the answer before each token
    logprobs: list[TokenLogprobs] | None
    is_first: bool
    # With the first piece.
    num_cached_tokens: int
    prompt_logprobs: list[TokenLogprobs] | None
    # With the last.
    finish_reason: FinishReason | None
    stop_reason: str | int | None  # the stop string or stop id; None for EOS
    # Of a chat answer whose parts are told apart; `text` is then its content alone.
    reasoning: str = ""
    calls: tuple[CallPiece, ...] = ()
    ends_in_calls: bool = False  # with the last piece: it has made calls, and was not cut off


def join(pieces: Sequence[Delta]) -> Delta:
    first, last = pieces[0], pieces[-1]
    return replace(
        first,
        text="".join(piece.text for piece in pieces),
        token_ids=[token_id for piece in pieces for token_id in piece.token_ids],
        text_offsets=[offset for piece in pieces for offset in piece.text_offsets],
        logprobs=None if first.logprobs is None else [entry for piece in pieces for entry in piece.logprobs or ()],
        finish_reason=last.finish_reason,
        stop_reason=last.stop_reason,
        reasoning="".join(piece.reasoning for piece in pieces),
        calls=join_calls(call for piece in pieces for call in piece.calls),
        ends_in_calls=last.ends_in_calls,
    )


class Choice:
    """Reads token by token, so the result does not depend on how a worker grouped them."""

    def __init__(
        self,
        index: int,
        vocabulary: Vocabulary,
        sampling: SamplingParams,
        eos_token_ids: Collection[int] = (),
        form: OutputFormat | None = None,
    ) -> None:
        self._index = index
        self._sampling = sampling
        self._ending_ids = {*sampling.stop_token_ids, *eos_token_ids}
        self._detokenizer = Detokenizer(
            vocabulary, sampling.skip_special_tokens, form.marker_ids if form else frozenset()
        )
        self._reader = MessageReader(form) if form and form.has_parts else None
        self._stop_strings = StopStrings(sampling.stop, sampling.include_stop_str_in_output)
        self._num_characters = 0
        self.num_tokens = 0
        self.num_cached_tokens = 0

    def read(self, new: NewTokens) -> Delta:
        """A piece with a finish reason is the last, even if the worker has more."""
        is_first = self.num_tokens == 0
        if is_first:
            self.num_cached_tokens = new.num_cached_tokens
        finish_reason = new.finish_reason
        stop_reason: str | int | None = None
        text, offsets = "", []
        for place, token_id in enumerate(new.token_ids, 1):
            offsets.append(self._num_characters)
            self.num_tokens += 1
            if finish_reason == "stop" and place == len(new.token_ids) and token_id in self._ending_ids:
                stop_reason = token_id if token_id in self._sampling.stop_token_ids else None
                if not self._sampling.include_stop_str_in_output:
                    break
            characters = self._detokenizer.push(token_id)
            self._num_characters += len(characters)
            text += self._show(self._stop_strings.push(characters, self.num_tokens > self._sampling.min_tokens))
            if self._stop_strings.match is not None:
                finish_reason, stop_reason = "stop", self._stop_strings.match
                break
            if self._reader and self._reader.is_done:
                finish_reason, stop_reason = "stop", None
                break
        if finish_reason:
            text += self._show(self._stop_strings.flush(), is_last=True)
        reasoning, text, calls = self._reader.take() if self._reader else ("", text, ())
        return Delta(
            index=self._index,
            text=text,
            token_ids=new.token_ids[: len(offsets)],
            text_offsets=offsets,
            logprobs=None if self._sampling.logprobs is None else (new.logprobs or [])[: len(offsets)],
            is_first=is_first,
            num_cached_tokens=new.num_cached_tokens,
            prompt_logprobs=new.prompt_logprobs,
            finish_reason=finish_reason,
            stop_reason=stop_reason,
            reasoning=reasoning,
            calls=calls,
            ends_in_calls=finish_reason == "stop" and bool(self._reader and self._reader.num_calls),
        )

    def _show(self, text: str, is_last: bool = False) -> str:
        """A reader keeps the text, until the piece is made."""
        if self._reader is None:
            return text
        self._reader.push(text, is_last)
        return ""
