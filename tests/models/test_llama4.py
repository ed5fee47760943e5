import pytest

from tests.models.image_families import (
    QUESTION,
    VOCAB_SIZE,
    ImageFamily,
    noise,
    prepare,
    reference_inputs,
    write_json,
    write_model,
    write_tokenizer,
)
from tests.models.oracle import reference_logprobs
from whimbrel.core.errors import RequestError

SPECIAL = [
    "<|begin_of_text|>",
    "<|eot|>",
    "<|image_start|>",
    "<|image_end|>",
    "<|tile_x_separator|>",
    "<|tile_y_separator|>",
    "<|image|>",
    "<|patch|>",
]
ID = {token: VOCAB_SIZE + at for at, token in enumerate(SPECIAL)}
# The fourth layer has no RoPE, and the fifth shows what it did to every token. Chunks end inside KV blocks.
TEXT = {
    "model_type": "llama4_text",
    "vocab_size": 272,
    "hidden_size": 96,
    "intermediate_size": 72,
    "intermediate_size_mlp": 200,
    "num_hidden_layers": 5,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_local_experts": 5,
    "num_experts_per_tok": 1,
    "attention_chunk_size": 40,
    "floor_scale": 24,
    "attn_scale": 0.3,
    "no_rope_layers": [],
    "max_position_embeddings": 2048,
    "rope_theta": 500.0,
    "bos_token_id": ID["<|begin_of_text|>"],
    "eos_token_id": [ID["<|eot|>"]],
}
VARIANTS = {
    "scout": {
        "use_qk_norm": True,
        "interleave_moe_layer_step": 1,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 16.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 1.0,
            "original_max_position_embeddings": 64,
        },
    },
    "maverick": {"use_qk_norm": False, "interleave_moe_layer_step": 2, "rope_scaling": None},
}
VISION = {
    "model_type": "llama4_vision_model",
    "hidden_size": 48,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 84,
    "patch_size": 14,
    "pixel_shuffle_ratio": 0.5,
    "projector_input_dim": 80,
    "projector_output_dim": 80,
    "vision_output_dim": 80,
    "rope_theta": 10000,
}
ROWS_PER_TILE = 9


@pytest.fixture(scope="module", params=VARIANTS)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    config = {"model_type": "llama4", "text_config": TEXT | VARIANTS[request.param], "vision_config": VISION}
    write_model(folder, config | {"image_token_index": ID["<|patch|>"]})
    start = "<|begin_of_text|>"
    write_tokenizer(folder, SPECIAL, start=start, end="<|eot|>", image="<|image|>", bos_token=start)
    write_json(folder / "processor_config.json", {"processor_class": "Llama4Processor", "patch_size": 14})
    write_json(
        folder / "preprocessor_config.json",
        {
            "image_processor_type": "Llama4ImageProcessorFast",
            "processor_class": "Llama4Processor",
            "max_patches": 16,
            "size": {"height": 84, "width": 84},
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
            "resize_to_max_canvas": False,
        },
    )
    return folder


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
