"""LFM2, dense and with experts."""

from typing import Any

from whimbrel.checkpoints.gguf.architectures.decoder import ATTENTION_NAMES, Conversion, Decoder
from whimbrel.checkpoints.gguf.architectures.hybrid import hybrid_sizes, layers_with, where_present
from whimbrel.checkpoints.gguf.tensors import within

_MLP = {"ffn_gate": "w1", "ffn_up": "w3", "ffn_down": "w2"}
_EXPERTS = {f"{name}_exps": f"experts.{original}" for name, original in _MLP.items()}
_LAYER = {
    **ATTENTION_NAMES,
    "attn_norm": "operator_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    "ffn_norm": "ffn_norm",
    **{f"shortconv.{name}": f"conv.{name}" for name in ("in_proj", "conv", "out_proj")},
    **within("", "feed_forward.", _MLP | _EXPERTS | {"ffn_gate_inp": "gate", "exp_probs_b.bias": "expert_bias"}),
}
NAMES = {
    "token_embd": "model.embed_tokens",
    "token_embd_norm": "model.embedding_norm",
    "output_norm": "model.embedding_norm",  # Ollama's
    "output": "lm_head",
    **within("blk.{}.", "model.layers.{}.", _LAYER),
}


def text(decoder: Decoder) -> Conversion:
    keys, convolving = decoder.keys, layers_with(decoder, "shortconv.conv.weight")
    config: dict[str, Any] = hybrid_sizes(decoder) | {
        "model_type": "lfm2",
        "layer_types": ["conv" if layer in convolving else "full_attention" for layer in range(decoder.num_layers)],
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": keys.integer("shortconv.l_cache"),
        "conv_bias": bool(layers_with(decoder, "shortconv.conv.bias")),
        "rope_parameters": decoder.rope_parameters(),
    }
    for layer in range(decoder.num_layers):
        decoder.split_qkv(layer, config["num_key_value_heads"], decoder.head_dim)
    if decoder.num_experts:
        config |= {
            "model_type": "lfm2_moe",
            "num_dense_layers": keys.integer("leading_dense_block_count", 0, lowest=0),
            "num_experts": decoder.num_experts,
            "num_experts_per_tok": keys.integer("expert_used_count", highest=decoder.num_experts),
            "moe_intermediate_size": where_present(decoder, "expert_feed_forward_length"),
            "use_expert_bias": bool(layers_with(decoder, "exp_probs_b.bias")),
            "routed_scaling_factor": keys.positive("expert_weights_scale", 1),
        }
    return Conversion(config, decoder.tensors.renamed(NAMES))
