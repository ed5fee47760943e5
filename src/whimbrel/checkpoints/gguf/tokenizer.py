"""A GGUF's vocabulary, as the tokenizer.json that it was made from, and its stop tokens and chat templates."""

import json
from collections.abc import Callable
from enum import IntEnum
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from whimbrel.checkpoints.gguf import encoder_tokenizers
from whimbrel.checkpoints.gguf.metadata import Array, Metadata
from whimbrel.checkpoints.gguf.reader import read_gguf
from whimbrel.checkpoints.gguf.splitting import SPLITTING_RULES
from whimbrel.checkpoints.tokenizer.folder import TokenizerSource
from whimbrel.core.errors import StartupError
from whimbrel.system.cache_folder import disk_cached

_VERSION = 1  # of what `_tokenizer_json` keeps on disk: raise it when that changes
_MAX_PIECE_CHARACTERS = 256  # deriving merges takes the square of a token's length; SentencePiece's default is 16
_MAX_ADDED_CHARACTERS = 2**22  # the automaton that finds them takes many times their size
_MAX_TEMPLATE_CHARACTERS = 2**20
_SPACE = "\u2581"
_ADVICE = "give the original model's tokenizer with --tokenizer"

# A file has room for few stop tokens, so the others of a generation_config.json are known only by their text.
_STOP_TOKENS = (
    *("</s>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>"),
    *("<end_of_utterance>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>"),
    *("<|end|>", "<|return|>", "<|call|>"),
)
# Beside the second of a pair, the first is no stop: Harmony's answer follows <|end|>, and Gemma's </s> is HTML.
_NO_STOP_BESIDE = {"<|end|>": "<|return|>", "</s>": "<eos>"}
_SPECIAL_TOKEN_KEYS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
}


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class GgufVocabulary:
    def __init__(self, metadata: Metadata) -> None:
        self.metadata = metadata
        self.keys = metadata / "tokenizer.ggml"

    @property
    def exists(self) -> bool:
        return "tokens" in self.keys

    @property
    def size(self) -> int:
        array = self.metadata.values.get(f"{self.keys.prefix}tokens")
        return array.length if isinstance(array, Array) else 0

    def read_tokens(self) -> list[str]:
        tokens = self.keys.strings("tokens") if self.exists else []
        if self.keys.text("model", "") == "bert":
            return list(map(encoder_tokenizers.as_wordpiece, tokens, self.types == TokenType.CONTROL))
        return tokens

    @property
    def is_of_encoder(self) -> bool:
        return self.metadata.text("general.architecture", "") in encoder_tokenizers.ENCODER_ARCHITECTURES

    @property
    def strips_after_markers(self) -> bool:
        """Phi-3's special tokens take the white space that follows them, which a file has no key for."""
        return self.metadata.text("general.architecture", "") == "phi3" and self.keys.text("model", "") == "llama"

    @cached_property
    def types(self) -> np.ndarray:
        if "token_type" not in self.keys:
            return np.full(self.size, TokenType.NORMAL)
        return self.keys.numbers("token_type", self.size)

    @cached_property
    def added_ids(self) -> dict[str, int]:
        """The tokens that are found in a text before it is split."""
        is_added = np.isin(self.types, (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED))
        ids = {*np.flatnonzero(is_added).tolist(), *map(self.named_id, _SPECIAL_TOKEN_KEYS.values())}
        tokens = self.read_tokens()
        added_ids = sorted(id_ for id_ in ids if id_ is not None and tokens[id_])
        if sum(len(tokens[id_]) for id_ in added_ids) > _MAX_ADDED_CHARACTERS:
            raise StartupError(
                f"The special tokens in {self.keys.path} have over {_MAX_ADDED_CHARACTERS:,} characters."
            )
        return {tokens[id_]: id_ for id_ in added_ids}

    def named_id(self, key: str) -> int | None:
        """Converters write a number out of range for a token that the model does not have."""
        if key not in self.keys:
            return None
        id_ = self.keys.integer(key, lowest=-1, highest=2**32)
        return id_ if 0 <= id_ < self.size else None

    def special_tokens(self) -> dict[str, str]:
        """bos_token and the like."""
        ids = {name: self.named_id(key) for name, key in _SPECIAL_TOKEN_KEYS.items()}
        added = {id_: token for token, id_ in self.added_ids.items()}
        return {name: added[id_] for name, id_ in ids.items() if id_ in added}

    def stop_ids(self) -> list[int]:
        ids = [self.named_id(key) for key in ("eos_token_id", "eot_token_id", "eom_token_id")]
        if "eos_token_ids" in self.keys:  # Ollama's
            ids += [id_ for id_ in self.keys.numbers("eos_token_ids")[:256].tolist() if isinstance(id_, int)]
        known = self.added_ids
        ids += [known.get(token) for token in _STOP_TOKENS if _NO_STOP_BESIDE.get(token) not in known]
        return [id_ for id_ in dict.fromkeys(ids) if id_ is not None]

    def suppressed_ids(self) -> list[int]:
        if "suppress_tokens" not in self.keys:
            return []
        ids = self.keys.numbers("suppress_tokens")
        if ids.dtype.kind not in "iu":
            raise self.keys.wrong("suppress_tokens", "token ids")
        return np.unique(ids[(ids >= 0) & (ids < self.size)]).tolist()

    def chat_templates(self) -> list[dict[str, str]]:
        """In the form that tokenizer_config.json has for several."""
        keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
        sources = {name: self.metadata.text(key, "") for name, key in keys.items()}
        if max(map(len, sources.values())) > _MAX_TEMPLATE_CHARACTERS:
            raise StartupError(f"A chat template in {self.keys.path} has over {_MAX_TEMPLATE_CHARACTERS:,} characters.")
        return [{"name": name, "template": source} for name, source in sources.items() if source]

    def source(self) -> TokenizerSource:
        return TokenizerSource(self._tokenizer_json(), self.special_tokens(), self.added_ids)

    def _tokenizer_json(self) -> bytes:
        digest = xxhash.xxh3_128(repr((SPLITTING_RULES, self.is_of_encoder, self.strips_after_markers)).encode())
        for key, value in self.metadata.values.items():
            if key.startswith(self.keys.prefix):
                digest.update(f"{key} {value!r}".encode())
                if isinstance(value, Array):
                    digest.update(self.metadata.stored_bytes(value))
        return disk_cached(f"gguf tokenizer {_VERSION} {digest.hexdigest()}", self._build)

    def _build(self) -> bytes:
        kind = self.keys.text("model")
        if kind not in _PIPELINES:
            raise StartupError(f"{self.metadata.path} has a tokenizer of the unknown kind {kind!r:.80}; {_ADVICE}.")
        special_ids = set(map(self.named_id, _SPECIAL_TOKEN_KEYS.values()))
        if kind == "gemma4":  # its special tokens for tools and thinking are typed so that llama.cpp shows them
            special_ids |= set(self.added_ids.values())
        special_ids |= set(np.flatnonzero(np.isin(self.types, (TokenType.UNKNOWN, TokenType.CONTROL))).tolist())
        added_tokens = [
            {"id": id_, "content": token, "special": id_ in special_ids}
            | dict.fromkeys(("single_word", "lstrip", "normalized"), False)
            | {"rstrip": self.strips_after_markers and token not in ("<unk>", "<s>", "<|endoftext|>")}
            for token, id_ in self.added_ids.items()
        ]
        pipeline = _PIPELINES[kind](self)
        if self.is_of_encoder:
            pipeline["post_processor"] = encoder_tokenizers.encoder_wrapping(self)
        return json.dumps({"version": "1.0", "added_tokens": added_tokens} | pipeline).encode()


