"""Qwen3.5 and Qwen3-Next, as llama.cpp and Ollama write them."""

from dataclasses import replace
from typing import Any

import numpy as np

from whimbrel.checkpoints.gguf.architectures.decoder import (
    DECODER_NAMES,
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
from whimbrel.checkpoints.gguf.tensors import Tensor, Tensors, within
from whimbrel.checkpoints.gguf.value_heads import ValueHeads

_PROJECTIONS = {
    "attn_qkv": "in_proj_qkv",
    "attn_gate": "in_proj_z",
    "ssm_beta": "in_proj_b",
    "ssm_alpha": "in_proj_a",
    "ssm_in": "in_proj_qkvz",  # these two are Qwen3-Next's, and as its checkpoint has them
    "ssm_ba": "in_proj_ba",
}
_SHARED_EXPERT = {f"{name}_shexp": f"shared_expert.{original}" for name, original in MLP_NAMES.items()}
NAMES = {
    **DECODER_NAMES,
    "blk.{}.post_attention_norm": "model.layers.{}.post_attention_layernorm",
    **within("blk.{}.", "model.layers.{}.linear_attn.", SSM_NAMES | _PROJECTIONS),
    **within("blk.{}.", "model.layers.{}.mlp.", _SHARED_EXPERT | {"ffn_gate_inp_shexp": "shared_expert_gate"}),
    "blk.{}.ffn_gate_up_exps.weight": "model.layers.{}.mlp.experts.gate_up_proj",
    "blk.{}.nextn.eh_proj": "mtp.fc",
    "blk.{}.nextn.enorm": "mtp.pre_fc_norm_embedding",
    "blk.{}.nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "blk.{}.nextn.shared_head_norm": "mtp.norm",
}
SHIFTED_NORMS = r"(?!.*ssm_norm).*norm\.weight"  # converters add 1 to their weights


def text(decoder: Decoder) -> Conversion:
    tensors, config = decoder.tensors, _config(decoder)
    heads = ValueHeads.of_config(config)
    assert heads
    num_layers = num_main_layers(decoder)
    for layer in range(decoder.keys.integer("block_count")):
        if f"blk.{layer}.ssm_a" in tensors:
            _part_projections(tensors, f"blk.{layer}.", heads)
        elif f"blk.{layer}.attn_qkv.weight" in tensors:
            sizes = (2 * decoder.num_heads, config["num_key_value_heads"], config["num_key_value_heads"])
            parts = {
                f"blk.{layer}.attn_{part}.weight": size * decoder.head_dim
                for part, size in zip("qkv", sizes, strict=True)
            }
            tensors.split(f"blk.{layer}.attn_qkv.weight", parts)
    tensors.drop(r"mtp\..*|blk\.\d+\.nextn\.(embed_tokens|shared_head_head)\..*")  # Ollama's block, and copies
    for name in tensors.matching(SHIFTED_NORMS):
        norm = tensors.get(name)
        tensors[name] = Tensor.computed(norm.shape, lambda weight: weight.astype(np.float32) - 1, norm)
    restore_decay_logarithms(decoder)
    # Ollama gives Qwen3-Next the architecture of Qwen3.5, but leaves its heads where they are.
    is_next = decoder.architecture == "qwen3next" or bool(layers_with(decoder, "ssm_ba.weight"))
    if decoder.keys.flag("ssm.v_head_reordered", not is_next) and heads.num_heads > heads.num_key_heads:
        for layer in layers_with(decoder, "ssm_a"):
            _group_value_heads(tensors, f"blk.{layer}.", heads)
    for name in tensors.matching(r"blk\.\d+\.ffn_gate_up_exps\.weight"):
        _rename_downs(tensors, name)
    guessing = range(num_layers, decoder.keys.integer("block_count"))
    moves = {f"model.layers.{layer}.": f"mtp.layers.{layer - num_layers}." for layer in guessing}
    config["mtp_num_hidden_layers"] = len(guessing)
    config["model_type"] = "qwen3_next" if is_next else "qwen3_5_moe_text" if decoder.num_experts else "qwen3_5_text"
    return Conversion(config, Conversion(config, tensors.renamed(NAMES)).moved(moves))


def _config(decoder: Decoder) -> dict[str, Any]:
    keys, recurrent = decoder.keys, layers_with(decoder, "ssm_a")
    num_heads = keys.integer("ssm.time_step_rank", highest=MAX_CHANNELS)
    config: dict[str, Any] = hybrid_sizes(decoder) | {
        "layer_types": [
            "linear_attention" if layer in recurrent else "full_attention" for layer in range(num_main_layers(decoder))
        ],
        "attention_bias": bool(layers_with(decoder, "attn_q.bias")),
        "linear_conv_kernel_dim": keys.integer("ssm.conv_kernel"),
        "linear_num_key_heads": keys.integer("ssm.group_count", highest=num_heads),
        "linear_num_value_heads": num_heads,
        "linear_key_head_dim": keys.integer("ssm.state_size", highest=MAX_CHANNELS // num_heads),
        "linear_value_head_dim": keys.integer("ssm.inner_size", lowest=num_heads, highest=MAX_CHANNELS) // num_heads,
    }
    if num_heads % config["linear_num_key_heads"]:
        raise keys.wrong("ssm.group_count", f"a divisor of the {num_heads} value heads")
    config["rope_parameters"] = decoder.rope_parameters()
    rotary_dim = keys.integer("rope.dimension_count", decoder.head_dim, highest=decoder.head_dim)
    config["rope_parameters"]["partial_rotary_factor"] = rotary_dim / decoder.head_dim
    if "rope.dimension_sections" in keys:
        config["rope_parameters"]["mrope_section"] = keys.numbers("rope.dimension_sections")[:3].tolist()
    if not decoder.num_experts:
        return config
    return config | {
        "num_experts": decoder.num_experts,
        "num_experts_per_tok": keys.integer("expert_used_count", highest=decoder.num_experts),
        "moe_intermediate_size": where_present(decoder, "expert_feed_forward_length"),
        "shared_expert_intermediate_size": keys.integer("expert_shared_feed_forward_length"),
        "norm_topk_prob": keys.flag("norm_top_k_prob", True),  # only Ollama writes it
        "mlp_only_layers": layers_with(decoder, "ffn_up.weight"),
    }


def _part_projections(tensors: Tensors, block: str, heads: ValueHeads) -> None:
    """Newer converters put projections of one input below each other."""
    merges = {
        "attn_qkv_gate": {"attn_qkv": 2 * heads.key_width + heads.width, "attn_gate": heads.width},
        "ssm_beta_alpha": {"ssm_beta": heads.num_heads, "ssm_alpha": heads.num_heads},
    }
    for merged, sizes in merges.items():
        if f"{block}{merged}.weight" in tensors:
            tensors.split(f"{block}{merged}.weight", {f"{block}{name}.weight": size for name, size in sizes.items()})


def _group_value_heads(tensors: Tensors, block: str, heads: ValueHeads) -> None:
    """Whole rows move, and the last product gathers its inputs, so every matrix stays packed."""
    orders = {
        "attn_qkv.weight": heads.channels,
        "ssm_conv1d.weight": heads.channels,
        "attn_gate.weight": heads.values,
        "ssm_beta.weight": heads.heads,
        "ssm_alpha.weight": heads.heads,
        "ssm_a": heads.heads,
        "ssm_dt" if f"{block}ssm_dt" in tensors else "ssm_dt.bias": heads.heads,
    }
    for name, order in orders.items():
        tensor = tensors.get(block + name)
        if tensor.shape[0] != len(order):
            raise tensors.misshapen(tensor)
        tensors[block + name] = replace(tensor, matrix=tensor.by_first_axis().runs_of_rows(order))
    out = tensors.get(f"{block}ssm_out.weight", 2)
    if out.shape[1] != heads.width:
        raise tensors.misshapen(out)
    tensors[f"{block}ssm_out.weight"] = replace(out, matrix=out.matrix.meeting_inputs(np.argsort(heads.values)))


def _rename_downs(tensors: Tensors, name: str) -> None:
    """With gates and ups in one tensor, the downs go under the name that such a checkpoint has."""
    layer = name.split(".")[1]
    tensors[f"model.layers.{layer}.mlp.experts.down_proj"] = tensors.pop(f"blk.{layer}.ffn_down_exps.weight", 3)
