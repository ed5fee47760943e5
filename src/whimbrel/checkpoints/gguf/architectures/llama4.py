"""Llama 4 and its projector."""

from whimbrel.checkpoints.gguf.architectures.decoder import (
    ATTENTION_NAMES,
    EXPERT_NAMES,
    MLP_NAMES,
    Conversion,
    Decoder,
)
from whimbrel.checkpoints.gguf.architectures.projector import Projector
from whimbrel.checkpoints.gguf.tensors import within

_SHARED_EXPERT = {f"{name}_shexp": f"shared_expert.{original}" for name, original in MLP_NAMES.items()}
_FEED_FORWARD = MLP_NAMES | EXPERT_NAMES | _SHARED_EXPERT | {"ffn_gate_inp": "router"}
NAMES = {
    "token_embd": "language_model.model.embed_tokens",
    "output_norm": "language_model.model.norm",
    "output": "language_model.lm_head",
    **within("blk.{}.", "language_model.model.layers.{}.", ATTENTION_NAMES | {"ffn_norm": "post_attention_layernorm"}),
    **within("blk.{}.", "language_model.model.layers.{}.feed_forward.", _FEED_FORWARD),
}
_VISION_LAYER = {
    "ln1": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_out": "self_attn.o_proj",
    "ln2": "post_attention_layernorm",
    "attn_post_norm": "post_attention_layernorm",  # the same, as newer converters name it
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}
_TOWER_NAMES = {
    "v.patch_embd": "vision_model.patch_embedding.linear",
    "v.class_embd": "vision_model.class_embedding",
    "v.position_embd.weight": "vision_model.positional_embedding_vlm",
    "v.pre_ln": "vision_model.layernorm_pre",
    "v.post_ln": "vision_model.layernorm_post",
    "mm.model.mlp.1": "vision_model.vision_adapter.mlp.fc1",
    "mm.model.mlp.2": "vision_model.vision_adapter.mlp.fc2",
    "mm.model.fc": "multi_modal_projector.linear_1",
    **within("v.blk.{}.", "vision_model.model.layers.{}.", _VISION_LAYER),
}
_MAVERICK_EXPERTS = 128


def text(decoder: Decoder) -> Conversion:
    """Chunks, the layers without RoPE and the scaling of queries have no keys, and are transformers' defaults."""
    if "attention.sliding_window" in decoder.keys:
        raise decoder.keys.wrong("attention.sliding_window", "absent, as in Scout and Maverick")
    config = decoder.uniform_config()
    config |= {
        "model_type": "llama4_text",
        "intermediate_size_mlp": config["intermediate_size"],
        "intermediate_size": decoder.same_in_all_layers("expert_feed_forward_length"),
        "num_local_experts": decoder.keys.integer("expert_count"),
        "num_experts_per_tok": decoder.keys.integer("expert_used_count"),
        "interleave_moe_layer_step": decoder.keys.integer("interleave_moe_layer_step"),
        "use_qk_norm": decoder.num_experts != _MAVERICK_EXPERTS,  # llama.cpp's rule, for want of a key
    }
    if "attention.rope_pattern" in decoder.keys:
        config["no_rope_layers"] = decoder.keys.per_layer("attention.rope_pattern", decoder.num_layers, lowest=0)
    return Conversion(
        {"model_type": "llama4", "text_config": config, "vision_config": None}, decoder.tensors.renamed(NAMES)
    )


def with_tower(decoder: Decoder, text: Conversion, projector: Projector) -> Conversion:
    side = projector.image_size
    output_width, inner_width = projector.tensors.shape("mm.model.mlp.2.weight", 2)
    vision = projector.encoder_config() | {
        "image_size": side,
        "norm_eps": projector.eps,
        "pixel_shuffle_ratio": 1 / projector.vision.integer("projector.scale_factor"),
        "projector_input_dim": inner_width,
        "projector_output_dim": output_width,
        "vision_output_dim": output_width,
    }
    settings = projector.normalization() | {"size": {"height": side, "width": side}}
    tensors = text.tensors | projector.tensors.renamed(_TOWER_NAMES)
    return Conversion(text.config | {"vision_config": vision}, tensors, {"preprocessor_config.json": settings})
