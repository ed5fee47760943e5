import numpy as np
import pytest
from PIL import Image

from tests.models.adapters import small_checkpoint
from tests.models.image_families import QUESTION, noise, prepare, reference_inputs
from tests.models.tiny_lfm2_vl import CONFIGS
from tests.models.tower_families import TowerFamily, with_slow_variants


@pytest.fixture(scope="module", params=with_slow_variants(CONFIGS))
def folder(request, tmp_path_factory):
    return small_checkpoint(tmp_path_factory, request.param)


class TestLfm2VL(TowerFamily):
    sizes = ((300, 190), (70, 130), (20, 30))  # cut into tiles, left whole, and enlarged
    adapted_modules = ("patch_embedding", "q_proj", "fc1", "linear_1", "in_proj", "w1")

    def their_pixels(self, inputs):
        return inputs["pixel_values"][inputs["pixel_attention_mask"].bool()]

    @pytest.mark.parametrize("size", [(1, 1), (40, 2), (8, 100)])
    def test_odd_images_match_transformers(self, folder, size):
        """transformers fails on thinner ones, which the test of the cap sends."""
        super().test_odd_images_match_transformers(folder, size)

    @pytest.mark.parametrize("options", [{"do_image_splitting": False}, {"max_tiles": 3, "use_thumbnail": True}])
    def test_options_match_transformers(self, folder, options):
        parts = [noise(300, 190), QUESTION]
        self.assert_matches(folder, prepare(folder, *parts, **options), reference_inputs(folder, *parts, **options))


def test_pictures_of_many_shapes_are_cut_as_in_transformers(folder):
    sizes = [*np.random.default_rng(0).integers(60, 330, (12, 2)).tolist(), (200, 200), (384, 192), (170, 170)]
    images = [Image.new("RGB", tuple(size)) for size in sizes]
    assert prepare(folder, *images).prompt.token_ids == reference_inputs(folder, *images)["input_ids"][0].tolist()


def test_low_detail_takes_the_fewest_tokens(folder):
    assert prepare(folder, noise(300, 300), detail="low").prompt.media[0].num_rows == 4
