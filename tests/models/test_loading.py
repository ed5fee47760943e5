import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import write_tiny
from tests.driving import answer, make_engine, opened
from tests.models.oracle import EXACT, errors, reference_logprobs
from whimbrel.checkpoints.weights import SafetensorsWeights
from whimbrel.core.errors import StartupError
from whimbrel.prompts.tokenizer import CheckpointTokenizer

PROMPT = list(range(100, 140))
NORM = "model.norm.weight"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


@pytest.fixture
def folder(tiny_checkpoint, tmp_path):
    return shutil.copytree(tiny_checkpoint("qwen3"), tmp_path / "model")


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def edit_weights(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: t.clone() for name, t in tensors.items() if t is not None}, folder / "model.safetensors")


@pytest.mark.parametrize(("stored", "served"), [("float16", "float16"), ("float32", "bfloat16")])
def test_sharded_checkpoints_of_each_type_load(tmp_path, stored, served):
    write_tiny("qwen2", tmp_path, stored, max_shard_size="5MB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    got = answer(make_engine(tmp_path, dtype="float32"), PROMPT)
    expected = reference_logprobs(tmp_path, PROMPT + got.token_ids)
    assert errors(got, PROMPT, expected).max() < EXACT
    rounded = make_engine(tmp_path)
    assert rounded.info.precision == served
    scored = answer(rounded, PROMPT, max_tokens=0, prompt_logprobs=5)
    assert errors(scored, PROMPT, expected[: len(PROMPT)]).mean() < 0.03


def rewrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def write(name, text):
    return lambda folder: (folder / name).write_text(text)


def leave_a_dangling_link(name):
    def change(folder):
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to("../../blobs/0")

    return change


def shard(index):
    def change(folder):
        (folder / WEIGHTS).rename(folder / "model-1.safetensors")
        (folder / INDEX).write_text(index)

    return change


FAULTS = {
    "'mamba'.* not supported": lambda folder: edit_config(folder, model_type="mamba"),
    f"{NORM} is missing": lambda folder: edit_weights(folder, {NORM: None}),
    "no use for: extra.weight": lambda folder: edit_weights(folder, {"extra.weight": torch.ones(2)}),
    r"no use for: model\.layers\.1\.": lambda folder: edit_config(folder, num_hidden_layers=1, layer_types=None),
    rf"{NORM} has shape \(3,\)": lambda folder: edit_weights(folder, {NORM: torch.ones(3)}),
    f"{NORM} is I8": lambda folder: edit_weights(folder, {NORM: torch.ones(96, dtype=torch.int8)}),
    "no finite logit": lambda folder: edit_weights(folder, {NORM: torch.full((96,), torch.nan)}),
    "rope_theta nan, which must be a finite number": lambda folder: edit_config(
        folder, rope_parameters={"rope_type": "default", "rope_theta": float("nan")}
    ),
    "max_position_embeddings 0, which must be": lambda folder: edit_config(folder, max_position_embeddings=0),
    r"cut short: [\d,]+ bytes in place of": rewrite(WEIGHTS, lambda data: data[:-1]),
    "cut short in its header, at 100 bytes": rewrite(WEIGHTS, lambda data: data[:100]),
    "too long": rewrite(WEIGHTS, lambda data: data[:50000] + data[40000:]),
    "header is damaged": rewrite(WEIGHTS, lambda data: data[:50] + bytes(50) + data[100:]),
    "it is empty": write(WEIGHTS, ""),
    "not a safetensors file": write(WEIGHTS, "<html>Sign in</html>"),
    "safetensors is only a Git LFS pointer; run `git lfs pull`": write(WEIGHTS, LFS_POINTER),
    r"config\.json is only a Git LFS pointer": write("config.json", LFS_POINTER),
    "safetensors links to .*blobs": leave_a_dangling_link(WEIGHTS),
    r"generation_config\.json links to": leave_a_dangling_link("generation_config.json"),
    r"model-2\.safetensors is missing": shard(
        '{"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}'
    ),
    r"index\.json is not valid JSON": shard('{"weight_map": {"a": "mod'),
    "has 1 of its 2 shards": lambda folder: (folder / WEIGHTS).rename(folder / "model-00001-of-00002.safetensors"),
    "lm_head.weight is missing, and tie_word_embeddings": lambda folder: edit_config(folder, tie_word_embeddings=False),
    "adapter that was not merged": lambda folder: edit_weights(folder, {"lm_head.lora_A.weight": torch.ones(2)}),
    "holds an adapter, so name its base": lambda folder: (folder / "config.json").rename(
        folder / "adapter_config.json"
    ),
    "inside it: checkpoint-500": lambda folder: os.renames(
        folder / "config.json", folder / "checkpoint-500/config.json"
    ),
    "no weight_map": shard('{"weight_map": ["model-1.safetensors"]}'),
    r"config\.json is not valid JSON .*line \d+": rewrite("config.json", lambda data: data[:-9]),
    "not hold a JSON object": write("generation_config.json", "[]"),
    "eos_token_id in .*generation_config.* not '</s>'": write("generation_config.json", '{"eos_token_id": "</s>"}'),
    r"no \.safetensors file": lambda folder: (folder / "model.safetensors").unlink(),
    r"has no config\.json": lambda folder: (folder / "config.json").unlink(),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_checkpoint_is_named_in_the_error(folder, message):
    FAULTS[message](folder)
    with pytest.raises(StartupError, match=message):
        make_engine(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (write("tokenizer.json", LFS_POINTER), r"tokenizer\.json is only a Git LFS pointer"),
        (rewrite("tokenizer.json", lambda data: data[:9999]), r"tokenizer\.json is not valid JSON"),
        (rewrite("tokenizer_config.json", lambda data: data[:99]), r"tokenizer_config\.json is not valid JSON"),
        (write("tokenizer.json", '{"model": {"type": "BPE"}}'), r"tokenizer\.json of .* cannot be read"),
        (write("tokenizer_config.json", '{"eos_token": 2}'), r"tokenizer_config\.json has eos_token in a form"),
    ],
)
def test_the_file_that_keeps_a_tokenizer_from_loading_is_named(folder, damage, message):
    damage(folder)
    with pytest.raises(StartupError, match=message):
        CheckpointTokenizer(opened(str(folder)))


@pytest.mark.parametrize(
    ("generation_config", "eos_token", "template", "expected"),
    [
        ({"eos_token_id": 0}, "<|im_end|>", "", (0, 2)),  # only the tokenizer was brought up to date
        ({"eos_token_id": [0]}, "<|endoftext|>", "{{ '<|im_end|>' }}", (0, 2)),  # only the template
        ({"eos_token_id": 0}, "<|endoftext|>", "", (0,)),
        ({"eos_token_id": []}, "<|im_start|>", "", (2, 1)),  # config.json's, and the tokenizer's
    ],
)
def test_an_answer_ends_where_any_file_says_that_a_turn_does(folder, generation_config, eos_token, template, expected):
    (folder / "generation_config.json").write_text(json.dumps(generation_config))
    (folder / "chat_template.jinja").write_text(template)
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | {"eos_token": eos_token}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assert make_engine(folder).info.eos_token_ids == expected


def test_suppressed_tokens_are_never_drawn(folder, tiny_checkpoint):
    free = answer(make_engine(tiny_checkpoint("qwen3")), PROMPT)
    suppressed = sorted(set(free.token_ids))
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [*suppressed, 10**7]}))
    engine = make_engine(folder)
    banned = answer(make_engine(tiny_checkpoint("qwen3")), PROMPT, logit_bias=dict.fromkeys(suppressed, -100))
    assert answer(engine, PROMPT).token_ids == banned.token_ids
    assert not set(answer(engine, PROMPT, logit_bias={suppressed[0]: 100}).token_ids) & set(suppressed)


