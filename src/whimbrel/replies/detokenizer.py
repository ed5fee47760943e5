"""Tokens to whole characters."""

import codecs
from collections.abc import Sequence, Set

from whimbrel.replies.vocabulary import Vocabulary


class Detokenizer:
    """Holds the bytes of a character until it is whole. One that the last token leaves unfinished is never shown."""

    def __init__(self, vocabulary: Vocabulary, skip_special_tokens: bool, kept_ids: Set[int] = frozenset()) -> None:
        self._vocabulary = vocabulary
        self._skipped_ids = vocabulary.special_ids if skip_special_tokens else frozenset()
        if kept_ids:
            self._skipped_ids -= kept_ids
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token_id: int) -> str:
        return "" if token_id in self._skipped_ids else self._utf8.decode(self._vocabulary.spell(token_id))


def locate_tokens(vocabulary: Vocabulary, token_ids: Sequence[int], text: str | None) -> tuple[str, list[int]]:
    """A prompt's text (spelled from its tokens if it is None), and where in that text each token starts."""
    detokenizer = Detokenizer(vocabulary, skip_special_tokens=False)
    parts = [detokenizer.push(token_id) for token_id in token_ids]
    text = "".join(parts) if text is None else text
    offsets, offset = [], 0
    for part in parts:
        offsets.append(offset)
        # What the tokenizer added (a BOS, a leading space) is not in the text, and has no width.
        offset += next((len(form) for form in (part, part.removeprefix(" ")) if text.startswith(form, offset)), 0)
    return text, offsets
