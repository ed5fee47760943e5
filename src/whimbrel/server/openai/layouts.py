"""OpenAI's two layouts of a reply. A whole choice and a streamed one are made from a `Delta` by the same code."""

import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial
from typing import ClassVar

from whimbrel.core.request import TokenLogprobs
from whimbrel.offline.outputs import prompt_logprob_tables
from whimbrel.replies.choice import Delta
from whimbrel.replies.detokenizer import locate_tokens
from whimbrel.replies.message import CallPiece
from whimbrel.replies.vocabulary import Vocabulary
from whimbrel.server.encoding import MANY_ENTRIES, Json, Large, run_in_thread
from whimbrel.server.openai.bodies import CompletionBody, GenerationBody
from whimbrel.serving.completion import Completion


class Layout:
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, reply: Completion, body: GenerationBody, model: str, vocabulary: Vocabulary) -> None:
        self.reply = reply
        self._body = body
        self._vocabulary = vocabulary
        self.is_streamed = False
        self.notes: Json = {}  # more fields for the whole reply, or for the last chunk
        self.received_at = reply.started_at  # on the monotonic clock
        self._head = {"id": f"{self.id_prefix}-{reply.id}", "created": int(time.time()), "model": model}

    async def whole(self) -> Json:
        answers = await self.reply.whole()
        if sum(map(self._num_entries, answers)) > MANY_ENTRIES:
            return Large(await run_in_thread(partial(self._whole, answers)))
        return self._whole(answers)

    async def chunks(self) -> AsyncGenerator[list[Json], None]:
        include_usage = self._body.stream_options.include_usage
        head = {**self._head, "object": self.chunk_object, **({"usage": None} if include_usage else {})}
        num_unfinished = len(self.reply.prompts) * self.reply.sampling.n
        async with aclosing(self.reply.pieces()) as pieces:
            async for piece in pieces:
                is_silent = not (
                    piece.text or piece.reasoning or piece.calls or piece.logprobs or self._body.return_token_ids
                )
                if piece.is_first or piece.finish_reason or not is_silent:
                    if piece.is_first and self._num_entries(piece) > MANY_ENTRIES:  # it lists the prompt
                        choices = await run_in_thread(partial(self._streamed_choices, piece))
                        chunks: list[Json] = [Large(head, choices=[choice]) for choice in choices]
                    else:
                        chunks = [{**head, "choices": [choice]} for choice in self._streamed_choices(piece)]
                    num_unfinished -= piece.finish_reason is not None
                    if not (num_unfinished or include_usage):
                        chunks[-1] |= self._closing()
                    yield chunks
        if include_usage:
            yield [{**head, "choices": [], "usage": self._usage(), **self._closing()}]

    def _whole(self, answers: list[Delta]) -> Json:
        content = {"object": self.whole_object, "choices": list(map(self._choice, answers)), "usage": self._usage()}
        return self._head | content | self._closing()

    def _num_entries(self, piece: Delta) -> int:
        sampling = self.reply.sampling
        num_entries = len(piece.logprobs or ()) * (1 + (sampling.logprobs or 0))
        if self._body.repeats_prompt or piece.prompt_logprobs:
            num_tokens = len(self.reply.prompt_of(piece.index).prompt.token_ids) + len(piece.token_ids)
            num_entries += num_tokens * (1 + (sampling.prompt_logprobs or 0))
        return num_entries

    def _choice(self, piece: Delta) -> Json:
        raise NotImplementedError

    def _streamed_choices(self, piece: Delta) -> list[Json]:
        return [self._choice(piece)]

    def _ending(self, piece: Delta) -> Json:
        reason = "tool_calls" if piece.ends_in_calls else piece.finish_reason
        return {"finish_reason": reason, "stop_reason": piece.stop_reason}

    def _extras(self, piece: Delta) -> Json:
        """The fields that vLLM adds on request."""
        extras: Json = {}
        prompt_ids = self.reply.prompt_of(piece.index).prompt.token_ids
        if self._body.return_token_ids:
            extras["token_ids"] = piece.token_ids
            if piece.is_first:
                extras["prompt_token_ids"] = prompt_ids
        if self._body.prompt_logprobs is not None and piece.is_first:
            extras["prompt_logprobs"] = [
                table and {token_id: vars(logprob) for token_id, logprob in table.items()}
                for table in prompt_logprob_tables(prompt_ids, piece, self._vocabulary)
            ]
        return extras

    def _closing(self) -> Json:
        """`timings` are llama.cpp's."""
        reply, usage = self.reply, self.reply.usage
        timings = {
            "cache_n": usage.num_cached_tokens,
            **_speed("prompt", usage.num_prompt_tokens - usage.num_cached_tokens, reply.prompt_seconds),
            **_speed("predicted", usage.num_output_tokens, reply.output_seconds),
        }
        return {"timings": timings, "timing": {"elapsed_seconds": time.monotonic() - self.received_at}, **self.notes}

    def _usage(self) -> Json:
        usage = self.reply.usage
        return {
            "prompt_tokens": usage.num_prompt_tokens,
            "completion_tokens": usage.num_output_tokens,
            "total_tokens": usage.num_prompt_tokens + usage.num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.num_cached_tokens},
        }


