"""Ollama keeps a model's tower in the model's own file. This one is laid out by the rules of its converter."""

import re

import gguf
import numpy as np
import pytest

from tests.driving import answer
from tests.gguf.files import decoder_keys, load_tensors, prefixed, text_config, vocabulary_keys, write_gguf
from tests.models.adapters import small_checkpoint
from tests.models.image_families import QUESTION, make_engine, noise, prepare
from tests.models.tiny_qwen3_vl import TEXT, VISION
from whimbrel.checkpoints.checkpoint import open_checkpoint
from whimbrel.core.errors import StartupError

TOWER_NAMES = [
    ("model.visual", "v"),
    ("patch_embed.proj", "patch_embed"),
    ("blocks", "blk"),
    ("attn.proj", "attn_out"),
    ("merger_list", "merger"),
]


def write_single_file(folder, path, **changes):
    keys = decoder_keys(text_config(folder) | {"model_type": "qwen3"})
    keys = {re.sub("^qwen3", "qwen3vl", key): value for key, value in keys.items()}
    vision = {
        "embedding_length": VISION["hidden_size"],
        "attention.head_count": VISION["num_heads"],
        "patch_size": VISION["patch_size"],
        "deepstack_visual_indexes": VISION["deepstack_visual_indexes"],
        "shortest_edge": 4096,
    }
    keys |= prefixed("qwen3vl.vision", vision | changes) | vocabulary_keys(folder)
    keys |= {"general.architecture": "qwen3vl", "qwen3vl.rope.mrope_section": TEXT["rope_scaling"]["mrope_section"]}
    text_names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 8), {}
    for name, values in load_tensors(folder).items():
        for old, new in TOWER_NAMES:
            name = name.replace(old, new)
        if "attn.qkv" in name:
            parts = zip("qkv", np.split(values, 3), strict=True)
            tensors |= {name.replace("attn.qkv", f"attn_{part}"): each for part, each in parts}
        elif name.startswith("v."):
            tensors[name] = values.reshape(-1, *values.shape[2:]) if values.ndim == 5 else values
        else:
            tensors[text_names.get_name(name.replace("language_model.", ""), try_suffixes=(".weight",))] = values
    return write_gguf(path, keys, tensors)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return small_checkpoint(tmp_path_factory, "qwen3_vl")


def test_a_file_with_its_own_tower_answers_as_its_checkpoint(folder, tmp_path):
    file = write_single_file(folder, tmp_path / "model.gguf")
    answers = []
    for model in (folder, file):
        prepared = prepare(model, noise(100, 70), QUESTION)
        answers.append(answer(make_engine(model, dtype="float32"), prepared.prompt, prepared.tensors))
    assert answers[0] == answers[1]
    assert open_checkpoint(str(file), mmproj="none").family.modalities == ()


def test_a_tower_that_does_not_fit_its_keys_stops_the_start(folder, tmp_path):
    file = write_single_file(folder, tmp_path / "model.gguf", embedding_length=40)
    with pytest.raises(StartupError, match=r"v\.patch_embed\.weight in .*model\.gguf has the shape"):
        open_checkpoint(str(file))
