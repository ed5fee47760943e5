"""Phi-3, Phi-3.5 and Phi-4, whose projections stay fused."""

from whimbrel.checkpoints.gguf.architectures.decoder import DECODER_NAMES, Conversion, Decoder
from whimbrel.checkpoints.gguf.tensors import within

NAMES = DECODER_NAMES | within(
    "blk.{}.", "model.layers.{}.", {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
)


def text(decoder: Decoder) -> Conversion:
    config = decoder.uniform_sizes() | {
        "model_type": "phi3",
        "sliding_window": decoder.keys.integer("attention.sliding_window", 0, lowest=0),
        "partial_rotary_factor": min(
            1.0, (decoder.rotary_dim + 0.5) / decoder.head_dim
        ),  # it is multiplied and rounded down
    }
    return Conversion(config, decoder.tensors.renamed(NAMES))
