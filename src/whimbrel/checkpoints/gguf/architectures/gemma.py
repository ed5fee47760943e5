"""Gemma 2, and Gemma 3's decoder."""

from typing import Any

import numpy as np

from whimbrel.checkpoints.gguf.architectures.decoder import DECODER_NAMES, Conversion, Decoder
from whimbrel.checkpoints.gguf.tensors import Tensor, within

_NORM_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
NAMES = DECODER_NAMES | within("blk.{}.", "model.layers.{}.", _NORM_NAMES)
SHIFTED_NORMS = r".*norm\.weight"  # converters add 1 to their weights


def gemma2(decoder: Decoder) -> Conversion:
    keys = decoder.keys
    config = _config(decoder, layers_of_27b=46) | {
        "model_type": "gemma2",
        "sliding_window": keys.integer("attention.sliding_window", 4096),
        "layer_types": decoder.layer_types(period=2),
        "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30),
    }
    return Conversion(config, decoder.tensors.renamed(NAMES))


def gemma3(decoder: Decoder) -> Conversion:
    keys = decoder.keys
    config = _config(decoder, layers_of_27b=62)
    theta = keys.positive("rope.freq_base", keys.positive("rope.global.freq_base", 1e6))
    sliding_theta = keys.positive("rope.freq_base_swa", keys.positive("rope.local.freq_base", 1e4))
    rope, soft_cap = config["rope_parameters"] | {"rope_theta": theta}, keys.number("final_logit_softcapping", 0)
    window = keys.integer("attention.sliding_window", 0, lowest=0)
    # Ollama's files give 1B a cap that it lacks, and leave out the stretch of 4B, 12B and 27B.
    if window and decoder.num_layers == 26:
        soft_cap = 0
    if window and decoder.num_layers in (34, 48, 62) and rope["rope_type"] == "default":
        rope |= {"rope_type": "linear", "factor": 8.0}
    config |= {
        "model_type": "gemma3_text",
        "sliding_window": window,
        "layer_types": decoder.layer_types(period=6 if window else 1),
        "rope_parameters": {"full_attention": rope, "sliding_attention": {"rope_theta": sliding_theta}},
        "final_logit_softcapping": soft_cap,
    }
    return Conversion(config, decoder.tensors.renamed(NAMES))


def _config(decoder: Decoder, layers_of_27b: int) -> dict[str, Any]:
    """A file does not hold the scale of the queries. Only the 27B models have one of their own."""
    for name in decoder.tensors.matching(SHIFTED_NORMS):
        norm = decoder.tensors.get(name)
        decoder.tensors[name] = Tensor.computed(norm.shape, lambda weight: weight.astype(np.float32) - 1, norm)
    scalar = decoder.width // decoder.num_heads if decoder.num_layers == layers_of_27b else decoder.head_dim
    return decoder.uniform_config() | {"query_pre_attn_scalar": scalar}
