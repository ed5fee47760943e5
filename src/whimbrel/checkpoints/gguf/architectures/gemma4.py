"""Gemma 4's decoder."""

from typing import Any

from whimbrel.checkpoints.gguf.architectures.decoder import (
    ATTENTION_NAMES,
    MAX_HEAD_DIM,
    MLP_NAMES,
    Conversion,
    Decoder,
)
from whimbrel.checkpoints.gguf.tensors import within
from whimbrel.core.errors import StartupError

_LAYER = {
    **ATTENTION_NAMES,
    **within("", "mlp.", MLP_NAMES),
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_up_exps.weight": "experts.gate_up_proj",
    "ffn_down_exps.weight": "experts.down_proj",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_BODY = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    **within("blk.{}.", "layers.{}.", _LAYER),
}
NAMES = within("", "model.language_model.", _BODY) | {"output": "lm_head"}
_STANDS_STILL = 1e20  # a divisor above it marks a pair that is not rotated


def text(decoder: Decoder) -> Conversion:
    keys = decoder.keys
    per_layer_width = keys.integer("embedding_length_per_layer_input", 0, lowest=0)
    inner_widths = keys.per_layer("feed_forward_length", decoder.num_layers)
    own = decoder.sizes() | _attention(decoder) | _experts(decoder)
    own |= {
        "intermediate_size": inner_widths[0],
        "use_double_wide_mlp": inner_widths[-1] != inner_widths[0],
        "hidden_size_per_layer_input": per_layer_width,
        "vocab_size_per_layer_input": own["vocab_size"],
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
        "pad_token_id": decoder.vocabulary.named_id("padding_token_id") or 0,
        # There is no key for it. Of the published models, only the E-series sees a picture causally.
        "use_bidirectional_attention": None if per_layer_width else "vision",
    }
    config = {"model_type": "gemma4", "text_config": own, "tie_word_embeddings": own["tie_word_embeddings"]}
    config |= {"vision_config": None, "audio_config": None}
    for modality in ("image", "audio", "video"):
        config[f"{modality}_token_id"] = decoder.vocabulary.added_ids.get(f"<|{modality}|>")
    return Conversion(config, decoder.tensors.renamed(NAMES))


def _attention(decoder: Decoder) -> dict[str, Any]:
    """Keys without `_swa` are those of the layers that see everything."""
    keys = decoder.keys / "attention"
    slides = keys.per_layer("sliding_window_pattern", decoder.num_layers, lowest=0)
    kv_heads = keys.per_layer("head_count_kv", decoder.num_layers)
    sliding_head_dim = keys.integer("key_length_swa", highest=MAX_HEAD_DIM)
    if set(slides) != {0, 1}:
        raise keys.wrong("sliding_window_pattern", "true for some layers and false for the others")
    for layer, is_sliding in enumerate(slides):
        decoder.split_qkv(layer, kv_heads[layer], sliding_head_dim if is_sliding else decoder.head_dim)
    first_sliding, first_full = slides.index(1), slides.index(0)
    full_sizes = {"head_dim": decoder.head_dim, "num_key_value_heads": kv_heads[first_full]}
    return {
        "layer_types": ["sliding_attention" if is_sliding else "full_attention" for is_sliding in slides],
        "sliding_window": keys.integer("sliding_window"),
        "head_dim": sliding_head_dim,
        "num_key_value_heads": kv_heads[first_sliding],
        "per_layer_config": {str(layer): full_sizes for layer, is_sliding in enumerate(slides) if not is_sliding},
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in decoder.tensors,
        "num_kv_shared_layers": keys.integer("shared_kv_layers", 0, lowest=0, highest=decoder.num_layers - 1),
        "rope_parameters": {
            "sliding_attention": {
                "rope_type": "default",
                "rope_theta": decoder.keys.positive("rope.freq_base_swa", 1e4),
            },
            "full_attention": _proportional_rope(decoder),
        },
    }


def _proportional_rope(decoder: Decoder) -> dict[str, Any]:
    divisors = decoder.rope_divisors("rope_freqs.weight")
    num_turning = divisors.count(1)
    if any(divisor < _STANDS_STILL for divisor in divisors[num_turning:]):
        raise StartupError(f"The tensor rope_freqs.weight in {decoder.path} is not as Gemma 4 has it.")
    return {
        "rope_type": "proportional",
        "rope_theta": decoder.keys.positive("rope.freq_base", 1e6),
        "partial_rotary_factor": min(1.0, (num_turning + 0.5) / len(divisors)),  # it is multiplied and rounded down
    }


def _experts(decoder: Decoder) -> dict[str, Any]:
    if not decoder.num_experts:
        return {}
    for gate in decoder.tensors.matching(r"blk\.\d+\.ffn_gate_exps\.weight"):
        decoder.tensors.join_experts(gate.replace("gate", "gate_up"), gate, gate.replace("gate", "up"))
    return {
        "enable_moe_block": True,
        "num_experts": decoder.num_experts,
        "top_k_experts": decoder.keys.integer("expert_used_count", highest=decoder.num_experts),
        "moe_intermediate_size": decoder.same_in_all_layers("expert_feed_forward_length"),
    }
