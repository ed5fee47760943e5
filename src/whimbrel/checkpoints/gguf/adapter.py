"""A LoRA adapter that llama.cpp converted, as the config and tensors that PEFT saved."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from whimbrel.checkpoints.gguf.architectures import architecture_of
from whimbrel.checkpoints.gguf.reader import read_gguf
from whimbrel.checkpoints.gguf.tensors import Tensor, original_name

_HALF = re.compile(r"(?P<weight>.+\.weight)\.lora_(?P<half>[ab])")


class PeftAdapter(NamedTuple):
    config: dict[str, Any]
    tensors: dict[str, np.ndarray]
    pairs_neighbours: bool  # the rows for queries and keys are still in GGUF's order, as the file has no size of a head
    moves_value_heads: bool  # likewise, for those of a recurrent layer


def read_gguf_adapter(path: Path) -> PeftAdapter:
    """Raises ValueError with the cause."""
    file = read_gguf(path)
    keys = file.metadata / "adapter"
    if keys.text("type", "") != "lora":
        raise ValueError("it is a GGUF file, but not one that convert_lora_to_gguf.py wrote")
    if "alora.invocation_tokens" in keys:
        raise ValueError("it is an activated LoRA (aLoRA), which is not supported")
    if not file.tensors:
        raise ValueError("it has no tensors")
    architecture = architecture_of(file.metadata)
    tensors, ranks = {}, {}
    for name, info in file.tensors.items():
        half = _HALF.fullmatch(name)
        weight = original_name(half["weight"] if half else name, architecture.names)
        if weight is None or len(info.shape) != (2 if half else 1):
            raise ValueError(f"only linear layers, embeddings and norms can be adapted, which leaves no use for {name}")
        values = Tensor.stored(info).values()
        module = weight.removesuffix(".weight")
        if half is None:
            tensors[weight] = values - 1 if re.fullmatch(architecture.shifted_norms, name) else values
        elif half["weight"] == "token_embd.weight":  # the converter transposed its A
            tensors[f"{module}.lora_embedding_{half['half'].upper()}"] = (
                values.T.copy() if half["half"] == "a" else values
            )
        else:
            tensors[f"{module}.lora_{half['half'].upper()}.weight"] = values
        if half and half["half"] == "b":
            ranks[re.escape(module)] = values.shape[1]
    config = {"r": max(ranks.values(), default=1), "lora_alpha": keys.number("lora.alpha", 0)}
    config["rank_pattern"] = {module: rank for module, rank in ranks.items() if rank != config["r"]}
    if not config["lora_alpha"]:  # llama.cpp then takes a scale of 1
        config |= {"lora_alpha": config["r"], "alpha_pattern": config["rank_pattern"]}
    return PeftAdapter(config, tensors, architecture.pairs_neighbours, architecture.moves_value_heads)
