"""PenguinVL against answers recorded from github.com/tencent-ailab/Penguin-VL (commit becf675, transformers 4.51.3).

That code got the same frames and times as we do, each item alone, and plain attention in place of FlashAttention.
"""

import json
import re

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer

from tests.models import tiny_penguinvl
from tests.models.image_families import builder, make_engine
from tests.models.oracle import EXACT
from tests.models.recorded import (
    answers,
    ask,
    assert_same_bits,
    chat,
    image,
    picture,
    prepare,
    prompt_errors,
    video,
    worst_error,
)
from tests.models.tiny_penguinvl import CASES, CONFIG, scenes
from tests.prompts import factories
from whimbrel.checkpoints.checkpoint import open_checkpoint
from whimbrel.core.errors import RequestError, StartupError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_penguinvl.write(tmp_path_factory.mktemp("penguinvl"))


@pytest.fixture(scope="module")
def engine(folder):
    return make_engine(folder, dtype="float32", max_num_batched_tokens=32)


def prepare_case(folder, case):
    return prepare(folder, CASES[case][0], **CASES[case][1])


def error_of(engine, folder, case):
    return worst_error(engine, prepare_case(folder, case), answers("penguinvl")[case])


@pytest.mark.parametrize("case", CASES)
def test_prompt_and_logprobs_match_the_authors_code(engine, folder, case):
    assert error_of(engine, folder, case) < EXACT


def test_the_reference_ops_match_too(folder):
    assert error_of(make_engine(folder, device="reference", dtype="float32"), folder, "video_and_image") < EXACT


def test_the_weight_names_of_the_authors_trainer_load_too(tmp_path):
    folder = tiny_penguinvl.write(tmp_path, "model.vision_encoder.vision_encoder")
    assert error_of(make_engine(folder, dtype="float32"), folder, "image") < EXACT


def test_the_published_encoder_need_only_be_named_and_the_tokenizer_may_be_an_old_one(tmp_path):
    folder = tiny_penguinvl.write(tmp_path)
    expected = open_checkpoint(str(folder)).read_tokenizer().added_ids
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.model.save(str(folder))
    (folder / "added_tokens.json").write_text(json.dumps(expected))
    (folder / "tokenizer.json").unlink()
    named = CONFIG | {"vision_encoder": "tencent/Penguin-Encoder", "vision_encoder_config": None}
    (folder / "config.json").write_text(json.dumps(named))
    checkpoint = open_checkpoint(str(folder))
    assert checkpoint.read_tokenizer().added_ids == expected and checkpoint.family.modalities
    encoder = checkpoint.typed_config.vision_encoder_config
    assert (encoder.num_hidden_layers, encoder.head_dim, encoder.rope_parameters.rope_theta) == (28, 128, 1e6)
    with pytest.raises(StartupError, match=r"patch_embedding.weight has shape .* implies \(1024, 3, 14, 14\)"):
        make_engine(folder)


def test_sizes_written_with_a_point_are_the_same_sizes(tmp_path):
    config = CONFIG | {"hidden_size": 96.0, "num_hidden_layers": 2.0}
    (tiny_penguinvl.write(tmp_path) / "config.json").write_text(json.dumps(config))
    assert error_of(make_engine(tmp_path, dtype="float32"), tmp_path, "text") < EXACT


def test_cached_and_batched_prompts_give_the_same_bits(folder):
    assert_same_bits(folder, [prepare_case(folder, case) for case in ("text", "images", "video_at_the_floor")])


@pytest.mark.parametrize(("quantization", "tolerance"), [("int8", 0.1), ("int4", 0.5)])
def test_quantized_weights_stay_near(folder, quantization, tolerance):
    got = ask(make_engine(folder, quantization=quantization), prepare_case(folder, "images"), prompt_logprobs=0)
    assert prompt_errors(got, answers("penguinvl")["images"]).mean() < tolerance


@pytest.mark.parametrize(
    "part",
    [image(1, 1), image(499, 1), image(1, 499), video([picture(1, 1)], 1), video([Image.new("RGB", (30, 20))] * 2, 1)],
    ids=["one pixel", "wide", "tall", "one frame", "black frames"],
)
def test_odd_media_are_answered(engine, folder, part):
    assert np.isfinite([entry.logprob for entry in ask(engine, prepare(folder, chat(part))).logprobs]).all()


def test_a_very_thin_video_is_refused(folder):
    with pytest.raises(RequestError, match="499x1"):
        prepare(folder, chat(video([picture(499, 1)], 1)))


@pytest.mark.parametrize("size", [(300, 200), (1, 1), (50_000, 1), (3, 9_000)])
@pytest.mark.parametrize("most", [1, 5, 64])
def test_an_image_never_passes_max_image_tokens(folder, size, most):
    assert 1 <= prepare(folder, chat(image(*size)), max_image_tokens=most).prompt.media[0].num_rows <= most


def test_low_detail_spends_only_the_floor(folder):
    assert prepare(folder, chat(image(300, 200)), detail="low").prompt.media[0].num_rows == 6


def test_only_a_new_scene_is_a_key_frame(folder):
    (tensors,) = prepare(folder, chat(video(scenes("aabba"), 1))).tensors.values()
    assert tensors["is_key"].tolist() == [1, 0, 1, 0, 1]


def test_frames_are_labelled_with_their_own_times(folder):
    prepared = prepare(folder, chat(video([picture(30, 30)] * 40, 4)), max_frames=3)
    assert "Time 0.0s:,Time 4.0s:,Time 9.0s:\nWhat" in builder(folder).backend.decode(prepared.prompt.token_ids)


def test_a_stretch_keeps_the_times_of_its_file(folder, tmp_path):
    (tmp_path / "a.mp4").write_bytes(factories.clip(factories.numbered_frames(50)))
    source = {"video_path": str(tmp_path / "a.mp4"), "start_time": 2, "end_time": 4, "size": 56}
    builder = factories.make_builder(folder, trusted=True)
    prepared = factories.chat(builder, factories.user({"type": "video", "video": source}))
    assert re.findall(r"Time (\S+)s:", builder.backend.decode(prepared.prompt.token_ids)) == ["2.0", "3.0"]


@pytest.mark.parametrize("name", ["vision_projector_type", "vision_encoder_config"])
def test_an_unknown_tower_is_refused_by_name(tmp_path, name):
    changes = {"vision_projector_type": "linear", "vision_encoder_config": None}
    (tiny_penguinvl.write(tmp_path) / "config.json").write_text(json.dumps(CONFIG | {name: changes[name]}))
    with pytest.raises(StartupError, match=name):
        make_engine(tmp_path)
