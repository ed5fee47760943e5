"""The vocabularies of text encoders: WordPiece and Unigram, and the tokens around a text or a pair."""

import base64
from typing import TYPE_CHECKING, Any

import numpy as np

from whimbrel.core.errors import StartupError

if TYPE_CHECKING:
    from whimbrel.checkpoints.gguf.tokenizer import GgufVocabulary

ENCODER_ARCHITECTURES = ("bert", "nomic-bert", "modern-bert")
_SPACE = "\u2581"


def as_wordpiece(token: str, is_control: bool) -> str:
    """The converter marks the start of a word, where WordPiece marks what goes on with one."""
    if is_control or (token.startswith("[") and token.endswith("]")):
        return token
    return token[1:] if token.startswith(_SPACE) else f"##{token}"


def wordpiece(vocabulary: "GgufVocabulary", ids: dict[str, int]) -> dict[str, Any]:
    keys = vocabulary.keys
    # Older files do not say whether text is lowered, but their vocabulary shows it.
    has_capitals = any(token.isascii() and token.isalpha() and not token.islower() for token in ids)
    lowercase = keys.flag("normalizer.lowercase", not has_capitals)
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": keys.flag("normalizer.strip_accents", lowercase),
            "lowercase": lowercase,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "vocab": ids,
            "unk_token": _added_token(vocabulary, ("unknown_token_id",), "[UNK]"),
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def unigram(vocabulary: "GgufVocabulary", ids: dict[str, int]) -> dict[str, Any]:
    keys = vocabulary.keys
    scores = keys.numbers("scores", vocabulary.size)
    if not np.isfinite(scores).all():
        raise keys.wrong("scores", "finite numbers")
    normalizer = None
    if "precompiled_charsmap" in keys:
        table = base64.b64encode(keys.numbers("precompiled_charsmap").tobytes()).decode()
        normalizer = {"type": "Precompiled", "precompiled_charsmap": table}
    scheme = "always" if keys.flag("add_space_prefix", True) else "never"
    spaces = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": True}
    return {
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]},
        "model": {
            "type": "Unigram",
            "vocab": list(zip(ids, scores.tolist(), strict=False)),
            "unk_id": vocabulary.added_ids[_added_token(vocabulary, ("unknown_token_id",), "<unk>")],
        },
        "decoder": spaces,
    }


def encoder_wrapping(vocabulary: "GgufVocabulary") -> dict[str, Any]:
    """[CLS] A [SEP] B [SEP], or as RoBERTa has it, <s> A </s></s> B </s>."""
    first = _added_token(vocabulary, ("cls_token_id", "bos_token_id"), "[CLS]", "<s>")
    last = _added_token(vocabulary, ("seperator_token_id", "eos_token_id"), "[SEP]", "</s>")  # the key is spelt so
    tokens = {"cls": [first, vocabulary.added_ids[first]], "sep": [last, vocabulary.added_ids[last]]}
    if last == "</s>":
        return {"type": "RobertaProcessing", "trim_offsets": False, "add_prefix_space": False} | tokens
    return {"type": "BertProcessing"} | tokens


def _added_token(vocabulary: "GgufVocabulary", keys: tuple[str, ...], *usual: str) -> str:
    """The first of its usual spellings that the vocabulary has, or else the one that a key names."""
    by_id = {id_: token for token, id_ in vocabulary.added_ids.items()}
    for token in (*usual, *(by_id.get(vocabulary.named_id(key) or 0) for key in keys if key in vocabulary.keys)):
        if token in vocabulary.added_ids:
            return token
    raise StartupError(f"The vocabulary in {vocabulary.keys.path} lacks {usual[0]}; convert the model again.")
