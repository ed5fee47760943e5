import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import write_tiny
from tests.driving import answer, make_engine, opened
from tests.models.oracle import EXACT, errors, reference_logprobs
from whimbrel.core.errors import StartupError

PROMPT = list(range(100, 140))
NORM = "model.norm.weight"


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


def cut_short(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-1])


FAULTS = {
    "'mamba'.* not supported": lambda folder: edit_config(folder, model_type="mamba"),
    f"{NORM} is missing": lambda folder: edit_weights(folder, {NORM: None}),
    "no use for: extra.weight": lambda folder: edit_weights(folder, {"extra.weight": torch.ones(2)}),
    r"no use for: model\.layers\.1\.": lambda folder: edit_config(folder, num_hidden_layers=1, layer_types=None),
    rf"{NORM} has shape \(3,\)": lambda folder: edit_weights(folder, {NORM: torch.ones(3)}),
    f"{NORM} is I8": lambda folder: edit_weights(folder, {NORM: torch.ones(96, dtype=torch.int8)}),
    "no finite logit": lambda folder: edit_weights(folder, {NORM: torch.full((96,), torch.nan)}),
    "already quantized": lambda folder: edit_config(folder, quantization_config={"quant_method": "awq"}),
    "RoPE .*dynamic": lambda folder: edit_config(
        folder, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    ),
    "cut short": cut_short,
    "not a safetensors file": lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"),
    r"no \.safetensors file": lambda folder: (folder / "model.safetensors").unlink(),
    r"has no config\.json": lambda folder: (folder / "config.json").unlink(),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_checkpoint_is_named_in_the_error(folder, message):
    FAULTS[message](folder)
    with pytest.raises(StartupError, match=message):
        make_engine(folder)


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
