import shutil

import pytest

from tests.driving import answer
from tests.models.adapters import small_checkpoint
from tests.models.image_families import QUESTION, make_engine, noise, prepare, reference_inputs, write_tokenizer
from tests.models.tiny_gemma3 import SPECIAL, TOKENS_PER_IMAGE, write
from tests.models.tower_families import TowerFamily
from whimbrel.core.errors import RequestError

CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 40}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return small_checkpoint(tmp_path_factory, "gemma3_vision")


class TestGemma3(TowerFamily):
    sizes = ((170, 140), (60, 250), (126, 126))
    fewest_tokens = TOKENS_PER_IMAGE
    adapted_modules = ("q_proj", "out_proj", "fc2", "up_proj")

    @pytest.mark.parametrize(
        "size, options, num_crops",
        [
            ((130, 100), {}, 2),
            ((50, 161), {}, 3),
            ((500, 45), {}, 4),
            ((500, 45), {"pan_and_scan_max_num_crops": 7}, 7),
            ((110, 100), {}, 0),
            ((130, 100), {"pan_and_scan_min_ratio_to_activate": 1.5}, 0),
            ((200, 30), {}, 0),
        ],
    )
    def test_pan_and_scan_matches_transformers(self, folder, size, options, num_crops):
        parts, options = ["See", noise(*size), QUESTION], CROPS | options
        prepared = prepare(folder, *parts, **options)
        assert len(prepared.prompt.spans) == 1 + num_crops
        self.assert_matches(folder, prepared, reference_inputs(folder, *parts, **options), max_num_batched_tokens=20)


@pytest.mark.parametrize("options, num_views", [({"max_image_tokens": 44}, 4), ({"max_image_tokens": 26}, 1)])
def test_crops_give_way_to_max_image_tokens(folder, options, num_views):
    prepared = prepare(folder, noise(500, 45), **CROPS, **options)
    assert prepared.prompt.media[0].num_rows == num_views * TOKENS_PER_IMAGE


def test_a_cap_below_one_view_is_refused(folder):
    with pytest.raises(RequestError, match="takes 9 tokens or more"):
        prepare(folder, noise(50, 45), max_image_tokens=8)


def test_a_cache_hit_that_ends_inside_an_image_gives_the_same_bits(folder):
    """A shorter prompt's last whole block ends at each place in turn."""
    warm, cold = make_engine(folder), make_engine(folder, enable_prefix_caching=False)
    for length in range(0, 16, 3):
        first, second = (prepare(folder, "x" * length, noise(50, 45), text) for text in ("A", QUESTION))
        answer(warm, first.prompt, first.tensors)
        assert answer(warm, second.prompt, second.tensors) == answer(cold, second.prompt, second.tensors)


def test_the_names_of_transformers_modules_load_too(folder, tmp_path):
    prepared = prepare(folder, noise(60, 90), QUESTION)
    folders = folder, write(tmp_path, names=())
    one, other = (answer(make_engine(each), prepared.prompt, prepared.tensors) for each in folders)
    assert one == other


def test_a_vocabulary_that_ends_before_the_image_token_gives_the_same_bits(folder, tmp_path):
    """As a GGUF's may."""
    shorter = shutil.copytree(folder, tmp_path / "shorter")
    write_tokenizer(shorter, SPECIAL[:-1], end="<end_of_turn>", image="<start_of_image>")
    answers = []
    for each in (folder, shorter):
        prepared = prepare(each, noise(60, 90), QUESTION)
        answers.append(answer(make_engine(each), prepared.prompt, prepared.tensors))
    assert answers[0] == answers[1]
