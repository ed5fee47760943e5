"""Text to token ids, such that only the chat template can write a special token."""

import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from typing import Any

from tokenizers import AddedToken, Tokenizer

from whimbrel.core.errors import RequestError, StartupError

# Put inside a special token that a user typed, so that nothing matches it until the text is tokenized.
# Digits pass unchanged through every template filter, and nobody can type what nobody can guess.
_BREAK = str(10**23 + secrets.randbelow(9 * 10**23))
_PIECE_CHARACTERS = 2**20
# Prompts up to this many times the model's own context are built, so the engine's refusal can give an exact count.
CONTEXT_MARGIN = 4
_SURROGATE = re.compile("[\ud800-\udfff]")


def unguarded(text: str) -> str:
    return text.replace(_BREAK, "")


def check_text(text: str, param: str) -> str:
    if not text.isascii() and _SURROGATE.search(text):
        raise RequestError(f"{param} holds a lone surrogate (half of an emoji, perhaps), which is not text.", param)
    return text


class TextEncoder:
    """Safe to call from several threads."""

    def __init__(self, backend: Tokenizer) -> None:
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._added = backend.get_added_tokens_decoder()
        self._special = {token.content for token in self._added.values() if token.special}
        # Some tokenizers treat the start of a text apart; behind this token, a text is not at the start.
        self._anchor = next((t.content for t in self._added.values() if t.special and not t.rstrip), "")
        self.reserve(())

    def reserve(self, markers: Iterable[str]) -> None:
        """Guard these like special tokens. Call it before any text is encoded."""
        self._reserved = {marker for marker in self._special | set(markers) if len(marker) > 1}
        self._reserved_ids = {t.content: id_ for id_, t in self._added.items() if t.content in self._reserved}
        self._tokens = re.compile(_any_of(self._reserved_ids))
        self._whole = re.compile(_any_of(self._reserved))
        self._starts = {marker[:end] for marker in self._reserved for end in range(1, len(marker))}
        # What is left of a token without its brackets, as "|end|" of "<|end|>" and "s" of "</s>".
        self._insides = {inside for marker in self._reserved for inside in (marker[1:-1], marker[1:-1].lstrip("/"))}
        self._longest = max(map(len, self._reserved), default=0)

    def token_id(self, token: str) -> int:
        if (id_ := self._backend.token_to_id(token)) is None:
            raise StartupError(f"The tokenizer lacks {token}, which this model needs; download the checkpoint again.")
        return id_

    def guard(self, value: Any) -> Any:
        """Copy a user's text, or JSON data, so that `encode` reads all of it as plain characters."""
        if isinstance(value, dict):
            return {self.guard(key): self.guard(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.guard(item) for item in value]
        if not isinstance(value, str):
            return value
        breaks = set()
        position = 0
        while match := self._whole.search(value, position):  # matches may overlap
            breaks.add(position := match.start() + 1)
        # The start of a token at the end of a text could be completed by whatever the template puts next.
        end = len(value.rstrip())
        breaks |= {at + 1 for at in range(max(0, end - self._longest), end) if value[at:end] in self._starts}
        # Templates also put brackets around a name, such as the key of a tool's argument.
        start = len(value) - len(value.lstrip())
        for stop in range(start + 1, min(end, start + self._longest) + 1):
            if value[start:stop] in self._insides and (stop == end or not value[stop].isalnum()):
                breaks.add(stop)
        cuts = [0, *sorted(breaks), len(value)]
        return _BREAK.join(value[start:stop] for start, stop in pairwise(cuts))

    def guard_message(self, message: dict[str, Any]) -> dict[str, Any]:
        """Its role and the types of its parts are our own words, which templates compare."""
        content = [self.guard(part) | {"type": part["type"]} for part in message["content"]]
        return self.guard(message | {"content": None}) | {"role": message["role"], "content": content}

    def encode(self, text: str, *, is_start: bool = False) -> list[int]:
        """The ids of a piece of a prompt, with no BOS added."""
        lead = "" if is_start else self._anchor
        plain = unguarded(text)
        if plain == text or self._tokens.findall(plain) == self._tokens.findall(text):
            # The batch call is the one that releases the GIL.
            ids = self._backend.encode_batch_fast([lead + plain], add_special_tokens=False)[0].ids
        else:
            ids = self._encode_guarded(lead + text)
        return ids[1:] if lead else ids

    def check_length(self, text: str, context_tokens: int) -> None:
        """Refuse a text that is far too long, counting piece by piece: tokenizing it whole takes 100 times its size."""
        if len(text) <= _PIECE_CHARACTERS:
            return
        plain = unguarded(text)
        num_tokens = 0
        for start in range(0, len(plain), _PIECE_CHARACTERS):
            if num_tokens > CONTEXT_MARGIN * context_tokens:
                raise RequestError(
                    f"The prompt has {num_tokens} tokens in the first {start} of its {len(plain)} characters, "
                    f"but the model's context is {context_tokens} tokens. Shorten the prompt.",
                    "prompt",
                )
            num_tokens += len(self.encode(plain[start : start + _PIECE_CHARACTERS]))

    def decode(self, token_ids: list[int]) -> str:
        return self._backend.decode(token_ids, skip_special_tokens=False)

    @cached_property
    def wrapping(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before and after a text: BOS, mostly."""
        probe = self._backend.encode("a")
        own = [at for at, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        return probe.ids[: own[0]], probe.ids[own[-1] + 1 :]

    def _encode_guarded(self, text: str) -> list[int]:
        """Keep the reserved tokens that are whole, and read all between them as ordinary text."""
        ids: list[int] = []
        position = 0
        for match in self._tokens.finditer(text):
            token = self._added[id_ := self._reserved_ids[match[0]]]
            between = text[position : match.start()]
            ids += [*self._encode_plain(between.rstrip() if token.lstrip else between, position == 0), id_]
            position = match.end()
            while token.rstrip and text[position : position + 1].isspace():
                position += 1
        return ids + self._encode_plain(text[position:], position == 0)

    def _encode_plain(self, text: str, is_start: bool) -> list[int]:
        lead = "" if is_start else _BREAK
        ids = self._plain.encode_batch_fast([lead + unguarded(text)], add_special_tokens=False)[0].ids
        return ids[1:] if lead else ids

    @cached_property
    def _plain(self) -> Tokenizer:
        """A copy that knows no reserved token. It is made on first need, as it doubles the tokenizer's memory."""
        plain = Tokenizer.from_str(self._backend.to_str())
        plain.add_special_tokens(list(self._reserved_ids))
        plain.add_tokens([AddedToken(_BREAK, normalized=False)])
        plain.encode_special_tokens = True
        return plain


def _any_of(strings: Iterable[str]) -> str:
    """A pattern for the longest match, shaped as a trie so that thousands of tokens cost no more than a few."""
    tails: dict[str, list[str]] = {}
    for string in strings:
        tails.setdefault(string[:1], []).append(string[1:])
    branches = [head and re.escape(head) + _any_of(tails[head]) for head in sorted(tails, reverse=True)]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"
