"""Llama, and the decoders that share its names."""

from collections.abc import Mapping

import numpy as np

from whimbrel.checkpoints.gguf.architectures.decoder import DECODER_NAMES, Conversion, Decoder
from whimbrel.checkpoints.gguf.tensors import Tensor
from whimbrel.checkpoints.matrix import Matrix


def llama(decoder: Decoder, names: Mapping[str, str] = DECODER_NAMES) -> Conversion:
    """Mistral and Mixtral too. Their files do not tell of a sliding window."""
    config = decoder.uniform_config() | {"model_type": "llama"}
    if decoder.num_experts:
        config |= decoder.expert_counts() | {"model_type": "mixtral"}
    config["attention_bias"] = "blk.0.attn_q.bias" in decoder.tensors
    for name in decoder.tensors.matching(r"blk\.\d+\.attn_[qk]\.(weight|bias)"):
        decoder.tensors.part_pairs(name, decoder.head_dim)
    return Conversion(config, decoder.tensors.renamed(names))


def mistral3(decoder: Decoder) -> Conversion:
    plain = llama(decoder)
    rope = plain.config["rope_parameters"] | {
        "mscale": 1.0,
        "mscale_all_dim": decoder.keys.number("rope.scaling.yarn_log_multiplier", 0),
        "llama_4_scaling_beta": decoder.keys.number("attention.temperature_scale", 0),
    }
    return Conversion(plain.config | {"model_type": "ministral3", "rope_parameters": rope}, plain.tensors)


def smollm3(decoder: Decoder) -> Conversion:
    plain = llama(decoder)
    config = plain.config | {"model_type": "smollm3"}
    if "attention.rope_pattern" in decoder.keys:
        config["no_rope_layers"] = decoder.keys.numbers("attention.rope_pattern", decoder.num_layers).tolist()
    return Conversion(config, plain.tensors)


def qwen2(decoder: Decoder) -> Conversion:
    config = decoder.uniform_config() | {"model_type": "qwen2"}
    return Conversion(config, decoder.tensors.renamed(DECODER_NAMES))


def qwen3(decoder: Decoder) -> Conversion:
    config = decoder.uniform_config() | {"model_type": "qwen3"}
    if "cls.output.weight" in decoder.tensors:
        config |= {"architectures": ["Qwen3ForSequenceClassification"], "num_labels": 1}
        decoder.tensors["score.weight"] = _yes_less_no(decoder)
    config["attention_bias"] = "blk.0.attn_q.bias" in decoder.tensors
    return Conversion(config, decoder.tensors.renamed(DECODER_NAMES))


def _yes_less_no(decoder: Decoder) -> Tensor:
    """Of a reranker's head, the converter keeps the rows of these two words."""
    rows = decoder.tensors.pop("cls.output.weight", 2)
    if rows.shape[0] != 2:
        raise decoder.tensors.misshapen(rows)

    def read(start: int, end: int) -> np.ndarray:
        yes, no = rows.values().astype(np.float32)
        return (yes - no)[None][start:end]

    return Tensor((1, rows.shape[1]), Matrix("cls.output.weight, yes less no", 1, rows.shape[1], read))


def qwen3_moe(decoder: Decoder) -> Conversion:
    dense = qwen3(decoder)
    config = dense.config | {
        "model_type": "qwen3_moe",
        "num_experts": decoder.keys.integer("expert_count"),
        "num_experts_per_tok": decoder.keys.integer("expert_used_count", highest=decoder.num_experts),
        "moe_intermediate_size": decoder.same_in_all_layers("expert_feed_forward_length"),
        "norm_topk_prob": True,  # the file has no key for it, and every published model has it on
    }
    return Conversion(config, dense.tensors)
