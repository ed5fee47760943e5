"""A folder's tokenizer gives the ids that transformers gives, without importing it."""

import io
import json
import shutil
import subprocess
import sys

import pytest
import sentencepiece
from tokenizers import Tokenizer, decoders, models, normalizers, processors
from transformers import AutoTokenizer

from tests.models.gemma4_checkpoints import IDS, MERGES
from whimbrel.checkpoints.checkpoint import open_checkpoint
from whimbrel.core.errors import StartupError
from whimbrel.prompts.tokenizer import CheckpointTokenizer
from whimbrel.system.cache_folder import notes_folder

TEXTS = [
    "The whimbrel is a wader.",
    " the  1234 is\n\n  5 he'LL 日本語 cafe\u0301 🐦  ",
    "<s> a</s>the <bos> is<eos>\n<|im_start|>user\nthe<|im_end|> <new> a <NEW>is <mask> <tool><|endoftext|>",
    "x\u0301y हिन्दी",  # marks that no normalization joins to their letters
    "",
]
FLAGS = dict(lstrip=False, rstrip=False, single_word=False, normalized=False, special=True)
NEXT_ID = 10**6  # stands for the first id that the vocabulary leaves free

# What a folder holds beside tokenizer.json.
SIDE_FILES = {
    "nothing": {},
    "prefix space": {"tokenizer_config.json": dict(add_prefix_space=True, legacy=True, add_bos_token=False)},
    "no prefix space": {"tokenizer_config.json": dict(add_prefix_space=False, add_eos_token=True)},
    "new names": {
        "tokenizer_config.json": dict(
            eos_token="<new>",
            bos_token=None,
            pad_token={"__type": "AddedToken", "content": "<NEW>", **FLAGS | dict(lstrip=True)},
            extra_special_tokens={"tool_token": "<tool>"},
        )
    },
    "unnamed": {"tokenizer_config.json": dict(additional_special_tokens=["<new>", "<tool>"], image_token="<NEW>")},
    "added in the config": {
        "tokenizer_config.json": dict(
            added_tokens_decoder={
                NEXT_ID: FLAGS | dict(content="<new>", rstrip=True),
                NEXT_ID + 1: FLAGS | dict(content="<tool>", special=False),
            }
        ),
        "special_tokens_map.json": dict(eos_token="<NEW>"),  # passed over
    },
    "added in old files": {
        "special_tokens_map.json": dict(eos_token=FLAGS | dict(content="<new>"), additional_special_tokens=["<NEW>"]),
        "added_tokens.json": {"<tool>": NEXT_ID + 1, "<new>": NEXT_ID},
    },
}
CLASSES = [
    ("llama", "PreTrainedTokenizerFast", "bytes"),
    ("llama", "GPT2Tokenizer", "bytes"),
    ("llama", "LlamaTokenizerFast", "bytes"),  # as DeepSeek's
    ("llama", "LlamaTokenizer", "pieces"),
    ("llama", None, "pieces"),
    ("qwen2", "LlamaTokenizerFast", "bytes"),
    ("qwen3", "Qwen2Tokenizer", "bytes"),
    ("qwen3", None, "bytes"),
    ("qwen3_5_text", None, "bytes"),
    ("qwen3_5_moe_text", "Qwen2Tokenizer", "bytes"),
    ("granitemoehybrid", "GPT2Tokenizer", "bytes"),
    ("smolvlm", "GPT2Tokenizer", "bytes"),
    ("gemma4", "GemmaTokenizer", "pieces"),
    ("gemma2", None, "pieces"),
    ("gemma3_text", "GemmaTokenizer", "pieces"),
    ("gpt2", None, "bytes"),
    ("gpt_oss", "PreTrainedTokenizerFast", "bytes"),
    ("smollm3", "PreTrainedTokenizerFast", "bytes"),
    ("glm4_moe_lite", "PreTrainedTokenizer", "bytes"),
    ("granite", "GPT2Tokenizer", "bytes"),
    ("granitemoe", "GPT2Tokenizer", "bytes"),
    ("mistral", "LlamaTokenizer", "pieces"),
    ("mixtral", "LlamaTokenizer", "pieces"),
    ("ministral", "LlamaTokenizerFast", "bytes"),
    ("ministral3", "TokenizersBackend", "bytes"),
    ("phi3", "LlamaTokenizer", "pieces"),
    ("phi3", "GPT2Tokenizer", "bytes"),
]