def read_vocabulary(path: Path) -> GgufVocabulary:
    return _vocabulary_of(read_gguf(path).metadata)


@lru_cache(maxsize=1)  # a start asks several times
def _vocabulary_of(metadata: Metadata) -> GgufVocabulary:
    return GgufVocabulary(metadata)


def _byte_level(vocabulary: GgufVocabulary) -> dict[str, Any]:
    keys = vocabulary.keys
    name = keys.text("pre", "default")
    if name not in SPLITTING_RULES:
        fault = (
            "does not say how text is split" if name == "default" else f"splits text by the unknown rule {name!r:.80}"
        )
        raise StartupError(f"The tokenizer in {keys.path} {fault} (tokenizer.ggml.pre); {_ADVICE}.")
    rule = SPLITTING_RULES[name]
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in rule.patterns
    ]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    ids = _ids_by_token(vocabulary)
    has_only_bytes = len(ids) <= 256 + len(vocabulary.added_ids)
    merges = [] if has_only_bytes and "merges" not in keys else _merges(keys, ids)
    return {
        "normalizer": {"type": "NFC"} if keys.flag("normalizer.nfc", rule.nfc) else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": rule.ignore_merges},
        "post_processor": _wrapping(vocabulary, keys.flag("add_bos_token", rule.adds_bos)),
        "decoder": to_bytes,
    }


def _sentencepiece(vocabulary: GgufVocabulary) -> dict[str, Any]:
    keys, ids = vocabulary.keys, _ids_by_token(vocabulary)
    merges = _merges_by_score(vocabulary, ids)
    pipeline = _with_byte_fallback(vocabulary, ids, merges, keys.flag("add_space_prefix", True))
    return pipeline | {"post_processor": _wrapping(vocabulary, keys.flag("add_bos_token", True))}


