"""The hybrids of Mamba2 and attention: Granite 4 and Nemotron-H."""

from dataclasses import replace
from typing import Any

from whimbrel.checkpoints.gguf.architectures.decoder import (
    ATTENTION_NAMES,
    DECODER_NAMES,
    EXPERT_NAMES,
    MLP_NAMES,
    Conversion,
    Decoder,
)
from whimbrel.checkpoints.gguf.architectures.hybrid import (
    MAX_CHANNELS,
    SSM_NAMES,
    hybrid_sizes,
    layers_with,
    num_main_layers,
    restore_decay_logarithms,
    where_present,
)
from whimbrel.checkpoints.gguf.tensors import Tensor, within

_MAMBA = SSM_NAMES | {"ssm_in": "in_proj"}
_SHARED_MLP = MLP_NAMES | {f"{name}_shexp": original for name, original in MLP_NAMES.items()}
GRANITE_NAMES = {
    **DECODER_NAMES,
    **within("blk.{}.", "model.layers.{}.mamba.", _MAMBA),
    **within("blk.{}.", "model.layers.{}.shared_mlp.", _SHARED_MLP),
    **within("blk.{}.", "model.layers.{}.block_sparse_moe.", EXPERT_NAMES | {"ffn_gate_inp": "router.layer"}),
}
_NEMOTRON_MLP = {"ffn_up": "up_proj", "ffn_down": "down_proj"}
_NEMOTRON_MIXERS = {
    **_MAMBA,
    **{name: original.removeprefix("self_attn.") for name, original in ATTENTION_NAMES.items()},
    **_NEMOTRON_MLP,
    **{f"{name}_exps": f"experts.{original}" for name, original in _NEMOTRON_MLP.items()},
    **{f"{name}_shexp": f"shared_experts.{original}" for name, original in _NEMOTRON_MLP.items()},
    "ffn_gate_inp": "gate",
    "exp_probs_b.bias": "gate.e_score_correction_bias",
    "ffn_latent_down": "fc1_latent_proj",
    "ffn_latent_up": "fc2_latent_proj",
}
NEMOTRON_NAMES = {
    "token_embd": "backbone.embeddings",
    "output_norm": "backbone.norm_f",
    "output": "lm_head",
    **within("blk.{}.", "backbone.layers.{}.mixer.", _NEMOTRON_MIXERS),
    "blk.{}.attn_norm": "backbone.layers.{}.norm",
}
_NEMOTRON_KINDS = {"ssm_a": "M", "attn_output.weight": "*", "ffn_gate_inp.weight": "E"}


def granite(decoder: Decoder) -> Conversion:
    keys, recurrent = decoder.keys, layers_with(decoder, "ssm_a")
    num_heads, head_dim = _heads(decoder)
    inner_width = where_present(decoder, "feed_forward_length")
    config = _restored(decoder) | {
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba" if layer in recurrent else "attention" for layer in range(decoder.num_layers)],
        "intermediate_size": inner_width,
        "shared_intermediate_size": keys.integer("expert_shared_feed_forward_length", inner_width),
        "num_local_experts": decoder.num_experts,
        "num_experts_per_tok": keys.integer("expert_used_count", 0, lowest=0, highest=decoder.num_experts),
        "attention_bias": bool(layers_with(decoder, "attn_q.bias")),
        "attention_multiplier": keys.positive("attention.scale", decoder.head_dim**-0.5),
        "embedding_multiplier": keys.positive("embedding_scale", 1),
        "residual_multiplier": keys.positive("residual_scale", 1),
        "logits_scaling": keys.positive("logit_scale", 1),
        # llama.cpp uses this key to say whether there are positions at all.
        "position_embedding_type": "rope" if keys.flag("rope.scaling.finetuned", True) else "nope",
        "rope_parameters": decoder.rope_parameters(),
        "mamba_n_heads": num_heads,
        "mamba_d_head": head_dim,
        "mamba_n_groups": keys.integer("ssm.group_count"),
        "mamba_d_state": keys.integer("ssm.state_size"),
        "mamba_d_conv": keys.integer("ssm.conv_kernel"),
        "mamba_conv_bias": bool(layers_with(decoder, "ssm_conv1d.bias")),
        "mamba_proj_bias": bool(layers_with(decoder, "ssm_in.bias")),
    }
    if (
        config["position_embedding_type"] == "rope"
        and keys.integer("rope.dimension_count", decoder.head_dim) != decoder.head_dim
    ):
        raise keys.wrong("rope.dimension_count", f"the size of a head, {decoder.head_dim}")  # as Bamba's is not
    return Conversion(config, decoder.tensors.renamed(GRANITE_NAMES))


