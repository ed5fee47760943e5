"""Measure the text that a grammar dictates, before llguidance is asked for it.

llguidance expands all forced text at once, and cannot be interrupted: `(a{1000}){1000}` takes seconds, on the thread
that everyone's steps run on. So a second matcher, which forces nothing, goes ahead a byte at a time and can stop.
"""

from copy import copy
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MAX_FORCED_BYTES = 8192


class ByteVocabulary:
    """The model's special tokens under their own ids, and behind all its ids one token a byte: masks cost little."""

    def __init__(self, tokenizer: "LLTokenizer") -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        self.spell = tokenizer.decode_bytes
        self.first_byte_id = tokenizer.vocab_size
        special_ids = list(filter(tokenizer.is_special_token, range(tokenizer.vocab_size)))
        tokens = [b""] * tokenizer.vocab_size + [bytes([byte]) for byte in range(255)]  # 255 marks a special token
        for token_id in special_ids:
            tokens[token_id] = tokenizer.decode_bytes([token_id])
        source = _Source(
            tokens=tokens,
            special_token_ids=special_ids,
            eos_token_id=tokenizer.eos_token,
            bos_token_id=None,
            encode=self.ids_of,
        )
        self.tokenizer = LLTokenizer(TokenizerWrapper(source), eos_token=tokenizer.eos_tokens)

    def ids_of(self, text: bytes) -> list[int]:
        return [self.first_byte_id + byte for byte in text]


class _Source(SimpleNamespace):
    """What `TokenizerWrapper` takes."""

    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text)


class ForcedText:
    """Follows one answer."""

    def __init__(self, lark: str, vocabulary: ByteVocabulary, limits: "LLParserLimits") -> None:
        from llguidance import LLMatcher

        grammar = LLMatcher.grammar_from_lark(f'{lark}\n%llguidance {{"no_forcing": true}}')
        self._matcher = LLMatcher(vocabulary.tokenizer, grammar, log_level=0, limits=limits)
        self._vocabulary = vocabulary
        self._eos_token_ids = frozenset(vocabulary.tokenizer.eos_tokens)
        self._num_measured = -1  # bytes up to the next choice; negative once that is passed

    def copy(self) -> "ForcedText":
        other = copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def consume(self, token_id: int) -> None:
        if self._matcher.try_consume_tokens([token_id]):  # the grammar names this token
            self._num_measured -= 1
        else:
            spelling = self._vocabulary.spell([token_id])
            self._matcher.consume_tokens(self._vocabulary.ids_of(spelling))
            self._num_measured -= len(spelling)

    def is_too_long(self) -> bool:
        """Whether more than the limit is dictated from here on."""
        if self._num_measured >= 0:
            return False
        ahead = self._matcher
        for count in range(MAX_FORCED_BYTES + 1):
            only = self._only_token(ahead)
            if only is None:
                self._num_measured = count
                return False
            if count == 0:
                ahead = ahead.deep_copy()
            ahead.consume_token(only)
        return True

    def _only_token(self, matcher: "LLMatcher") -> int | None:
        words = np.frombuffer(matcher.compute_bitmask(), np.uint32)
        if np.count_nonzero(words) != 1:
            return None
        place = int(words.argmax())
        word = int(words[place])
        token_id = 32 * place + word.bit_length() - 1
        return token_id if word.bit_count() == 1 and token_id not in self._eos_token_ids else None
