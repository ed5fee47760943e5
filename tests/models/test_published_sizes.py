"""With the sizes and options of a published model, each text family has that model's number of parameters."""

import pytest

from tests.models.published import count_parameters


def sized(model_type, vocab, width, inner_width, layers, heads, kv_heads, **others):
    return dict(model_type=model_type, vocab_size=vocab, hidden_size=width, intermediate_size=inner_width,
                num_hidden_layers=layers, num_attention_heads=heads, num_key_value_heads=kv_heads,
                **others)  # fmt: skip


GRANITE = dict(
    attention_multiplier=1 / 64, embedding_multiplier=12.0, residual_multiplier=0.22, tie_word_embeddings=True
)
PUBLISHED = {
    "gpt-oss-20b": (20_914_757_184, sized(
        "gpt_oss", 201088, 2880, 2880, 24, 64, 8, head_dim=64, num_local_experts=32, num_experts_per_tok=4,
        layer_types=["sliding_attention", "full_attention"] * 12, sliding_window=128, rope_theta=150000,
        rope_scaling=dict(rope_type="yarn", factor=32.0, original_max_position_embeddings=4096, truncate=False))),
    "gemma-2-2b": (2_614_341_888, sized(
        "gemma2", 256000, 2304, 9216, 26, 8, 4, head_dim=256, hidden_act="gelu_pytorch_tanh", eos_token_id=[1, 107])),
    "gemma-3-1b": (999_885_952, sized(
        "gemma3_text", 262144, 1152, 6912, 26, 4, 1, head_dim=256, sliding_window=512, sliding_window_pattern=6,
        rope_local_base_freq=10000, rope_theta=1000000, rope_scaling=None, attn_logit_softcapping=None)),
    "Mistral-7B-v0.3": (7_248_023_552, sized("mistral", 32768, 4096, 14336, 32, 32, 8, sliding_window=None)),
    "Ministral-8B": (8_019_808_256, sized(
        "ministral", 131072, 4096, 12288, 36, 32, 8, head_dim=128, sliding_window=32768,
        layer_types=["full_attention", *["sliding_attention"] * 3] * 9)),
    "the decoder of Ministral-3-3B": (3_429_006_336, sized(
        "ministral3", 131072, 3072, 9216, 26, 32, 8, head_dim=128, tie_word_embeddings=True,
        rope_parameters=dict(type="yarn", rope_theta=1e6, factor=16.0, original_max_position_embeddings=16384,
                             mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1))),
    "Mixtral-8x7B": (46_702_792_704, sized("mixtral", 32000, 4096, 14336, 32, 32, 8, num_local_experts=8)),
    "Phi-3-mini-4k": (3_821_079_552, sized("phi3", 32064, 3072, 8192, 32, 32, 32, sliding_window=2047)),
    "phi-4": (14_659_507_200, sized("phi3", 100352, 5120, 17920, 40, 40, 10, max_position_embeddings=16384)),
    "Phi-4-mini": (3_836_021_760, sized(
        "phi3", 200064, 3072, 8192, 32, 24, 8, tie_word_embeddings=True, partial_rotary_factor=0.75,
        max_position_embeddings=131072, original_max_position_embeddings=4096, sliding_window=262144,
        rope_scaling=dict(type="longrope", short_factor=[1.0] * 48, long_factor=[2.0] * 48))),
    "SmolLM3-3B": (3_075_098_624, sized("smollm3", 128256, 2048, 11008, 36, 16, 4, no_rope_layers=[1, 1, 1, 0] * 9)),
    "granite-3.3-2b": (2_533_539_840, sized("granite", 49159, 2048, 8192, 40, 32, 8, **GRANITE)),
    "granite-3.1-1b-a400m": (1_334_628_352, sized(
        "granitemoe", 49155, 1024, 512, 24, 16, 8, num_local_experts=32, num_experts_per_tok=8, **GRANITE)),
    "GLM-4.7-Flash, without its layer for a second token": (29_943_393_920, sized(
        "glm4_moe_lite", 154880, 2048, 10240, 47, 20, 20, q_lora_rank=768, kv_lora_rank=512, qk_nope_head_dim=192,
        qk_rope_head_dim=64, v_head_dim=256, n_routed_experts=64, n_shared_experts=1, moe_intermediate_size=1536,
        first_k_dense_replace=1, num_nextn_predict_layers=1, partial_rotary_factor=1.0, rope_scaling=None)),
    "gpt2": (124_439_808, dict(model_type="gpt2", n_embd=768, n_layer=12, n_head=12, n_positions=1024, n_ctx=1024)),
}  # fmt: skip


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_model_has_its_published_size(name):
    count, config = PUBLISHED[name]
    assert count_parameters(config) == count