def nemotron(decoder: Decoder) -> Conversion:
    keys, num_layers = decoder.keys, num_main_layers(decoder)
    for layer in range(num_layers, keys.integer("block_count")):  # the block that guesses further tokens
        decoder.tensors.drop(rf"blk\.{layer}\..*")
    if "attention.layer_norm_rms_epsilon" not in keys:  # the converter follows the config's name for it
        eps = {f"{keys.prefix}attention.layer_norm_rms_epsilon": keys.positive("attention.layer_norm_epsilon")}
        decoder.keys = replace(keys, values=keys.values | eps)
    config = _restored(decoder)
    letters = {layer: letter for name, letter in _NEMOTRON_KINDS.items() for layer in layers_with(decoder, name)}
    num_heads, head_dim = _heads(decoder)
    config |= {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "".join(letters.get(layer, "-") for layer in range(num_layers)),
        "layer_norm_epsilon": config["rms_norm_eps"],
        "mamba_num_heads": num_heads,
        "mamba_head_dim": head_dim,
        "n_groups": keys.integer("ssm.group_count"),
        "ssm_state_size": keys.integer("ssm.state_size"),
        "conv_kernel": keys.integer("ssm.conv_kernel"),
        "use_conv_bias": bool(layers_with(decoder, "ssm_conv1d.bias")),
        "use_bias": bool(layers_with(decoder, "ssm_in.bias")),
    }
    if "E" in letters.values():
        num_groups = keys.integer("expert_group_count", 1)
        config |= {
            "n_routed_experts": decoder.num_experts,
            "num_experts_per_tok": keys.integer("expert_used_count", highest=decoder.num_experts),
            "moe_intermediate_size": where_present(decoder, "expert_feed_forward_length"),
            "moe_shared_expert_intermediate_size": keys.integer("expert_shared_feed_forward_length"),
            "moe_latent_size": keys.integer("moe_latent_size", 0, lowest=0) or None,
            "n_group": num_groups,
            "topk_group": keys.integer("expert_group_used_count", num_groups),
            "norm_topk_prob": keys.flag("expert_weights_norm", False),
            "routed_scaling_factor": keys.positive("expert_weights_scale", 1),
        }
    return Conversion(config, decoder.tensors.renamed(NEMOTRON_NAMES))


def _heads(decoder: Decoder) -> tuple[int, int]:
    """How many a Mamba2 layer has, and the size of each."""
    num_heads = decoder.keys.integer("ssm.time_step_rank", highest=MAX_CHANNELS)
    return num_heads, decoder.keys.integer("ssm.inner_size", lowest=num_heads) // num_heads


def _restored(decoder: Decoder) -> dict[str, Any]:
    """Undo what the converter did to both kinds of layer, and give the sizes."""
    tensors, config = decoder.tensors, hybrid_sizes(decoder)
    for layer in range(num_main_layers(decoder)):
        decoder.split_qkv(layer, config["num_key_value_heads"], decoder.head_dim)
    for name in tensors.matching(r"blk\.\d+\.attn_[qk]\.(weight|bias)"):
        tensors.part_pairs(name, decoder.head_dim)
    for name in tensors.matching(r"blk\.\d+\.ssm_norm\.weight"):  # a row for each group
        matrix = tensors.get(name).matrix
        tensors[name] = Tensor((matrix.num_outputs * matrix.num_inputs,), matrix)
    restore_decay_logarithms(decoder)
    return config
