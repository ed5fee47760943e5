"""Text to token ids, such that only the chat template can write a special token."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise

from tokenizers import AddedToken, Tokenizer

from whimbrel.core.content_tags import is_content_tag
from whimbrel.core.errors import ContextError, RequestError, StartupError
from whimbrel.prompts.guard import BREAK, any_of, unguarded

_PIECE_CHARACTERS = 2**20
# Prompts up to this many times the model's own context are built, so the engine's refusal can give an exact count.
CONTEXT_MARGIN = 4
_SURROGATE = re.compile("[\ud800-\udfff]")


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
        # Some tokenizers treat the start of a text apart; behind this token, a text is not at the start.
        self._anchor = next((t.content for t in self._added.values() if t.special and not t.rstrip), "")
        special = [token.content for token in self._added.values() if token.special]
        self.markers = {text for text in special if not is_content_tag(text)}
        self.reserve(())

    def reserve(self, markers: Iterable[str]) -> None:
        """Add to the `markers`, which a client cannot write in a chat. Call it before any chat is encoded."""
        self.markers = {marker for marker in {*self.markers, *markers} if len(marker) > 1}
        self._marker_ids = {t.content: id_ for id_, t in self._added.items() if t.content in self.markers}
        self._is_marker = frozenset(self._marker_ids.values()).__contains__
        self._tokens = re.compile(any_of(self._marker_ids))

    def tags_in(self, text: str) -> list[str]:
        """The tokens in it that were added to the vocabulary and look like markup, be they special or not."""
        return [t.content for t in self._added.values() if t.content.startswith(("<", "[")) and t.content in text]

    def token_id(self, token: str) -> int:
        if (id_ := self._backend.token_to_id(token)) is None:
            raise StartupError(f"The tokenizer lacks {token}, which this model needs; download the checkpoint again.")
        return id_

    def encode(self, text: str, *, is_start: bool = False) -> list[int]:
        """The ids of a piece of a prompt, with no BOS added."""
        lead = "" if is_start else self._anchor
        # The batch call is the one that releases the GIL.
        ids = self._backend.encode_batch_fast([lead + text], add_special_tokens=False)[0].ids
        return ids[1:] if lead else ids

    def encode_guarded(self, text: str, *, is_start: bool = False) -> list[int]:
        """For a rendered chat: only a marker that stands in the text, unbroken, becomes its token."""
        plain, written = unguarded(text), self._tokens.findall(text)
        if plain == text or self._tokens.findall(plain) == written:
            ids = self.encode(plain, is_start=is_start)
            # A normaliser can make a marker of other characters, and so can the merges.
            if Counter(filter(self._is_marker, ids)) <= Counter(map(self._marker_ids.get, written)):
                return ids
        return self._encode_apart(text, is_start)

    def check_length(self, text: str, context_tokens: int) -> None:
        """Refuse a text that is far too long, counting piece by piece: tokenizing it whole takes 100 times its size."""
        if len(text) <= _PIECE_CHARACTERS:
            return
        plain = unguarded(text)
        num_tokens = 0
        for start in range(0, len(plain), _PIECE_CHARACTERS):
            if num_tokens > CONTEXT_MARGIN * context_tokens:
                raise ContextError(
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

    def _encode_apart(self, text: str, is_start: bool) -> list[int]:
        """Keep the markers that are whole, and read all between them as ordinary text."""
        ids: list[int] = []
        position = 0
        for match in self._tokens.finditer(text):
            token = self._added[id_ := self._marker_ids[match[0]]]
            between = text[position : match.start()]
            ids += [*self._encode_plain(between.rstrip() if token.lstrip else between, is_start and not ids), id_]
            position = match.end()
            while token.rstrip and text[position : position + 1].isspace():
                position += 1
        return ids + self._encode_plain(text[position:], is_start and not ids)

    def _encode_plain(self, text: str, is_start: bool) -> list[int]:
        """In `_plain` a break is a token: it parts the text, and is then left out."""
        text = ("" if is_start else BREAK) + unguarded(text)
        ids = self._plain.encode_batch_fast([text], add_special_tokens=False)[0].ids
        if any(map(self._is_marker, ids)):  # the merges lead to one, so it is spelled a character at a time
            spans = self._plain.encode_batch([text], add_special_tokens=False)[0].offsets
            spelled = (span for id_, span in zip(ids, spans, strict=True) if self._is_marker(id_))
            cuts = sorted({0, len(text), *(at for start, end in spelled for at in range(start, end + 1))})
            text = BREAK.join(text[start:end] for start, end in pairwise(cuts))
            ids = self._plain.encode_batch_fast([text], add_special_tokens=False)[0].ids
        break_id = self._plain.token_to_id(BREAK)
        return [id_ for id_ in ids if id_ != break_id]

    @cached_property
    def _plain(self) -> Tokenizer:
        """A copy that knows no marker. It is made on first need, as it doubles the tokenizer's memory."""
        source = self._backend.to_str()
        if tags := {t.content for t in self._added.values() if is_content_tag(t.content)} - self.markers:
            parsed = json.loads(source)
            for token in parsed["added_tokens"]:
                token["special"] = token["special"] and token["content"] not in tags
            source = json.dumps(parsed)
        plain = Tokenizer.from_str(source)
        plain.add_special_tokens(list(self._marker_ids))
        plain.add_tokens([AddedToken(BREAK, normalized=False)])
        plain.encode_special_tokens = True
        return plain
