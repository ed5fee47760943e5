"""Ollama keeps a model's tower in the model's own file. This one is laid out by the rules of its converter."""

import re
import shutil
from unittest.mock import patch

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.driving import answer
from tests.gguf.files import decoder_keys, load_tensors, prefixed, text_config, vocabulary_keys, write_gguf
from tests.gguf.test_hybrids import CHANGES, ollamas_contents
from tests.models.adapters import small_checkpoint
from tests.models.hybrids import HYBRIDS
from tests.models.image_families import QUESTION, make_engine, noise, prepare, reference_inputs
from tests.models.oracle import EXACT, errors, reference_logprobs
from tests.models.tiny_qwen3_vl import CONFIGS, TEXT, VISION, write
from tests.models.tower_families import for_whole_answer
from whimbrel.checkpoints.checkpoint import open_checkpoint
from whimbrel.core.errors import StartupError

VISION_KEYS = {
    "embedding_length": VISION["hidden_size"],
    "attention.head_count": VISION["num_heads"],
    "patch_size": VISION["patch_size"],
    "shortest_edge": 4096,
}
TOWER_NAMES = [
    ("model.visual", "v"),
    ("patch_embed.proj", "patch_embed"),
    ("blocks", "blk"),
    ("attn.proj", "attn_out"),
    ("merger_list", "merger"),
]


def tower_tensors(folder):
    tensors = {}
    for name, values in load_tensors(folder).items():
        for old, new in TOWER_NAMES:
            name = name.replace(old, new)
        if "attn.qkv" in name:
            parts = zip("qkv", np.split(values, 3), strict=True)
            tensors |= {name.replace("attn.qkv", f"attn_{part}"): each for part, each in parts}
        elif name.startswith("v."):
            tensors[name] = values.reshape(-1, *values.shape[2:]) if values.ndim == 5 else values
    return tensors


def write_single_file(folder, path, **changes):
    keys = decoder_keys(text_config(folder) | {"model_type": "qwen3"})
    keys = {re.sub("^qwen3", "qwen3vl", key): value for key, value in keys.items()}
    vision = VISION_KEYS | {"deepstack_visual_indexes": VISION["deepstack_visual_indexes"]}
    keys |= prefixed("qwen3vl.vision", vision | changes) | vocabulary_keys(folder)
    keys |= {"general.architecture": "qwen3vl", "qwen3vl.rope.mrope_section": TEXT["rope_scaling"]["mrope_section"]}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 8)
    tensors = {
        names.get_name(name.replace("language_model.", ""), try_suffixes=(".weight",)): values
        for name, values in load_tensors(folder).items()
        if "visual" not in name
    }
    return write_gguf(path, keys, tensors | tower_tensors(folder))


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


def test_qwen35_with_its_own_tower_matches_transformers(tmp_path):
    """Its decoder has the sizes that `ollamas_contents` states."""
    text = HYBRIDS["qwen3_5"][1] | CHANGES["qwen3_5"] | {"model_type": "qwen3_5_text"}
    vision = VISION | {"out_hidden_size": 256, "deepstack_visual_indexes": []}
    with patch.dict(CONFIGS["qwen3_5_vision"], text_config=text, vision_config=vision):
        write("qwen3_5_vision", tmp_path)
    alone = shutil.copytree(tmp_path, tmp_path / "decoder")
    weights = {name.replace("language_model.", ""): each for name, each in load_tensors(tmp_path).items()}
    save_file({name: each for name, each in weights.items() if "visual" not in name}, alone / "model.safetensors")
    keys, tensors = ollamas_contents(alone)
    keys |= prefixed("qwen35.vision", VISION_KEYS)
    file = write_gguf(tmp_path / "model.gguf", keys, tensors | tower_tensors(tmp_path))
    parts = noise(100, 70), QUESTION
    prepared = prepare(file, *parts)
    got = answer(make_engine(file, dtype="float32"), prepared.prompt, prepared.tensors, max_tokens=1, prompt_logprobs=5)
    ids = prepared.prompt.token_ids
    expected = reference_logprobs(tmp_path, ids, **for_whole_answer(reference_inputs(tmp_path, *parts), len(ids)))
    assert errors(got, ids, [*expected, None]).max() < EXACT
