import pytest
import torch
from transformers.video_utils import VideoMetadata

from tests.driving import answer
from tests.models.adapters import small_checkpoint
from tests.models.image_families import (
    QUESTION,
    ImageFamily,
    make_engine,
    noise,
    prepare,
    reference_inputs,
)
from tests.models.oracle import reference_logprobs
from tests.models.tiny_qwen2_vl import CONFIGS, ID, TEXT, write
from tests.prompts.factories import assert_same_media, clip, encoded, part
from whimbrel.core.errors import RequestError


@pytest.fixture(scope="module", params=CONFIGS)
def folder(request, tmp_path_factory):
    return small_checkpoint(tmp_path_factory, request.param)


def video(frames, **options):
    """Lossless, so that transformers can be given the very frames."""
    return part(clip(frames, format="mov", codec="png", **options), "video")


def frames_of(count, size=(90, 60)):
    return [noise(*size, seed) for seed in range(count)]


class TestQwen2VL(ImageFamily):
    sizes = ((170, 140), (60, 250), (112, 112))  # windows cut short both ways, one column of them, and one whole

    def expected_logprobs(self, folder, token_ids, inputs):
        ids = torch.tensor([token_ids])
        kinds = (ids == ID["<|image_pad|>"]) + 2 * (ids == ID["<|video_pad|>"])
        kinds[:, inputs["mm_token_type_ids"].shape[1] :] = 0
        return reference_logprobs(folder, token_ids, **inputs | {"mm_token_type_ids": kinds})

    @pytest.mark.parametrize("count, rate, fps", [(40, 10, 2), (47, 10, 2), (40, 10, 0.5), (30, 10, 5)])
    def test_a_sampled_clip_beside_an_image_matches_transformers(self, folder, count, rate, fps):
        frames, image = frames_of(count), noise(60, 90)
        prepared = prepare(folder, video(frames, fps=rate), "and", image, QUESTION, fps=fps)
        sampling = {"do_sample_frames": True, "fps": fps, "video_metadata": [VideoMetadata(count, rate)]}
        inputs = reference_inputs(folder, frames, "and", image, QUESTION, **sampling, cap_pixels_per_frame=False)
        self.assert_matches(folder, prepared, inputs, max_num_batched_tokens=16)

    @pytest.mark.parametrize("count", [1, 3])
    def test_the_last_frame_of_a_short_clip_is_repeated(self, folder, count):
        frames = frames_of(count)
        options = {"video_metadata": [VideoMetadata(count, 1)], "cap_pixels_per_frame": False}
        inputs = reference_inputs(folder, frames, QUESTION, **options)
        self.assert_matches(folder, prepare(folder, video(frames, fps=1), QUESTION), inputs)

    @pytest.mark.parametrize("least, most", [(3136, 10000), (50000, 90000)])
    def test_min_and_max_pixels_match_transformers(self, folder, least, most):
        parts = [noise(170, 140), QUESTION]
        inputs = reference_inputs(folder, *parts, size={"shortest_edge": least, "longest_edge": most})
        self.assert_matches(folder, prepare(folder, *parts, min_pixels=least, max_pixels=most), inputs)


@pytest.mark.parametrize("size", [(400, 300), (600, 3), (1, 1)])
@pytest.mark.parametrize("most", [1, 3, 20])
def test_an_image_never_passes_max_image_tokens(folder, size, most):
    assert 1 <= prepare(folder, noise(*size), max_image_tokens=most).prompt.media[0].num_rows <= most


def test_each_page_of_a_file_gets_the_templates_marks(folder):
    first, second = noise(60, 90), noise(90, 60)
    pages = part(encoded(first, "TIFF", save_all=True, append_images=[second]))
    assert_same_media(prepare(folder, pages, QUESTION), prepare(folder, first, second, QUESTION))


def test_low_detail_takes_256_tokens(folder):
    assert prepare(folder, noise(896, 896), detail="low").prompt.media[0].num_rows == 256


def test_a_long_clip_shrinks_to_fit_the_context(folder):
    prepared = prepare(folder, video([noise(280, 280)] * 80, fps=2), QUESTION)
    assert prepared.tensors[prepared.prompt.media[0].digest]["frames"].shape == (80, 3, 252, 252)
    assert len(prepared.prompt.token_ids) < TEXT["max_position_embeddings"]


def test_an_aspect_ratio_over_200_is_refused(folder):
    with pytest.raises(RequestError, match=r"499x1.*at most 200"):
        prepare(folder, noise(499, 1))


def test_frames_at_uneven_times_get_their_own_time_positions(tmp_path_factory):
    folder = small_checkpoint(tmp_path_factory, "qwen2_5_vl")
    prompt = prepare(folder, video(frames_of(3, (56, 56)), times=[0, 0.1, 5])).prompt
    item = prompt.media[0]
    assert [time - item.start for time in prompt.positions[0][item.start : item.end]] == [0] * 4 + [10] * 4


def test_the_names_of_transformers_modules_load_too(folder, tmp_path):
    nested = write(folder.name.rstrip("0123456789"), tmp_path, names=())
    prepared = prepare(folder, noise(60, 90), QUESTION)
    one, other = (answer(make_engine(each), prepared.prompt, prepared.tensors) for each in (folder, nested))
    assert one == other