def test_weights_that_are_cut_while_they_are_read_are_named(folder):
    weights = SafetensorsWeights(folder)
    os.truncate(folder / WEIGHTS, 10000)
    with pytest.raises(StartupError, match=r"model\.safetensors .*cut short"):
        weights.read(NORM, 0, 96)


def test_what_other_systems_leave_in_a_folder_changes_nothing(folder, tiny_checkpoint):
    (folder / WEIGHTS).rename(folder / "model-1.safetensors")
    (folder / "._model-1.safetensors").write_bytes(b"\0\5\26\7 Mac OS X")
    (folder / "config.json").write_text((folder / "config.json").read_text(), "utf-8-sig", newline="\r\n")
    assert answer(make_engine(folder), PROMPT) == answer(make_engine(tiny_checkpoint("qwen3")), PROMPT)


def test_dummy_weights_need_only_a_config_and_must_fit_in_memory(folder, tmp_path):
    shutil.copy(folder / "config.json", tmp_path)
    assert len(answer(make_engine(tmp_path, load_format="dummy", quantization="int4"), PROMPT).token_ids) == 8
    edit_config(folder, vocab_size=2**30, hidden_size=2**14)
    with pytest.raises(StartupError, match="too large for memory"):
        make_engine(folder, load_format="dummy")


def test_a_context_past_the_models_positions_is_refused_unless_yarn_stretches_them(folder):
    with pytest.raises(StartupError, match="2048 positions"):
        make_engine(folder, max_model_len=4096)
    edit_config(
        folder,
        rope_parameters={
            "rope_type": "yarn",
            "factor": 4.0,
            "rope_theta": 1e4,
            "original_max_position_embeddings": 2048,
        },
    )
    opened.cache_clear()
    assert make_engine(folder).info.max_model_len == 8192
