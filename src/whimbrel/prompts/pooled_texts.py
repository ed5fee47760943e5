"""The token ids of texts to embed and of pairs to score, as sentence-transformers makes them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

from whimbrel.checkpoints.pooling import Pooling
from whimbrel.core.errors import RequestError, overflow_words
from whimbrel.core.request import PooledText
from whimbrel.prompts.allowance import Allowance, Lanes
from whimbrel.prompts.guard import Guard
from whimbrel.prompts.rerank_template import RerankTemplate
from whimbrel.prompts.tokens import TextEncoder, check_text

# Tokenizing takes 100 times a text's size, so texts go in groups, and of a long one only the start is read.
_GROUP_CHARACTERS = 2**18
_LONG_CHARACTERS = 2**15
_PLACEHOLDER = re.compile(r"\{(query|document|instruction)\}")


class Encoded(NamedTuple):
    token_ids: list[int]
    layout: PooledText
    is_cut: bool


@dataclass(frozen=True)
class Fit:
    """What the model takes, and what becomes of an input that is longer."""

    max_tokens: int
    truncates: bool
    vocab_size: int
    param: str  # to blame

    def check(self, num_tokens: int, index: int, is_whole: bool = True) -> None:
        if num_tokens == 0:
            raise RequestError(f"{self.param}[{index}] has no tokens.", self.param)
        if num_tokens > self.max_tokens and not self.truncates:
            raise RequestError(
                f"{self.param}[{index}] comes to {'' if is_whole else 'over '}{num_tokens} tokens, but the model takes "
                f"{self.max_tokens} (--max-model-len). Split it, or ask for its end to be cut with "
                f"truncate_prompt_tokens: -1. {overflow_words(self.max_tokens)}",
                self.param,
            )

    def beside(self, num_fixed: int) -> int:
        """The tokens that are left beside those that are never cut."""
        if num_fixed >= self.max_tokens:
            raise RequestError(
                f"A limit of {self.max_tokens} tokens leaves none beside the {num_fixed} that the model adds.",
                "truncate_prompt_tokens",
            )
        return self.max_tokens - num_fixed


class _PairFrame(NamedTuple):
    before: list[int]
    between: list[int]
    after: list[int]
    has_types: bool  # whether the second text and what follows it have token type 1


class PooledTexts:
    """Its methods raise RequestError, and do their work off the event loop."""

    def __init__(self, backend: Any, pooling: Pooling, template: RerankTemplate | None, lanes: Lanes) -> None:
        """`backend` is a `tokenizers.Tokenizer`, or None. `template` is for a decoder that reranks."""
        self._backend = backend
        self._pooling = pooling
        self._template = template
        self._lanes = lanes

    async def encode_inputs(
        self, inputs: Sequence[Any], prompt: str, fit: Fit, add_special_tokens: bool
    ) -> list[Encoded]:
        def encode(allowance: Allowance) -> list[Encoded]:
            given = {}
            for index, each in enumerate(inputs):
                allowance.spend(len(each) + 1 if isinstance(each, str | list | tuple) else 1, fit.param)
                if isinstance(each, str):
                    check_text(each, f"{fit.param}[{index}]")
                else:
                    given[index] = _given_ids(each, index, fit)
            texts = {index: each for index, each in enumerate(inputs) if index not in given}
            encoded = given | (self._texts(texts, prompt, fit, add_special_tokens) if texts else {})
            return [encoded[index] for index in range(len(inputs))]

        return await self._lanes.run(encode)

    async def encode_pairs(
        self, pairs: Sequence[tuple[Any, Any]], instruction: Any, fit: Fit, max_document_tokens: int | None
    ) -> list[Encoded]:
        """An instruction goes into a decoder's question, and before a cross-encoder's query."""

        def encode(allowance: Allowance) -> list[Encoded]:
            for index, (query, document) in enumerate(pairs):
                for text, param in [
                    (instruction, "instruction"),
                    (query, "query"),
                    (document, f"{fit.param}[{index}]"),
                ]:
                    if not isinstance(text, str):
                        raise RequestError(f"{param} must be text, not {text!r:.60}.", param)
                    allowance.spend(len(text) + 1, fit.param)
                    check_text(text, param)
            if not self._template:
                instructed = [(instruction + query, document) for query, document in pairs]
                return self._pairs(instructed, fit, max_document_tokens)
            template = self._template.instructed if instruction else self._template.plain
            return self._questions(template, instruction, pairs, fit, max_document_tokens)

        return await self._lanes.run(encode)

    def _texts(self, texts: dict[int, str], prompt: str, fit: Fit, add_special_tokens: bool) -> dict[int, Encoded]:
        """By their place among the inputs."""
        wrapping = self._encoder.wrapping
        before, after = wrapping if add_special_tokens else ([], [])
        first_pooled = 0
        if prompt and not self._pooling.includes_prompt:
            first_pooled = len(before) + len(self._tokenized([prompt], fit)[0][0])
        encoded = {}
        tokenized = self._tokenized([prompt + text for text in texts.values()], fit)
        for index, (own, is_whole) in zip(texts, tokenized, strict=True):
            num_tokens = len(before) + len(own) + len(after)
            fit.check(num_tokens, index, is_whole)
            ids = before + own[: fit.beside(len(before) + len(after))] + after
            layout = PooledText(len(ids), len(ids), min(first_pooled, len(ids) - 1))
            encoded[index] = Encoded(ids, layout, is_cut=len(ids) < num_tokens)
        return encoded

    def _pairs(self, pairs: Sequence[tuple[str, str]], fit: Fit, max_document_tokens: int | None) -> list[Encoded]:
        """For a cross-encoder."""
        before, between, after, has_types = self._pair_frame
        num_fixed = len(before) + len(between) + len(after)
        distinct = list(dict.fromkeys(text for pair in pairs for text in pair))
        tokenized = dict(zip(distinct, self._tokenized(distinct, fit), strict=True))
        encoded = []
        for index, (query, document) in enumerate(pairs):
            (first, is_first_whole), (second, is_second_whole) = tokenized[query], tokenized[document]
            num_tokens = num_fixed + len(first) + len(second)
            second = second[:max_document_tokens]
            fit.check(num_fixed + len(first) + len(second), index, is_first_whole and is_second_whole)
            num_first, num_second = _longest_first(len(first), len(second), fit.beside(num_fixed))
            start = before + first[:num_first] + between
            ids = start + second[:num_second] + after
            layout = PooledText(len(ids), len(start) if has_types else len(ids), 0)
            encoded.append(Encoded(ids, layout, is_cut=len(ids) < num_tokens))
        return encoded

    def _questions(
        self,
        template: str,
        instruction: str,
        pairs: Sequence[tuple[str, str]],
        fit: Fit,
        max_document_tokens: int | None,
    ) -> list[Encoded]:
        """For a decoder, which is asked about each pair. A special token in a text stays text."""
        unlimited = Allowance(2**62, float("inf"))
        ending = self._encoder.encode(_PLACEHOLDER.split(template)[-1])
        encoded = []
        for index, (query, document) in enumerate(pairs):
            kept = self._first_tokens(document, max_document_tokens) if max_document_tokens else document
            given = {"instruction": instruction, "query": query, "document": kept}
            starts = {name: self._start_of(text, fit.max_tokens) for name, text in given.items()}
            guarded = self._guard.copy(starts, unlimited)
            pieces = _PLACEHOLDER.split(template)
            pieces[1::2] = [guarded[name] for name in pieces[1::2]]
            ids = self._encoder.encode_guarded("".join(pieces), is_start=True)
            fit.check(len(ids), index, starts == given)
            is_cut = len(ids) > fit.max_tokens or kept != document
            if len(ids) > fit.max_tokens:
                ids = ids[: fit.beside(len(ending))] + ending
            encoded.append(Encoded(ids, PooledText(len(ids), len(ids), 0), is_cut))
        return encoded

    def _tokenized(self, texts: Sequence[str], fit: Fit) -> list[tuple[list[int], bool]]:
        """Each text's own ids, and whether they are those of all of it."""
        starts = [self._start_of(text, fit.max_tokens) for text in texts]
        ids = []
        for group in _groups([start.lower() for start in starts] if self._pooling.lowercases else starts):
            ids += [each.ids for each in self._backend.encode_batch_fast(group, add_special_tokens=False)]
        return [(own, start is text) for own, start, text in zip(ids, starts, texts, strict=True)]

    def _start_of(self, text: str, max_tokens: int) -> str:
        """All of it, or so much that what lies beyond cannot matter."""
        size = _LONG_CHARACTERS
        while size < len(text):
            if len(self._encoder.encode(text[:size], is_start=True)) > 2 * max_tokens:
                return text[:size]
            size *= 4
        return text

    def _first_tokens(self, text: str, count: int) -> str:
        start = self._start_of(text, count)
        offsets = self._backend.encode_batch([start], add_special_tokens=False)[0].offsets
        return text[: offsets[count][0]] if len(offsets) > count else text

    @cached_property
    def _encoder(self) -> TextEncoder:
        if self._backend is None:
            raise RequestError("The model's folder has no tokenizer, so an input must be token ids.", "input")
        return TextEncoder(self._backend)

    @cached_property
    def _guard(self) -> Guard:
        return Guard(self._encoder.markers, ())

    @cached_property
    def _pair_frame(self) -> _PairFrame:
        _ = self._encoder  # which refuses if there is no tokenizer
        probe = self._backend.encode("a", "a")
        first, second = ([at for at, own in enumerate(probe.sequence_ids) if own == text] for text in (0, 1))
        ids = probe.ids
        between = ids[first[-1] + 1 : second[0]]
        return _PairFrame(ids[: first[0]], between, ids[second[-1] + 1 :], probe.type_ids[second[0]] == 1)


