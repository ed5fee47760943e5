"""Small models of every family, and seeded adapters for them."""

import json
import re
import shutil
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.checkpoints import TINY, seed_weights
from tests.models import (
    tiny_gemma3,
    tiny_lfm2_vl,
    tiny_llama4,
    tiny_minicpm,
    tiny_mllama,
    tiny_penguinvl,
    tiny_pixtral,
    tiny_qwen2_vl,
    tiny_qwen3_vl,
)
from tests.models.gemma4_checkpoints import GEMMA4, write_gemma4
from tests.models.hybrids import HYBRIDS, write_hybrid
from tests.models.image_families import write_json
from whimbrel.checkpoints.adapters import adapter_uses, read_adapter

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
# Four ranks divide its heads, but outnumber its KV heads and divide neither its vocabulary nor its MLPs.
SMALL = {"vocab_size": 1003, "num_attention_heads": 8, "intermediate_size": 202, "attention_bias": True}


def write_small(name, folder):
    """A text model of `TINY`, without a tokenizer."""
    model_type, values = TINY[name]
    values = values | SMALL | ({"moe_intermediate_size": 76} if "moe" in name else {})
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **values))
    seed_weights(model).bfloat16().save_pretrained(folder)
    return folder


WRITERS = {
    **{name: partial(write_small, name) for name in ("llama", "qwen2", "qwen3", "qwen3_moe")},
    **{name: partial(write_hybrid, name) for name in HYBRIDS},
    **{name: partial(tiny_qwen2_vl.write, name) for name in tiny_qwen2_vl.CONFIGS},
    **{name: partial(tiny_qwen3_vl.write, name) for name in tiny_qwen3_vl.CONFIGS},
    **{name: partial(tiny_pixtral.write, name) for name in tiny_pixtral.CONFIGS},
    **{f"gemma4_{name}": partial(write_gemma4, name) for name in GEMMA4},
    **{f"llama4_{name}": partial(tiny_llama4.write, name) for name in tiny_llama4.VARIANTS},
    **{name: partial(tiny_lfm2_vl.write, name) for name in tiny_lfm2_vl.CONFIGS},
    "gemma3_vision": tiny_gemma3.write,
    "mllama": tiny_mllama.write,
    "minicpm": partial(tiny_minicpm.write, "v4.5"),
    "penguinvl": tiny_penguinvl.write,
}
_written = {}


def small_checkpoint(tmp_path_factory, name):
    """Written once, and then shared by tests, which must not change it."""
    if name not in _written:
        _written[name] = WRITERS[name](tmp_path_factory.mktemp(name))
    return _written[name]


def write_adapter(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    write_json(folder / "adapter_config.json", {"peft_type": "LORA", "r": 4, "lora_alpha": 6} | config)
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def low_rank(module, num_outputs, num_inputs, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {
        f"base_model.model.{module}.lora_A.weight": torch.randn(4, num_inputs, generator=generator) / num_inputs**0.5,
        f"base_model.model.{module}.lora_B.weight": torch.randn(num_outputs, 4, generator=generator) / 8,
    }


def weights_of(checkpoint):
    return {name: weight for file in checkpoint.glob("*.safetensors") for name, weight in load_file(file).items()}


def decoder_modules(weights):
    """The linear layers of the decoder but for its experts: their names in a text-only model, and in the file."""
    pattern = re.compile(r"(?:(?:model|language_model|text_model|llm)\.)+(layers\.\d+\..*)\.weight")
    matches = [pattern.fullmatch(name) for name, weight in weights.items() if weight.ndim == 2]
    return {f"model.{match[1]}": match[0] for match in matches if match and ".experts." not in match[0]}


def text_adapter(checkpoint, folder, seed=0):
    """On every linear layer that the decoder uses, with the keys that training its text model alone gives."""
    weights, tensors = weights_of(checkpoint), {}
    text = json.loads((checkpoint / "config.json").read_text()).get("text_config", {})
    sharing_kv = range(text.get("num_hidden_layers", 0))[::-1][: text.get("num_kv_shared_layers", 0)]
    unused = {f"model.layers.{index}.self_attn.{name}" for index in sharing_kv for name in ("k_proj", "v_proj")}
    for index, (module, name) in enumerate(sorted(decoder_modules(weights).items())):
        if module not in unused:
            tensors |= low_rank(module, *weights[name].shape, seed=1000 * seed + index)
    return write_adapter(folder, tensors)


def merged_checkpoint(checkpoint, adapter, scale, folder):
    """A copy of the checkpoint with a `text_adapter` added to its weights, in float32."""
    shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    weights, tensors = weights_of(checkpoint), load_file(adapter / "adapter_model.safetensors")
    for module, name in decoder_modules(weights).items():
        a, b = (tensors.get(f"base_model.model.{module}.lora_{half}.weight") for half in "AB")
        if a is not None:
            weights[name] = weights[name].float() + scale * 6 / 4 * b @ a
    save_file(weights, folder / "model.safetensors")
    return folder


def uses(*folders_and_scales):
    return adapter_uses((read_adapter("", folder).info.digest, scale) for folder, scale in folders_and_scales)
