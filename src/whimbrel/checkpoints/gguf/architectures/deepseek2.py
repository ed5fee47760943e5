"""GLM-4.7-Flash, whose files have the architecture of DeepSeek's models."""

from whimbrel.checkpoints.gguf.architectures.decoder import (
    DECODER_NAMES,
    MAX_HEAD_DIM,
    SHARED_EXPERT_NAMES,
    Conversion,
    Decoder,
)
from whimbrel.checkpoints.gguf.architectures.hybrid import num_main_layers
from whimbrel.checkpoints.gguf.tensors import within
from whimbrel.core.errors import StartupError

_ATTENTION_NAMES = {
    "attn_q_a": "q_a_proj",
    "attn_q_a_norm": "q_a_layernorm",
    "attn_q_b": "q_b_proj",
    "attn_kv_a_mqa": "kv_a_proj_with_mqa",
    "attn_kv_a_norm": "kv_a_layernorm",
    "attn_k_b": "k_b_proj",
    "attn_v_b": "v_b_proj",
}
NAMES = {
    **DECODER_NAMES,
    **within("blk.{}.", "model.layers.{}.self_attn.", _ATTENTION_NAMES),
    **within("blk.{}.", "model.layers.{}.mlp.shared_experts.", SHARED_EXPERT_NAMES),
    "blk.{}.exp_probs_b.bias": "model.layers.{}.mlp.gate.e_score_correction_bias",
}
_SIGMOID = 2


def text(decoder: Decoder) -> Conversion:
    keys, num_layers = decoder.keys, num_main_layers(decoder)
    _check_is_supported(decoder)
    for layer in range(num_layers, decoder.num_layers):
        decoder.tensors.drop(rf"blk\.{layer}\..*")
    stretch = {"mscale": 1.0, "mscale_all_dim": 10 * keys.number("rope.scaling.yarn_log_multiplier", 0)}
    config = decoder.sizes() | {
        "model_type": "glm4_moe_lite",
        "num_hidden_layers": num_layers,
        "intermediate_size": decoder.same_in_all_layers("feed_forward_length"),
        "rope_parameters": decoder.rope_parameters() | stretch,
        "q_lora_rank": keys.integer("attention.q_lora_rank", 0, lowest=0) or None,
        "kv_lora_rank": keys.integer("attention.kv_lora_rank", highest=MAX_HEAD_DIM),
        "qk_rope_head_dim": decoder.rotary_dim,
        "qk_nope_head_dim": keys.integer("attention.key_length_mla", highest=MAX_HEAD_DIM) - decoder.rotary_dim,
        "v_head_dim": keys.integer("attention.value_length_mla", highest=MAX_HEAD_DIM),
        "first_k_dense_replace": keys.integer("leading_dense_block_count", 0, lowest=0),
        "moe_intermediate_size": decoder.same_in_all_layers("expert_feed_forward_length"),
        "n_routed_experts": keys.integer("expert_count"),
        "n_shared_experts": keys.integer("expert_shared_count", 0, lowest=0),
        "num_experts_per_tok": keys.integer("expert_used_count", highest=decoder.num_experts),
        "n_group": keys.integer("expert_group_count", 1, lowest=0) or 1,
        "topk_group": keys.integer("expert_group_used_count", 1, lowest=0) or 1,
        "norm_topk_prob": keys.flag("expert_weights_norm", False),
        "routed_scaling_factor": keys.number("expert_weights_scale", 0) or 1.0,
    }
    return Conversion(config, decoder.tensors.renamed(NAMES))


def _check_is_supported(decoder: Decoder) -> None:
    """GLM's config does not name its gating, so neither do its files. Only sigmoid routers have a bias."""
    has_bias = bool(decoder.tensors.matching(r"blk\.\d+\.exp_probs_b\.bias"))
    is_sigmoid = decoder.keys.integer("expert_gating_func", 0, lowest=0) in (0, _SIGMOID)
    if not (has_bias and is_sigmoid) or "attention.temperature_scale" in decoder.keys:
        raise StartupError(
            f"{decoder.path} is a deepseek2 that routes by softmax, as DeepSeek-V2 does, or that scales its queries. "
            "Of this architecture, only models like GLM-4.7-Flash are supported."
        )