def _speed(phase: str, num_tokens: int, seconds: float) -> Json:
    return {
        f"{phase}_n": num_tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / num_tokens if num_tokens else 0.0,
        f"{phase}_per_second": num_tokens / seconds if seconds else 0.0,
    }


class ChatLayout(Layout):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _choice(self, piece: Delta) -> Json:
        message = {"role": "assistant", "content": None if piece.calls else "", **self._said(piece)}
        for call in message.get("tool_calls", ()):
            del call["index"]
        choice = {"index": piece.index, "message": message, "logprobs": self._logprobs(piece)}
        return choice | self._ending(piece) | self._extras(piece)

    def _streamed_choices(self, piece: Delta) -> list[Json]:
        """The role and the finish get chunks of their own, as from OpenAI: some clients read no text in them."""
        blank: Json = {"index": piece.index, "delta": {}, "logprobs": None, "finish_reason": None}
        choices = [blank | {"delta": {"role": "assistant", "content": ""}}] if piece.is_first else []
        said, extras = self._said(piece), self._extras(piece)
        if said or extras or piece.logprobs:
            choices.append(blank | {"delta": said or {"content": ""}, "logprobs": self._logprobs(piece)} | extras)
        if piece.finish_reason:
            choices.append(blank | self._ending(piece))
        return choices

    def _said(self, piece: Delta) -> Json:
        calls = [self._call(piece.index, call) for call in piece.calls]
        parts = {"reasoning_content": piece.reasoning, "content": piece.text, "tool_calls": calls}
        return {name: part for name, part in parts.items() if part}

    def _call(self, answer_index: int, call: CallPiece) -> Json:
        if call.name is None:
            return {"index": call.index, "function": {"arguments": call.arguments}}
        return {
            "index": call.index,
            "id": f"call_{self.reply.id[:20]}_{answer_index}_{call.index}",
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }

    def _logprobs(self, piece: Delta) -> Json | None:
        if piece.logprobs is None:
            return None
        content = [
            self._token(token_id, entry.logprob)
            | {"top_logprobs": list(map(self._token, entry.top_token_ids, entry.top_logprobs))}
            for token_id, entry in zip(piece.token_ids, piece.logprobs, strict=True)
        ]
        return {"content": content}

    def _token(self, token_id: int, logprob: float) -> Json:
        vocabulary = self._vocabulary
        return {"token": vocabulary.name(token_id), "logprob": logprob, "bytes": list(vocabulary.spell(token_id))}


class CompletionLayout(Layout):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, reply: Completion, body: CompletionBody, model: str, vocabulary: Vocabulary) -> None:
        super().__init__(reply, body, model, vocabulary)
        self._echoes = body.echo
        self._echo_lengths: dict[int, int] = {}  # characters, by answer

    def _choice(self, piece: Delta) -> Json:
        text, token_ids = piece.text, piece.token_ids
        logprobs: Sequence[TokenLogprobs | None] = piece.logprobs or []
        offsets: list[int] = []
        if self._echoes and piece.is_first:
            prepared = self.reply.prompt_of(piece.index)
            echo, offsets = locate_tokens(self._vocabulary, prepared.prompt.token_ids, prepared.text)
            self._echo_lengths[piece.index] = len(echo)
            text, token_ids = echo + text, prepared.prompt.token_ids + token_ids
            logprobs = [None, *(piece.prompt_logprobs or []), *logprobs]
        choice: Json = {"index": piece.index, "text": text, "logprobs": None}
        if piece.logprobs is not None:
            echo_length = self._echo_lengths.get(piece.index, 0)
            choice["logprobs"] = {
                "tokens": [self._vocabulary.name(token_id) for token_id in token_ids],
                "token_logprobs": [entry and entry.logprob for entry in logprobs],
                "top_logprobs": [self._top(*pair) for pair in zip(token_ids, logprobs, strict=True)],
                "text_offset": offsets + [echo_length + offset for offset in piece.text_offsets],
            }
        return choice | self._ending(piece) | self._extras(piece)

    def _top(self, token_id: int, entry: TokenLogprobs | None) -> dict[str, float] | None:
        """The likeliest tokens, best first, and then the chosen one if it is not among them."""
        if entry is None:
            return None
        top: dict[str, float] = {}
        likeliest = list(zip(entry.top_token_ids, entry.top_logprobs, strict=True))[: self.reply.sampling.logprobs]
        for top_id, logprob in [*likeliest, (token_id, entry.logprob)]:
            top.setdefault(self._vocabulary.name(top_id), logprob)
        return top
