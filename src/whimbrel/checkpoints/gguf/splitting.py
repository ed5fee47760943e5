"""How byte-level BPE vocabularies split a text before merging. A GGUF only names its rule, in tokenizer.ggml.pre."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class SplittingRule:
    patterns: tuple[str, ...]  # applied in turn; each match becomes a piece, and so does the text between matches
    ignore_merges: bool = False  # a piece that is in the vocabulary is taken whole
    adds_bos: bool = False  # unless the file says otherwise
    nfc: bool = False  # likewise


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _words_by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_GPT2 = SplittingRule((_GPT2_WORDS,))
_DIGITS_THEN_GPT2 = SplittingRule((_DIGIT, _GPT2_WORDS))
_CL100K = SplittingRule((_words(_THREE_DIGITS),))
_O200K = SplittingRule((_words_by_case(_THREE_DIGITS, f"{_CONTRACTION}?"),))
_DEEPSEEK_CODER = SplittingRule(
    (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _DIGIT)
)
_DEEPSEEK_V3 = SplittingRule(
    (
        _THREE_DIGITS,
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
    )
)

_RULES = {
    "gpt-2 phi-2 roberta-bpe granite-docling": _GPT2,
    "mpt olmo modern-bert": replace(_GPT2, nfc=True),
    "smollm starcoder refact": _DIGITS_THEN_GPT2,
    "command-r": replace(_DIGITS_THEN_GPT2, nfc=True),
    "dbrx smaug-bpe": _CL100K,
    "glm4 glm5": replace(_CL100K, ignore_merges=True),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2": replace(_CL100K, ignore_merges=True, adds_bos=True),
    "qwen2 deepseek-r1-qwen": SplittingRule((_words(_DIGIT),), nfc=True),
    "qwen35": SplittingRule((_words(_DIGIT, r"\p{L}\p{M}"),), nfc=True),
    "gpt-4o llama4": replace(_O200K, ignore_merges=True),
    "minimax-m2": replace(_O200K, nfc=True),
    "tekken pixtral": SplittingRule((_words_by_case(_DIGIT),), ignore_merges=True, adds_bos=True),
    "deepseek-coder": _DEEPSEEK_CODER,
    "deepseek-v3 hunyuan-dense": _DEEPSEEK_V3,
}
SPLITTING_RULES = {name: rule for names, rule in _RULES.items() for name in names.split()}
