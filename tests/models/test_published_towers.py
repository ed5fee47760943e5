"""With the sizes and options of a published model, each family with a tower has that model's number of parameters."""

import pytest

from tests.models.published import count_parameters
from tests.models.test_published_sizes import sized

MROPE = dict(rope_theta=5e6, rope_scaling=dict(rope_type="default", mrope_interleaved=True, mrope_section=[24, 20, 20]))
QWEN35 = dict(head_dim=256, full_attention_interval=4, linear_key_head_dim=128, linear_value_head_dim=128,
              linear_num_key_heads=16, rope_parameters=dict(rope_type="default", rope_theta=1e7,
              partial_rotary_factor=0.25, mrope_interleaved=True, mrope_section=[11, 11, 10]))  # fmt: skip
LARGE_TOWER = dict(depth=27, hidden_size=1152, intermediate_size=4304, num_heads=16, num_position_embeddings=2304)
PIXTRAL = dict(model_type="pixtral", hidden_size=1024, intermediate_size=4096, num_hidden_layers=24, head_dim=64,
               num_attention_heads=16, patch_size=14, image_size=1540, hidden_act="silu", rope_theta=1e4)  # fmt: skip
PUBLISHED = {
    "Qwen3-VL-2B": (2_127_532_032, dict(
        model_type="qwen3_vl", tie_word_embeddings=True,
        text_config=sized("qwen3_vl_text", 151936, 2048, 6144, 28, 16, 8, head_dim=128, **MROPE),
        vision_config=dict(depth=24, hidden_size=1024, intermediate_size=4096, deepstack_visual_indexes=[5, 11, 17]))),
    "Qwen3-VL-30B-A3B": (31_070_754_032, dict(
        model_type="qwen3_vl_moe", tie_word_embeddings=False,
        text_config=sized("qwen3_vl_moe_text", 151936, 2048, 6144, 48, 32, 4, head_dim=128, num_experts=128,
                          num_experts_per_tok=8, moe_intermediate_size=768, mlp_only_layers=[], **MROPE),
        vision_config=LARGE_TOWER | dict(deepstack_visual_indexes=[8, 16, 24]))),
    "Qwen3.5-9B, without its block for a second token": (9_409_813_744, dict(
        model_type="qwen3_5", tie_word_embeddings=False,
        text_config=sized("qwen3_5_text", 248320, 4096, 12288, 32, 16, 4, linear_num_value_heads=32, **QWEN35),
        vision_config=LARGE_TOWER | dict(deepstack_visual_indexes=[]))),
    "Qwen3.5-35B-A3B, likewise": (35_107_181_936, dict(
        model_type="qwen3_5_moe", tie_word_embeddings=False,
        text_config=sized("qwen3_5_moe_text", 248320, 2048, 512, 40, 16, 2, linear_num_value_heads=32, num_experts=256,
                          num_experts_per_tok=8, moe_intermediate_size=512, shared_expert_intermediate_size=512,
                          **QWEN35),
        vision_config=LARGE_TOWER | dict(deepstack_visual_indexes=[]))),
    "LFM2-VL-450M": (450_822_656, dict(
        model_type="lfm2_vl", projector_hidden_size=2560, downsample_factor=2,
        text_config=sized("lfm2", 65536, 1024, 6656, 16, 16, 8, full_attn_idxs=[2, 5, 8, 10, 12, 14]),
        vision_config=dict(model_type="siglip2_vision_model", hidden_size=768, intermediate_size=3072, num_patches=256,
                           num_hidden_layers=12, num_attention_heads=12, patch_size=16, vision_use_head=False))),
    "gemma-3-4b": (4_300_079_472, dict(
        model_type="gemma3", mm_tokens_per_image=256, eos_token_id=[1, 106],
        text_config=dict(model_type="gemma3_text", hidden_size=2560, intermediate_size=10240, num_hidden_layers=34,
                         sliding_window=1024, rope_scaling=dict(rope_type="linear", factor=8.0)),
        vision_config=dict(model_type="siglip_vision_model", hidden_size=1152, intermediate_size=4304, image_size=896,
                           num_hidden_layers=27, num_attention_heads=16, patch_size=14, vision_use_head=False))),
    "Mistral-Small-3.2": (24_011_361_280, dict(
        model_type="mistral3", tie_word_embeddings=False, spatial_merge_size=2, vision_config=PIXTRAL,
        text_config=sized("mistral", 131072, 5120, 32768, 40, 32, 8, head_dim=128, sliding_window=None))),
    "Ministral-3-3B": (3_849_090_048, dict(
        model_type="mistral3", vision_feature_layer=-1, vision_config=PIXTRAL,
        text_config=sized("ministral3", 131072, 3072, 9216, 26, 32, 8, head_dim=128, tie_word_embeddings=True))),
    "LightOnOCR-1B": (1_005_647_872, dict(
        model_type="mistral3", multimodal_projector_bias=False, vision_config=PIXTRAL,
        text_config=sized("qwen3", 151936, 1024, 3072, 28, 16, 8, head_dim=128, tie_word_embeddings=True))),
}  # fmt: skip


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_builds_with_its_number_of_parameters(name):
    expected, config = PUBLISHED[name]
    assert count_parameters(config) == expected
