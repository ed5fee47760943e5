import json
import shutil
from unittest.mock import patch

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from transformers.video_utils import VideoMetadata

from tests.driving import answer
from tests.models.adapters import small_checkpoint, weights_of
from tests.models.image_families import QUESTION, builder, make_engine, noise, prepare, reference_inputs, write_json
from tests.models.test_qwen2_vl import frames_of, video
from tests.models.tiny_qwen3_vl import CONFIGS, PIXELS, TEXT, write
from tests.models.tower_families import TowerFamily, with_slow_variants
from whimbrel.core.errors import StartupError


@pytest.fixture(scope="module", params=with_slow_variants(CONFIGS))
def folder(request, tmp_path_factory):
    return small_checkpoint(tmp_path_factory, request.param)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return small_checkpoint(tmp_path_factory, "qwen3_vl")


def sampling(count, rate, fps=2):
    return {"fps": fps, "video_metadata": [VideoMetadata(count, rate)], "cap_pixels_per_frame": True}


class TestQwen3VL(TowerFamily):
    sizes = ((170, 140), (60, 250), (96, 96))  # the learned grid is stretched, shrunk, or both
    adapted_modules = ("qkv", "linear_fc1", "linear_fc2", "pos_embed", "q_proj", "o_proj")

    def their_pixels(self, inputs):
        return inputs["pixel_values"].view(-1, 3, 2, 16, 16)[:, :, 0]  # an image is two equal frames

    @pytest.mark.parametrize("count, rate", [(47, 10), (3, 1)])  # both leave a last frame to be repeated
    def test_a_clip_beside_an_image_matches_transformers(self, folder, count, rate):
        frames, image = frames_of(count), noise(60, 90)
        prepared = prepare(folder, "See <", video(frames, fps=rate), "and", image, QUESTION)
        inputs = reference_inputs(folder, "See <", frames, "and", image, QUESTION, **sampling(count, rate))
        self.assert_matches(folder, prepared, inputs, max_num_batched_tokens=16)


@pytest.mark.parametrize(
    "count, rate, fps, size",
    [
        (40, 10, 0.5, (90, 60)),
        (14, 4, 2, (20, 9)),
        (75, 30, 5, (40, 70)),
        (50, 25, 3, (33, 33)),
        (2, 1, 2, (1100, 800)),
    ],
)
def test_frames_are_picked_sized_and_stamped_as_in_transformers(dense, count, rate, fps, size):
    frames = frames_of(count, size)
    prepared = prepare(dense, video(frames, fps=rate), fps=fps)
    inputs = reference_inputs(dense, frames, **sampling(count, rate, fps))
    assert prepared.prompt.token_ids == inputs["input_ids"][0].tolist()
    (tensors,) = prepared.tensors.values()
    first_patches = inputs["pixel_values_videos"].view(inputs["video_grid_thw"][0, 0], -1, 3, 2, 16, 16)[:, 0]
    expected = first_patches.transpose(1, 2).flatten(0, 1)[: len(tensors["frames"])].numpy()
    assert (tensors["levels"][0][tensors["frames"][:, :, :16, :16]] == expected).all()


def test_a_clip_shares_one_budget_of_pixels_as_in_transformers(dense, tmp_path):
    small = shutil.copytree(dense, tmp_path / "small")
    settings = {"size": {"shortest_edge": 4096, "longest_edge": 90000}, "video_processor_type": "Qwen3VLVideoProcessor"}
    write_json(small / "video_preprocessor_config.json", PIXELS | settings)
    frames = frames_of(7, (300, 200))
    inputs = reference_inputs(small, frames, **sampling(7, 2))
    assert prepare(small, video(frames, fps=2)).prompt.token_ids == inputs["input_ids"][0].tolist()


def test_frames_at_uneven_times_are_stamped_with_their_own(dense):
    prepared = prepare(dense, video(frames_of(3, (64, 64)), times=[0, 0.2, 5]))
    text = builder(dense).backend.decode(prepared.prompt.token_ids)
    assert "<0.1 seconds><5.0 seconds>" in text


def test_a_long_clip_shrinks_to_fit_the_context(dense):
    prepared = prepare(dense, video([Image.new("RGB", (320, 320))] * 80, fps=2), QUESTION)
    assert 0.8 < len(prepared.prompt.token_ids) / TEXT["max_position_embeddings"] < 0.95


def test_a_clip_of_one_frame_is_taken(dense):
    assert prepare(dense, video(frames_of(1, (64, 64)))).prompt.media[0].num_rows == 4


@pytest.mark.parametrize("inner_width", [48, 96])  # one of the two tensors is square, and only the other tells
def test_experts_load_with_their_inputs_first_or_last(tmp_path_factory, inner_width):
    with patch.dict(CONFIGS["qwen3_vl_moe"]["text_config"], moe_intermediate_size=inner_width):
        published = write("qwen3_vl_moe", tmp_path_factory.mktemp("first"))
        as_modules = write("qwen3_vl_moe", tmp_path_factory.mktemp("last"), adjust=lambda name, weight: weight)
    prompt = prepare(published, QUESTION).prompt
    assert answer(make_engine(published), prompt) == answer(make_engine(as_modules), prompt)


def test_packed_experts_in_fp8_with_their_inputs_first_are_refused_with_a_remedy(tmp_path_factory, tmp_path):
    folder = shutil.copytree(small_checkpoint(tmp_path_factory, "qwen3_vl_moe"), tmp_path / "fp8")
    weights = weights_of(folder)
    for name in [name for name in weights if ".experts." in name]:
        weights[name] = weights[name].to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.ones(len(weights[name]), 1, 1)
    save_file(weights, folder / "model.safetensors")
    method = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    write_json(
        folder / "config.json", json.loads((folder / "config.json").read_text()) | {"quantization_config": method}
    )
    with pytest.raises(StartupError, match=r"gate_up_proj is quantized with its inputs first.*--quantization"):
        make_engine(folder)
