"""The bytes that each token stands for."""

import re
from typing import Any

from whimbrel.core.content_tags import is_content_tag
from whimbrel.replies.grammar.lark import Part, Phrase

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible byte as itself, and the others as the characters from 256 up."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + place): byte for place, byte in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


class Vocabulary:
    """Spells tokens one by one, as they read in the middle of a text, so that a reply is the sum of its tokens."""

    def __init__(self, backend: Any) -> None:
        """`backend` is a `tokenizers.Tokenizer`, or None for a checkpoint without one, whose tokens have no text."""
        self._backend = backend
        self._decoder = backend.decoder if backend else None
        added = backend.get_added_tokens_decoder() if backend else {}
        special = {token_id: token.content for token_id, token in added.items() if token.special}
        self.special_ids = frozenset(token_id for token_id, text in special.items() if not is_content_tag(text))
        self._spellings = {token_id: text.encode() for token_id, text in special.items()}
        self._added_ids = frozenset(added)
        self._added_ids_by_text = {token.content: token_id for token_id, token in added.items()}
        self._is_byte_level = self._decode_piece("\u0120\u010a") == " \n"
        self._has_byte_tokens = self._decode_piece("<0x41>") == "A"

    def spell(self, token_id: int) -> bytes:
        """Empty for the ids by which a model pads its vocabulary past the tokenizer's."""
        if (spelling := self._spellings.get(token_id)) is None:
            spelling = self._spellings[token_id] = self._look_up(token_id)
        return spelling

    def name(self, token_id: int) -> str:
        """A label for logprobs. Parts of characters get labels of their own, since replies use them as keys."""
        spelling = self.spell(token_id)
        try:
            return spelling.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def phrase(self, text: str) -> Phrase:
        tokens = [token for token in self._added_ids_by_text if token in text and len(token.strip()) > 1]
        longest_first = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))
        pieces = re.split(f"({longest_first})", text) if tokens else [text]
        ids = {token: self._added_ids_by_text[token] for token in tokens}
        return Phrase(tuple(Part(piece, ids.get(piece)) for piece in pieces if piece))

    def _look_up(self, token_id: int) -> bytes:
        piece = self._backend.id_to_token(token_id) if self._backend else None
        if piece is None:
            return b""
        if self._is_byte_level:
            is_plain = token_id in self._added_ids or not _ALPHABET.keys() >= set(piece)
            return piece.encode() if is_plain else bytes(_ALPHABET[character] for character in piece)
        if self._has_byte_tokens and (match := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(match[1])
        return self._decode_piece(piece).encode()

    def _decode_piece(self, piece: str) -> str:
        # Behind another token, because decoders strip the space that starts a text.
        return self._decoder.decode(["a", piece])[1:] if self._decoder else f" {piece}"