def _gemma4(vocabulary: GgufVocabulary) -> dict[str, Any]:
    ids = _ids_by_token(vocabulary)
    pipeline = _with_byte_fallback(vocabulary, ids, _merges(vocabulary.keys, ids), adds_space=False)
    return pipeline | {"post_processor": _wrapping(vocabulary, adds_bos=True)}  # early files wrongly say no


_PIPELINES: dict[str, Callable[[GgufVocabulary], dict[str, Any]]] = {
    "gpt2": _byte_level,
    "llama": _sentencepiece,
    "gemma4": _gemma4,
    "bert": lambda vocabulary: encoder_tokenizers.wordpiece(vocabulary, _ids_by_token(vocabulary)),
    "t5": lambda vocabulary: encoder_tokenizers.unigram(vocabulary, _ids_by_token(vocabulary)),
}


def _ids_by_token(vocabulary: GgufVocabulary) -> dict[str, int]:
    """Without the fillers at the end, by which a converter pads the vocabulary to the model's."""
    used = np.flatnonzero(vocabulary.types != TokenType.UNUSED)
    num_tokens = max([*used[-1:].tolist(), *vocabulary.added_ids.values()], default=-1) + 1
    tokens = [token or f"[EMPTY_{id_}]" for id_, token in enumerate(vocabulary.read_tokens()[:num_tokens])]
    ids = {token: id_ for id_, token in enumerate(tokens)}
    if len(ids) < num_tokens:
        twice = next(token for id_, token in enumerate(tokens) if ids[token] != id_)
        raise StartupError(f"The vocabulary in {vocabulary.keys.path} has {twice!r:.80} twice; {_ADVICE}.")
    return ids


def _merges(keys: Metadata, ids: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for merge in keys.strings("merges"):
        gap = merge.find(" ", 1)
        left, right = merge[:gap], merge[gap + 1 :]
        if gap < 0 or left not in ids or right not in ids or left + right not in ids:
            raise StartupError(f"The merge {merge!r:.80} in {keys.path} does not fit its vocabulary; {_ADVICE}.")
        merges.append((left, right))
    return merges


def _merges_by_score(vocabulary: GgufVocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours whose union scores highest, and of equals the leftmost."""
    keys, tokens, num_tokens = vocabulary.keys, vocabulary.read_tokens(), vocabulary.size
    scores = keys.numbers("scores", num_tokens) if "scores" in keys else np.zeros(num_tokens)
    normal_ids = np.flatnonzero(vocabulary.types == TokenType.NORMAL)
    if len(np.unique(scores[normal_ids])) <= 1:  # converted from a tokenizer.json, whose ids are in the order of merit
        scores = -np.arange(num_tokens)
    ranked = []
    for id_, score in zip(normal_ids.tolist(), scores[normal_ids].tolist(), strict=True):
        token = tokens[id_]
        if len(token) > _MAX_PIECE_CHARACTERS:
            raise StartupError(f"Token {id_} in {keys.path} has over {_MAX_PIECE_CHARACTERS} characters; {_ADVICE}.")
        for cut in range(1, len(token)):
            left, right = token[:cut], token[cut:]
            if left in ids and right in ids:
                ranked.append((-score, -len(left), -len(right), left, right))  # a long left has grown from the left
        if len(ranked) > 16 * num_tokens + 2**16:
            raise StartupError(f"The vocabulary in {keys.path} implies over 16 merges a token; {_ADVICE}.")
    return [(left, right) for *_, left, right in sorted(ranked)]


def _with_byte_fallback(
    vocabulary: GgufVocabulary, ids: dict[str, int], merges: list[tuple[str, str]], adds_space: bool
) -> dict[str, Any]:
    normalizers: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if adds_space:
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    model = {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": True, "fuse_unk": True}
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": model | {"unk_token": vocabulary.special_tokens().get("unk_token")},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _wrapping(vocabulary: GgufVocabulary, adds_bos: bool) -> dict[str, Any]:
    """The post-processor that puts BOS before a text and EOS after it, where the file asks for them."""
    named = vocabulary.special_tokens()
    before = [named["bos_token"]] if adds_bos and named.get("bos_token") else []
    after = [named["eos_token"]] if vocabulary.keys.flag("add_eos_token", False) and named.get("eos_token") else []

    def wrapped(sequence: str) -> list[dict[str, Any]]:
        start, end = ([{"SpecialToken": {"id": token, "type_id": 0}} for token in side] for side in (before, after))
        return [*start, {"Sequence": {"id": sequence, "type_id": 0}}, *end]

    return {
        "type": "TemplateProcessing",
        "single": wrapped("A"),
        "pair": wrapped("A") + wrapped("B"),
        "special_tokens": {
            token: {"id": token, "ids": [vocabulary.added_ids[token]], "tokens": [token]} for token in before + after
        },
    }
