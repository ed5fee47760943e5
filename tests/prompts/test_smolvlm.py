"""SmolVLM's and SmolVLM2's processors against transformers'."""

import asyncio
from fractions import Fraction
from functools import cache

import numpy as np
import pytest
from num2words import num2words
from PIL import Image
from skimage import data
from transformers import AutoProcessor
from transformers.video_utils import load_video

from tests.prompts.factories import ONE_TILE, chat, clip, encoded, make_builder, numbered_frames, part, picture, user
from whimbrel.core.errors import RequestError
from whimbrel.models.layers.pixels import leveled
from whimbrel.prompts.processors.smolvlm import spell

reference = cache(AutoProcessor.from_pretrained)
CAT = Image.fromarray(data.chelsea())
SMALL = {"size": {"longest_edge": 1024}}


def assert_equal_to_transformers(prepared, expected):
    prompt = prepared.prompt
    assert prompt.token_ids == expected["input_ids"][0].tolist()
    tensors = [prepared.tensors[item.digest] for item in prompt.media]
    assert all(t["tiles"].dtype == np.uint8 for t in tensors)
    pixels = np.concatenate([leveled(t["tiles"], t["levels"]) for t in tensors])
    assert pixels.shape == expected["pixel_values"][0].shape
    assert np.abs(pixels - expected["pixel_values"][0].numpy()).max() < 1e-6
    assert expected["pixel_attention_mask"].all()
    for item, tensor in zip(prompt.media, tensors, strict=True):
        assert prompt.token_ids[item.start : item.end].count(item.placeholder_id) == item.num_rows
        assert item.num_rows == 64 * len(tensor["tiles"])


def expect(folder, parts, **kwargs):
    return reference(folder).apply_chat_template(
        user(*parts),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=kwargs,
    )