@pytest.fixture(scope="module")
def files(smollm2):
    """SmolLM2's commonest tokens, and a vocabulary of pieces in the form that Llama 2 was published in."""
    file = json.loads((smollm2 / "tokenizer.json").read_bytes())
    model = file["model"]
    model["vocab"] = {token: id_ for token, id_ in model["vocab"].items() if id_ < 3000}
    model["merges"] = [merge for merge in model["merges"] if "".join(merge).replace(" ", "") in model["vocab"]]
    pieces = Tokenizer(models.BPE(IDS, MERGES, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    pieces.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    pieces.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    pieces.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", IDS["<bos>"])])
    pieces.add_special_tokens(["<pad>", "<eos>", "<bos>", "<unk>"])
    pieces.enable_truncation(8)  # as a trainer leaves it
    return {"bytes": file, "pieces": json.loads(pieces.to_str())}


def write_folder(folder, model_type, class_name, file, side_files):
    contents = json.loads(json.dumps({"tokenizer_config.json": {}} | side_files))
    settings = contents["tokenizer_config.json"]
    if class_name:
        settings["tokenizer_class"] = class_name
    if "added_tokens_decoder" in settings:  # it lists the file's too
        for token in file["added_tokens"]:
            settings["added_tokens_decoder"][token["id"]] = {key: token[key] for key in ("content", *FLAGS)}
    contents |= {"tokenizer.json": file, "config.json": {"model_type": model_type, "scale_factor": 1}}
    for name, content in contents.items():
        text, size = json.dumps(content), len(file["model"]["vocab"])
        (folder / name).write_text(text.replace(str(NEXT_ID), str(size)).replace(str(NEXT_ID + 1), str(size + 1)))
    return folder


def assert_same(folder, theirs):
    checkpoint = open_checkpoint(str(folder), with_weights=False)
    ours = CheckpointTokenizer(checkpoint)
    assert ours.special_tokens == theirs.special_tokens_map
    added = ours.backend.get_added_tokens_decoder()
    assert {token.content: id_ for id_, token in added.items()} == theirs.get_added_vocab()
    assert checkpoint.read_tokenizer().added_ids == theirs.get_added_vocab()
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.backend.encode(text).ids == ids
        for skips in (False, True):
            assert ours.backend.decode(ids, skips) == theirs.backend_tokenizer.decode(ids, skips)


@pytest.mark.parametrize("side_files", SIDE_FILES)
@pytest.mark.parametrize(("model_type", "class_name", "kind"), CLASSES)
def test_ids_are_those_of_transformers(files, tmp_path, model_type, class_name, kind, side_files):
    write_folder(tmp_path, model_type, class_name, files[kind], SIDE_FILES[side_files])
    assert_same(tmp_path, AutoTokenizer.from_pretrained(tmp_path))


def test_real_tokenizers_give_the_ids_of_transformers(smollm2, smolvlm):
    for folder in (smollm2, smolvlm):
        assert_same(folder, AutoTokenizer.from_pretrained(folder))


def test_byte_order_marks_change_nothing(files, tmp_path):
    write_folder(tmp_path, "qwen3", "Qwen2Tokenizer", files["bytes"], SIDE_FILES["added in old files"])
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    for file in tmp_path.iterdir():
        file.write_text(file.read_text(), "utf-8-sig")
    assert_same(tmp_path, theirs)
    public = CheckpointTokenizer(open_checkpoint(str(tmp_path), with_weights=False)).in_transformers
    assert public.encode(TEXTS[2]) == theirs.encode(TEXTS[2]) and public.eos_token == "<new>"


def write_old_folder(folder, files, kind):
    folder.mkdir()
    class_name = "Qwen2Tokenizer" if kind == "bytes" else "LlamaTokenizer"
    write_folder(folder, "llama", class_name, files[kind], {"tokenizer_config.json": {"add_bos_token": True}})
    (folder / "tokenizer.json").unlink()
    if kind == "bytes":
        Tokenizer.from_str(json.dumps(files[kind])).model.save(str(folder))
    else:
        model, lines = io.BytesIO(), iter(TEXTS[:2] * 20)
        options = dict(model_type="bpe", vocab_size=320, byte_fallback=True, minloglevel=2, num_threads=1)
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=model, **options)
        (folder / "tokenizer.model").write_bytes(model.getvalue())
    return folder


def test_old_tokenizers_are_converted_without_torch_and_only_once(files, tmp_path, monkeypatch):
    monkeypatch.setenv("WHIMBREL_CACHE_DIR", str(tmp_path / "cache"))
    folders = [write_old_folder(tmp_path / kind, files, kind) for kind in files]
    script = (
        "import sys; sys.modules[sys.argv[1]] = None\n"
        "from whimbrel.checkpoints.checkpoint import open_checkpoint\n"
        "for folder in sys.argv[2:]: open_checkpoint(folder, with_weights=False)\n"
    )
    for missing in ("torch", "transformers"):
        subprocess.run([sys.executable, "-c", script, missing, *folders], check=True)
    for folder in folders:
        assert_same(folder, AutoTokenizer.from_pretrained(folder))


def test_a_damaged_copy_of_a_converted_tokenizer_is_made_again(files, tmp_path, monkeypatch):
    monkeypatch.setenv("WHIMBREL_CACHE_DIR", str(tmp_path / "cache"))
    checkpoint = open_checkpoint(str(write_old_folder(tmp_path / "old", files, "bytes")), with_weights=False)
    expected = checkpoint.read_tokenizer()
    note = max(notes_folder().iterdir(), key=lambda note: note.stat().st_size)
    note.write_bytes(note.read_bytes().replace(b"im_end", b"im_enD"))
    assert checkpoint.read_tokenizer() == expected


def test_half_an_old_tokenizer_is_named(smollm2, tmp_path):
    shutil.copy(smollm2 / "config.json", tmp_path)
    (tmp_path / "vocab.json").write_text("{}")
    with pytest.raises(StartupError, match=r"vocab\.json but neither tokenizer\.json nor merges\.txt"):
        open_checkpoint(str(tmp_path), with_weights=False)
