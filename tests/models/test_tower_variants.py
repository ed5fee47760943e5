import pytest

from tests.models.adapters import small_checkpoint
from tests.models.image_families import QUESTION, noise, prepare, reference_inputs
from tests.models.tower_families import VARIANTS, TowerFamily


@pytest.mark.parametrize("name", VARIANTS)
def test_two_images_in_small_steps_match_transformers(tmp_path_factory, name):
    folder, parts = small_checkpoint(tmp_path_factory, name), [noise(300, 190), "and", noise(60, 90), QUESTION]
    prepared, inputs = prepare(folder, *parts), reference_inputs(folder, *parts)
    TowerFamily().assert_matches(folder, prepared, inputs, max_num_batched_tokens=16)
