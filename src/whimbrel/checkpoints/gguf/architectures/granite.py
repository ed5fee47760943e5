"""Granite and Granite MoE."""

from typing import Any

from whimbrel.checkpoints.gguf.architectures.decoder import (
    DECODER_NAMES,
    EXPERT_NAMES,
    SHARED_EXPERT_NAMES,
    Conversion,
    Decoder,
)
from whimbrel.checkpoints.gguf.architectures.llama import llama
from whimbrel.checkpoints.gguf.tensors import within

NAMES = {
    **DECODER_NAMES,
    **within("blk.{}.", "model.layers.{}.block_sparse_moe.", EXPERT_NAMES | {"ffn_gate_inp": "router.layer"}),
    **within("blk.{}.", "model.layers.{}.shared_mlp.", SHARED_EXPERT_NAMES),
}


def multipliers(decoder: Decoder) -> dict[str, Any]:
    """A scale of 0 stands for the usual one."""
    keys = decoder.keys
    return {
        "embedding_multiplier": keys.number("embedding_scale", 0) or 1.0,
        "attention_multiplier": keys.number("attention.scale", 0) or decoder.head_dim**-0.5,
        "residual_multiplier": keys.number("residual_scale", 0) or 1.0,
        "logits_scaling": keys.number("logit_scale", 0) or 1.0,
    }


def text(decoder: Decoder) -> Conversion:
    if not decoder.keys.flag("rope.scaling.finetuned", True):  # Granite's files use it to turn RoPE off
        raise decoder.keys.wrong("rope.scaling.finetuned", "true in a Granite without recurrent layers")
    plain = llama(decoder, NAMES)
    config = plain.config | multipliers(decoder) | {"model_type": "granite"}
    if decoder.num_experts:
        shared_width = decoder.keys.integer("expert_shared_feed_forward_length", 0, lowest=0)
        config |= {"model_type": "granitemoe", "shared_intermediate_size": shared_width}
    return Conversion(config, plain.tensors)
