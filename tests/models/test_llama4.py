import pytest

from tests.models.adapters import small_checkpoint
from tests.models.image_families import (
    QUESTION,
    ImageFamily,
    noise,
    prepare,
    reference_inputs,
)
from tests.models.oracle import reference_logprobs
from tests.models.tiny_llama4 import ROWS_PER_TILE, VARIANTS
from whimbrel.core.errors import RequestError


@pytest.fixture(scope="module", params=VARIANTS)
def folder(request, tmp_path_factory):
    return small_checkpoint(tmp_path_factory, f"llama4_{request.param}")


class TestLlama4(ImageFamily):
    sizes = ((230, 150), (50, 40), (80, 160))  # 2 by 3 tiles, one, and 2 by 1

    def expected_logprobs(self, folder, token_ids, inputs):
        return reference_logprobs(folder, token_ids, **{name: value.float() for name, value in inputs.items()})

    @pytest.mark.parametrize("options", [{"max_patches": 2}, {"max_patches": 4, "resize_to_max_canvas": True}])
    def test_tiling_options_match_transformers(self, folder, options):
        parts = [noise(100, 90), QUESTION]
        self.assert_matches(folder, prepare(folder, *parts, **options), reference_inputs(folder, *parts, **options))


@pytest.mark.parametrize(
    "options, num_tiles", [({"detail": "low"}, 1), ({"max_image_tokens": 26}, 1), ({"max_image_tokens": 45}, 5)]
)
def test_a_token_budget_limits_the_tiles(folder, options, num_tiles):
    assert prepare(folder, noise(400, 400), **options).prompt.media[0].num_rows == num_tiles * ROWS_PER_TILE


def test_a_budget_below_one_tile_is_refused(folder):
    with pytest.raises(RequestError, match="9 tokens or more"):
        prepare(folder, noise(40, 40), max_image_tokens=8)