def _given_ids(given: Any, index: int, fit: Fit) -> Encoded:
    ids = given.tolist() if hasattr(given, "tolist") else given
    is_list = isinstance(ids, list | tuple)
    if not is_list or not all(issubclass(kind, Integral) and kind is not bool for kind in set(map(type, ids))):
        raise RequestError(f"{fit.param}[{index}] must be a string or a list of token ids, not {ids!r:.60}.", fit.param)
    if ids and not 0 <= min(ids) <= max(ids) < fit.vocab_size:
        stray = min(ids) if min(ids) < 0 else max(ids)
        raise RequestError(
            f"{fit.param}[{index}] has token id {stray!r:.30}, and this model's run from "
            f"0 to {fit.vocab_size - 1}. If the client tokenizes for OpenAI's models, make it send text "
            "(in LangChain, check_embedding_ctx_length=False).",
            fit.param,
        )
    fit.check(len(ids), index)
    kept = list(map(int, ids[: fit.max_tokens]))
    return Encoded(kept, PooledText(len(kept), len(kept), 0), is_cut=len(kept) < len(ids))


def _groups(texts: Sequence[str]) -> Iterator[list[str]]:
    group: list[str] = []
    size = 0
    for text in texts:
        if group and size + len(text) > _GROUP_CHARACTERS:
            yield group
            group, size = [], 0
        group.append(text)
        size += len(text)
    yield group


def _longest_first(first: int, second: int, limit: int) -> tuple[int, int]:
    """The lengths of two texts once the longer has been cut, and then both, as `tokenizers` does it."""
    shorter = min(first, second, limit // 2)
    longer = min(max(first, second), limit - shorter)
    return (longer, shorter) if first > second else (shorter, longer)
