"""The tokenizer that is built from a file gives the ids of the one that the file was made from."""

import io
import json
import unicodedata
from pathlib import Path
from random import Random

import pytest
import sentencepiece
from tokenizers import Tokenizer

from tests.gguf.files import prefixed, vocabulary_keys, write_gguf
from tests.gguf.llama_cpp import SOURCE, needs_source
from tests.gguf.tiny import write_smallest
from tests.prompts.factories import byte_tokenizer, chat, user, write_folder
from whimbrel.checkpoints.checkpoint import open_checkpoint
from whimbrel.checkpoints.gguf.splitting import SPLITTING_RULES
from whimbrel.checkpoints.gguf.tokenizer import read_vocabulary
from whimbrel.core.errors import StartupError
from whimbrel.prompts.builder import PromptBuilder
from whimbrel.prompts.settings import PromptSettings

PIECES = [*" \n\t", "  ", "\r\n", "the", "The", "ing", "'s", "'LL", "12345", "7", "...", "/", "(", "\u00e9", "e\u0301",
          "\u65e5\u672c\u8a9e", "\U0001f999", "\u0939\u093f", "self", "return", "import", "Error"]  # fmt: skip
TEXTS = ["".join(Random(seed).choices(PIECES, k=seed % 20)) for seed in range(400)]


def tokenizer_of(path):
    return Tokenizer.from_buffer(read_vocabulary(path).source().json)


def write_vocabulary(folder, keys):
    return write_gguf(folder / "vocabulary.gguf", {"general.architecture": "llama"} | keys, {})


def test_byte_level_bpe_gives_the_originals_ids(smollm2, tmp_path):
    ours = tokenizer_of(write_vocabulary(tmp_path, vocabulary_keys(smollm2, "smollm")))
    original = Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    for text in (*TEXTS, "<|im_start|>user\nHi<|im_end|>"):
        ids = ours.encode(text).ids
        assert ids == original.encode(text).ids
        assert ours.decode(ids) == original.decode(ids)


@pytest.mark.parametrize("adds_space", [True, False])
def test_sentencepiece_gives_the_originals_ids(tmp_path, adds_space):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(Path(json.decoder.__file__).read_text().splitlines() + TEXTS[:100]),
        model_writer=model,
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=adds_space,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = list(range(900))
    keys = {
        "model": "llama",
        "tokens": original.id_to_piece(ids),
        "scores": original.get_score(ids),
        "token_type": [2, 3, 3] + [6] * 256 + [1] * 641,
        "bos_token_id": 1,
        "add_space_prefix": adds_space,
    }
    ours = tokenizer_of(write_vocabulary(tmp_path, prefixed("tokenizer.ggml", keys)))
    for text in TEXTS:
        assert ours.encode(text).ids == original.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text).ids) == text


SAMPLE = "McCoy'S 12345 \u0939\u093f!/\n  \u65e5\u672cx"
SPLITS = {
    "gpt-2": "McCoy|'|S| 12345| \u0939|\u093f!/|\n | \u65e5\u672cx",
    "smollm": "McCoy|'|S| |1|2|3|4|5| \u0939|\u093f!/|\n | \u65e5\u672cx",
    "llama-bpe": "McCoy|'S| |123|45| \u0939|\u093f!/\n| | \u65e5\u672cx",
    "qwen2": "McCoy|'S| |1|2|3|4|5| \u0939|\u093f!/\n| | \u65e5\u672cx",
    "qwen35": "McCoy|'S| |1|2|3|4|5| \u0939\u093f|!/\n| | \u65e5\u672cx",
    "llama4": "Mc|Coy'S| |123|45| \u0939\u093f|!/\n| | \u65e5\u672cx",
    "tekken": "Mc|Coy|'S| |1|2|3|4|5| \u0939\u093f|!/\n| | \u65e5\u672cx",
    "deepseek-v3": "McCoy|'S| |123|45| \u0939\u093f|!/\n|  |\u65e5\u672c|x",
}


@pytest.mark.parametrize("rule", SPLITTING_RULES)
def test_each_rule_splits_in_its_own_way_and_loses_nothing(tmp_path, rule):
    tokenizer = tokenizer_of(write_smallest(tmp_path / "model.gguf", {"tokenizer.ggml.pre": rule}))
    pieces = [SAMPLE[start:end] for _, (start, end) in tokenizer.pre_tokenizer.pre_tokenize_str(SAMPLE)]
    assert tokenizer.decode(tokenizer.encode(SAMPLE).ids) == SAMPLE
    assert rule not in SPLITS or "|".join(pieces) == SPLITS[rule]


@needs_source
@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "command-r",
        "deepseek-coder",
        "gemma-4",
        "gpt-2",
        "llama-bpe",
        "llama-spm",
        "mpt",
        "phi-3",
        "qwen2",
        "qwen35",
        "refact",
        "starcoder",
    ],
)
def test_the_cases_of_llama_cpp(name):
    path = SOURCE / f"models/ggml-vocab-{name}.gguf"
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    tokenizer = tokenizer_of(path)
    for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        # The original composes accents first, and llama.cpp's cases for it do not.
        if name != "qwen35" or unicodedata.is_normalized("NFC", text):
            assert tokenizer.encode(text, add_special_tokens=False).ids == list(map(int, line.split()))


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("pre", "klingon", "unknown rule 'klingon'"),
        ("pre", None, "does not say how text is split"),
        ("model", "rwkv", "unknown kind 'rwkv'"),
        ("merges", ["a b", "b c"], "merge 'b c'"),
    ],
)
def test_a_tokenizer_that_cannot_be_built_is_refused_or_replaced(tmp_path, key, value, cause):
    path = write_smallest(tmp_path / "model.gguf", {f"tokenizer.ggml.{key}": value})
    with pytest.raises(StartupError, match=f"{cause}.*--tokenizer"):
        open_checkpoint(str(path))
    (folder := tmp_path / "original").mkdir()
    original = byte_tokenizer(ordinary=(), merges=[("a", "b"), ("ab", "c")])
    checkpoint = open_checkpoint(str(path), tokenizer=str(write_folder(folder, original)))
    prepared = chat(PromptBuilder(checkpoint, PromptSettings()), user("abc"))
    expected = original.encode("<|im_start|>user\nabc<|im_end|>\n<|im_start|>assistant\n")
    assert prepared.prompt.token_ids == expected.ids


def test_bos_and_eos_are_added_where_the_file_says_so(tmp_path):
    keys = prefixed("tokenizer.ggml", {"bos_token_id": 258, "add_bos_token": True, "add_eos_token": True})
    assert tokenizer_of(write_smallest(tmp_path / "wrapped.gguf", keys)).encode("abc").ids == [258, 257, 259]
    assert tokenizer_of(write_smallest(tmp_path / "bare.gguf")).encode("abc").ids == [257]
