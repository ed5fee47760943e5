"""gpt-oss."""

from whimbrel.checkpoints.gguf.architectures.decoder import DECODER_NAMES, Conversion, Decoder
from whimbrel.checkpoints.gguf.tensors import within

_LAYER_NAMES = {
    "attn_sinks.weight": "self_attn.sinks",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.router",
}
NAMES = DECODER_NAMES | within("blk.{}.", "model.layers.{}.", _LAYER_NAMES)


def text(decoder: Decoder) -> Conversion:
    config = decoder.uniform_config() | decoder.expert_counts()
    # The first files have no key for it, and both published models have it off.
    config["rope_parameters"]["truncate"] = decoder.keys.flag("rope.scaling.yarn_truncate", False)
    config |= {
        "model_type": "gpt_oss",
        "attention_bias": "blk.0.attn_q.bias" in decoder.tensors,
        "sliding_window": decoder.keys.integer("attention.sliding_window"),
        "layer_types": decoder.layer_types(period=2),
    }
    return Conversion(config, decoder.tensors.renamed(NAMES))
