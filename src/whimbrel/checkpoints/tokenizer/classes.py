"""The tokenizer classes of transformers that split text by rules of their own, whatever tokenizer.json says."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

Values: TypeAlias = dict[str, Any]

_SPACE = "▁"
_END = "<|endoftext|>"
_QWEN2_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Combining marks count as letters.
_QWEN35_SPLIT = _QWEN2_SPLIT.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True}
_PIECE_DECODERS = [
    {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]

# For these types the class that a checkpoint names is often wrong, and transformers passes over it.
_CLASS_OF_TYPE = {"qwen2": "Qwen2Tokenizer", "smolvlm": None, "minicpmv": None}
_CLASS_OF_TYPE |= dict.fromkeys(("mistral", "ministral", "ministral3", "mistral3", "mixtral", "phi3", "glm4_moe_lite"))
_CLASS_OF_TYPE |= dict.fromkeys(("granite", "granitemoe", "granitemoeshared", "granitemoehybrid"))
_USUAL_CLASSES = {"gpt2": "GPT2Tokenizer"} | dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer")
_ENCODER_CLASSES = {"bert": "BertTokenizer", "roberta": "RobertaTokenizer", "xlm-roberta": "XLMRobertaTokenizer"}

_CLASS_OF_TYPE |= dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer")


class TokenizerClass(NamedTuple):
    is_byte_level: bool
    special_tokens: dict[str, str]  # its defaults
    pipeline: Callable[[Values], Values]  # from tokenizer_config.json to parts of a tokenizer.json
    resets_special_tokens: bool = False  # so that none takes the spaces beside it
    has_merges: bool = True


def class_name_for(config: Values, values: Values) -> str | None:
    """`config` is config.json and `values` is tokenizer_config.json."""
    model_type = str(config.get("model_type"))
    if model_type in _CLASS_OF_TYPE:
        return _CLASS_OF_TYPE[model_type]
    if name := values.get("tokenizer_class") or config.get("tokenizer_class"):
        return str(name).removesuffix("Fast")
    if model_type in _USUAL_CLASSES:
        return _USUAL_CLASSES[model_type]
    if model_type == "qwen3_5_text":
        return "Qwen3_5Tokenizer"
    if model_type in _ENCODER_CLASSES:
        return _ENCODER_CLASSES[model_type]
    return "Qwen2Tokenizer" if model_type.startswith(("qwen2", "qwen3")) else None


def class_named(name: str | None, pre_tokenizer: Any, decoder: Any) -> TokenizerClass | None:
    """None to take the file as it stands, as with DeepSeek's, which has byte-level tokens and names Llama's class."""
    kind = _CLASSES.get(name or "")
    is_byte_level = '"ByteLevel"' in json.dumps([pre_tokenizer, decoder])
    return kind if kind and kind.is_byte_level == is_byte_level else None


def _gpt2(values: Values) -> Values:
    return {
        "model": {},
        "normalizer": None,
        "pre_tokenizer": _BYTE_LEVEL | {"add_prefix_space": bool(values.get("add_prefix_space"))},
        "decoder": _BYTE_LEVEL,
    }


def _qwen2(values: Values, pattern: str = _QWEN2_SPLIT) -> Values:
    parts = _gpt2(values)
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    steps = [split, parts["pre_tokenizer"] | {"use_regex": False}]
    return parts | {"normalizer": {"type": "NFC"}, "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}


def _llama(values: Values) -> Values:
    adds_space = values.get("add_prefix_space") is not False
    scheme = "never" if not adds_space else "always" if values.get("legacy") else "first"
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if adds_space else []
    return {
        "model": {"fuse_unk": True, "byte_fallback": True},
        "normalizer": None,
        "pre_tokenizer": {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": False},
        "decoder": {"type": "Sequence", "decoders": _PIECE_DECODERS + strip},
    }


def _gemma(values: Values) -> Values:
    split = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
    return {
        "model": {"fuse_unk": True, "byte_fallback": True, "unk_token": values.get("unk_token")},
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
        "pre_tokenizer": split,
        "decoder": {"type": "Sequence", "decoders": _PIECE_DECODERS},
    }


def _bert(values: Values) -> Values:
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": values.get("tokenize_chinese_chars") is not False,
        "strip_accents": values.get("strip_accents"),
        "lowercase": values.get("do_lower_case") is not False,
    }
    return {"normalizer": normalizer, "pre_tokenizer": {"type": "BertPreTokenizer"}}


def _xlm_roberta(values: Values) -> Values:
    scheme = "never" if values.get("add_prefix_space") is False else "always"
    steps = [{"type": "WhitespaceSplit"}, {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme}]
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}


_CLASSES = {
    "BertTokenizer": TokenizerClass(False, {}, _bert, has_merges=False),
    "XLMRobertaTokenizer": TokenizerClass(False, {}, _xlm_roberta, has_merges=False),
    "GPT2Tokenizer": TokenizerClass(True, {"bos_token": _END, "eos_token": _END, "unk_token": _END}, _gpt2),
    "Qwen2Tokenizer": TokenizerClass(True, {"eos_token": _END, "unk_token": _END, "pad_token": _END}, _qwen2, True),
    "Qwen3_5Tokenizer": TokenizerClass(
        True, {"eos_token": _END, "unk_token": _END, "pad_token": _END}, partial(_qwen2, pattern=_QWEN35_SPLIT)
    ),
    "LlamaTokenizer": TokenizerClass(False, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}, _llama),
    "GemmaTokenizer": TokenizerClass(
        False, {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}, _gemma
    ),
}
