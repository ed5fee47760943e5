"""The keys and tensors that hybrid decoders share. A layer's kind shows in its tensors, whoever wrote the file."""

from typing import Any

import numpy as np

from whimbrel.checkpoints.gguf.architectures.decoder import Decoder
from whimbrel.checkpoints.gguf.tensors import Tensor
from whimbrel.core.errors import StartupError

MAX_CHANNELS = 2**18
SSM_NAMES = {
    "ssm_conv1d": "conv1d",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_dt.bias": "dt_bias",
    "ssm_dt": "dt_bias",  # Ollama's
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}


def layers_with(decoder: Decoder, name: str) -> list[int]:
    return [layer for layer in range(num_main_layers(decoder)) if f"blk.{layer}.{name}" in decoder.tensors]


def num_main_layers(decoder: Decoder) -> int:
    """The file also counts the blocks that only guess further tokens, which come last."""
    num_blocks = decoder.keys.integer("block_count")
    return num_blocks - decoder.keys.integer("nextn_predict_layers", 0, lowest=0, highest=num_blocks - 1)


def where_present(decoder: Decoder, key: str) -> int:
    """For a size that may be given layer by layer, with 0 in those that have no use for it. 1 if none has."""
    if not decoder.keys.is_array(key):
        return decoder.keys.integer(key, lowest=0) or 1
    values = set(decoder.keys.numbers(key).tolist()) - {0}
    if len(values) > 1 or not all(isinstance(value, int) and 0 < value < 2**31 for value in values):
        raise decoder.keys.wrong(key, "0 or one whole number in every layer")
    return max(values, default=1)


def hybrid_sizes(decoder: Decoder) -> dict[str, Any]:
    dense = layers_with(decoder, "ffn_up.weight")  # converters write other widths than its own, or none
    return decoder.sizes() | {
        "intermediate_size": decoder.tensors.shape(f"blk.{dense[0]}.ffn_up.weight", 2)[0] if dense else None,
        "num_hidden_layers": num_main_layers(decoder),
        "num_key_value_heads": where_present(decoder, "attention.head_count_kv"),
        "head_dim": decoder.head_dim,
    }


def restore_decay_logarithms(decoder: Decoder) -> None:
    """The file holds -exp(A_log)."""

    def logarithm(rates: np.ndarray) -> np.ndarray:
        if not (rates <= 0).all():
            raise StartupError(f"A tensor ssm_a in {decoder.path} holds a rate of decay that is not negative.")
        with np.errstate(divide="ignore"):
            return np.log(-rates.astype(np.float32))

    for name in decoder.tensors.matching(r"blk\.\d+\.ssm_a"):
        rates = decoder.tensors.get(name)
        decoder.tensors[name] = Tensor.computed(rates.shape, logarithm, rates)
