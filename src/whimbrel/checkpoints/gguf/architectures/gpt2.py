"""GPT-2."""

from whimbrel.checkpoints.gguf.architectures.decoder import Conversion, Decoder
from whimbrel.checkpoints.gguf.tensors import within

_LAYER_NAMES = {
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
NAMES = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
    **within("blk.{}.", "transformer.h.{}.", _LAYER_NAMES),
}


def text(decoder: Decoder) -> Conversion:
    config = {
        "model_type": "gpt2",
        "vocab_size": decoder.vocab_size(),
        "n_embd": decoder.width,
        "n_layer": decoder.num_layers,
        "n_head": decoder.num_heads,
        "n_positions": decoder.tensors.shape("position_embd.weight", 2)[0],
        "n_inner": decoder.tensors.shape("blk.0.ffn_up.weight", 2)[0],  # its key always says four times the width
        "layer_norm_epsilon": decoder.keys.positive("attention.layer_norm_epsilon"),
        "inputs_first": False,
    }
    return Conversion(config, decoder.tensors.renamed(NAMES))