@pytest.mark.parametrize(
    ("parts", "kwargs"),
    [
        ([CAT, "What is this?"], {}),
        (["Compare ", picture(300, 700), picture(700, 300), " and\n", CAT, "\n"], SMALL),
        ([picture(1, 1), picture(499, 1), picture(1, 499), picture(257, 27)], SMALL),
        (["One tile:", CAT], ONE_TILE),
    ],
)
@pytest.mark.parametrize("model", ["smolvlm", "smolvlm2"])
def test_images_equal_transformers(request, model, parts, kwargs):
    builder = request.getfixturevalue({"smolvlm": "image_builder", "smolvlm2": "video_builder"}[model])
    prepared = chat(
        builder, user(*[p if isinstance(p, str) else part(encoded(p)) for p in parts]), mm_processor_kwargs=kwargs
    )
    theirs = [p if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    assert_equal_to_transformers(prepared, expect(request.getfixturevalue(model), theirs, **kwargs))


def test_far_too_many_images_are_refused_before_any_is_decoded(image_builder):
    with pytest.raises(RequestError, match="2048 media items have 8256 tokens or more"):
        chat(image_builder, user(*[part(b"no image")] * 2048))


def test_low_detail_is_one_tile(image_builder, smolvlm):
    prepared = chat(image_builder, user(part(encoded(CAT), detail="low")))
    assert_equal_to_transformers(prepared, expect(smolvlm, [{"type": "image", "image": CAT}], **ONE_TILE))


def test_max_image_tokens_is_a_cap_that_a_request_can_only_lower(smolvlm):
    builder = make_builder(smolvlm, max_image_tokens=400)

    def num_rows(image, **kwargs):
        return chat(builder, user(part(encoded(image))), mm_processor_kwargs=kwargs).prompt.media[0].num_rows

    assert num_rows(picture(90, 90)) == num_rows(picture(90, 90), max_image_tokens=9999) == 5 * 64
    assert num_rows(picture(90, 9)) == 5 * 64  # a strip of four
    assert num_rows(picture(90, 90), max_image_tokens=64) == 64
    with pytest.raises(RequestError, match="64 tokens or more"):
        num_rows(picture(), max_image_tokens=63)


@pytest.mark.parametrize(
    ("num_frames", "fps", "options"),
    [(48, 10, {}), (1, 25, {}), (100, Fraction(30000, 1001), {"fps": 2}), (800, 10, {"max_frames": 5})],
)
def test_a_video_equals_transformers(video_builder, smolvlm2, tmp_path, num_frames, fps, options):
    scene = CAT.resize((120, 80))
    (tmp_path / "a.mp4").write_bytes(clip([scene.rotate(at) for at in range(num_frames)], fps, g=20, preset="veryfast"))
    sampling = {"fps": options.get("fps", 1), "num_frames": options.get("max_frames", 64)}
    processor = reference(smolvlm2)
    frames, metadata = load_video(
        str(tmp_path / "a.mp4"),
        backend="pyav",
        sample_indices_fn=lambda metadata, **_: processor.video_processor.sample_frames(metadata, **sampling),
    )
    for before, after in (([], ["Describe it."]), (["Look: "], [])):
        text = processor.apply_chat_template(user(*before, {"type": "video"}, *after), add_generation_prompt=True)
        expected = processor(text=text, videos=[[frames]], video_metadata=[[metadata]], return_tensors="pt")
        prepared = chat(video_builder, user(*before, part(str(tmp_path / "a.mp4"), "video", **options), *after))
        assert_equal_to_transformers(prepared, expected)


def test_frames_are_labelled_with_their_real_times(video_builder):
    prepared = chat(
        video_builder, user(part(clip(numbered_frames(3), times=[0, 0.1, 65], bf=0), "video", max_frames=99))
    )
    text = video_builder.backend.decode(prepared.prompt.token_ids)
    assert "three frames from a 0:01:05" in text and text.count("00:00:") == 2 and "Frame from 01:05:" in text


def test_the_flags_set_the_rate_and_cap_the_frames(smolvlm2):
    builder, video = make_builder(smolvlm2, video_fps=2, video_max_frames=5), clip(numbered_frames(20))

    def num_frames(**kwargs):
        return chat(builder, user(part(video, "video")), mm_processor_kwargs=kwargs).prompt.media[0].num_rows // 64

    assert [num_frames(), num_frames(fps=1), num_frames(fps=10, max_frames=99), num_frames(max_frames=1)] == [
        4,
        2,
        5,
        1,
    ]


def test_counts_are_spelled_as_by_num2words():
    assert [spell(count) for count in range(4097)] == [num2words(count) for count in range(4097)]


def test_raw_text_and_token_ids_give_the_prompt_that_messages_give(video_builder):
    frames = numbered_frames(2)
    messages = user({"type": "video", "video": frames}, "Is", {"type": "image", "image": CAT}, "in it?")
    expected = chat(video_builder, messages, mm_processor_kwargs=ONE_TILE)
    options = {"multi_modal_data": {"image": [CAT], "video": frames}, "mm_processor_kwargs": ONE_TILE}
    assert [(item.modality, item.num_rows) for item in expected.prompt.media] == [("video", 128), ("image", 64)]
    assert asyncio.run(video_builder.from_text(expected.text, **options)).prompt == expected.prompt
    for ids in (video_builder.backend.encode(expected.text).ids, expected.prompt.token_ids):
        assert asyncio.run(video_builder.from_token_ids(ids, **options)).prompt == expected.prompt


@pytest.mark.parametrize("text", ["none", "<image><image>"])
def test_a_raw_prompt_needs_one_placeholder_an_item(video_builder, text):
    options = {"multi_modal_data": {"image": CAT}, "mm_processor_kwargs": ONE_TILE}
    with pytest.raises(RequestError, match="each item needs exactly one"):
        asyncio.run(video_builder.from_text(text, **options))
    with pytest.raises(RequestError, match="each item needs exactly one"):
        asyncio.run(video_builder.from_token_ids(video_builder.backend.encode(text).ids, **options))
