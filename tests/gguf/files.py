"""GGUF files written and read by the `gguf` package, under the names that it gives to a checkpoint's tensors."""

import json
import re
import shutil
from functools import cache

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from tests.ops.quantized import TYPES

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
}
_EXPERT = re.compile(r"(?<=\.experts\.)(\d+)\.")
_name_map = cache(gguf.get_tensor_name_map)
_ADDERS = {bool: "add_bool", int: "add_uint32", float: "add_float32", str: "add_string", list: "add_array"}


def write_gguf(path, keys, tensors, **options):
    """A key whose value is None is left out. A tensor is an array, or a pair of bytes and their type."""
    writer = gguf.GGUFWriter(path, keys["general.architecture"], **options)
    for key, value in keys.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif key != "general.architecture" and value is not None:
            getattr(writer, _ADDERS[type(value)])(key, value)
    for name, tensor in tensors.items():
        values, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def prefixed(prefix, keys):
    return {f"{prefix}.{key}": value for key, value in keys.items()}


def vocabulary_keys(folder, pre="gpt-2"):
    spec = json.loads((folder / "tokenizer.json").read_text())
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    kinds = {token["content"]: 3 if token["special"] else 4 for token in spec["added_tokens"]}
    ids = spec["model"]["vocab"] | {token["content"]: token["id"] for token in spec["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    own = {
        "model": "gpt2",
        "pre": pre,
        "tokens": tokens,
        "token_type": [kinds.get(token, 1) for token in tokens],
        "merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in spec["model"]["merges"]],
        "eos_token_id": ids[settings["eos_token"]],
    }
    if (folder / "chat_template.json").exists():
        settings = json.loads((folder / "chat_template.json").read_text())
    return prefixed("tokenizer.ggml", own) | {"tokenizer.chat_template": settings["chat_template"]}


def decoder_keys(config):
    name, rope = gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config["model_type"]]], config["rope_parameters"]
    own = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": float(rope["rope_theta"]),
        "expert_count": config.get("num_experts") or config.get("num_local_experts"),
        "expert_used_count": config.get("num_experts_per_tok"),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
    }
    if rope["rope_type"] in ("yarn", "linear"):
        own["rope.scaling.type"] = rope["rope_type"]
        own["rope.scaling.factor"] = rope["factor"]
        own["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    return {"general.architecture": name} | prefixed(name, own)


def load_tensors(folder):
    from safetensors.torch import load_file

    return {name: tensor.float().numpy() for name, tensor in load_file(folder / "model.safetensors").items()}


def text_config(folder):
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(folder).get_text_config().to_dict()


def file_name(name, config):
    """Of a checkpoint's tensor: its name in a GGUF, and its place in a stack of experts or None."""
    is_tower = "vision_model" in name or "connector" in name
    names = _name_map(gguf.MODEL_ARCH.MMPROJ if is_tower else ARCHITECTURES[config["model_type"]], 32)
    expert = _EXPERT.search(name)
    mapped = names.get_name(_EXPERT.sub("", name).replace("text_model.", ""), try_suffixes=(".weight", ".bias"))
    return mapped, expert and int(expert[1])


def is_reordered(name, config):
    return config["model_type"] == "llama" and re.match(r"blk\.\d+\.attn_[qk]\.", name)


def swapped(values, *head_shape):
    return values.reshape(-1, *head_shape, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


def converted_tensors(folder):
    """As float32, the model's and the projector's together."""
    config, tensors, experts = text_config(folder), {}, {}
    for original, values in load_tensors(folder).items():
        name, expert = file_name(original, config)
        if expert is not None:
            experts.setdefault(name, {})[expert] = values
        else:
            tensors[name] = swapped(values, 2, config["head_dim"] // 2) if is_reordered(name, config) else values
    if config["rope_parameters"]["rope_type"] == "llama3":
        tensors["rope_freqs.weight"] = _llama3_divisors(config)
    if config["rope_parameters"]["rope_type"] == "longrope":
        for length in ("short", "long"):
            tensors[f"rope_factors_{length}.weight"] = np.float32(config["rope_parameters"][f"{length}_factor"])
    return tensors | {name: np.stack([each[at] for at in sorted(each)]) for name, each in experts.items()}


def _llama3_divisors(config):
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    stretched = ROPE_INIT_FUNCTIONS["llama3"](AutoConfig.for_model(**config), "cpu")[0].numpy()
    plain = config["rope_parameters"]["rope_theta"] ** -np.linspace(0, 1, len(stretched), endpoint=False)
    return (plain / stretched).astype(np.float32)


def quantized(tensors, type_names):
    """Each matrix in the next of the types. The package cannot make all types, so some are random blocks."""
    result = dict(tensors)
    matrices = sorted(name for name, values in tensors.items() if values.ndim in (2, 3) and "gate_inp" not in name)
    for at, name in enumerate(matrices):
        kind = Type[type_names[at % len(type_names)]]
        try:
            result[name] = gguf.quantize(tensors[name], kind), kind
        except NotImplementedError:
            result[name] = _random_blocks(kind, tensors[name].shape, at), kind
    return result


def _random_blocks(kind, shape, seed):
    """Those of the candidates whose values are of the size that seeded weights have."""
    rng, sizes = np.random.default_rng(seed), TYPES[kind.name]
    candidates = rng.integers(0, 256, (8192, sizes.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        size = np.sqrt(np.square(gguf.dequantize(candidates, kind)).mean(axis=1) * shape[-1])
    usable = candidates[(size > 0.2) & (size < 1.5)]
    return usable[rng.integers(len(usable), size=(*shape[:-1], shape[-1] // sizes.block_size))].reshape(*shape[:-1], -1)


def write_held_weights(source, paths, folder):
    """A copy of the checkpoint in `source`, with the values that the GGUF files hold, for transformers to load."""
    from safetensors.numpy import save_file

    stored = [tensor for path in paths for tensor in gguf.GGUFReader(path).tensors]
    held = {tensor.name: gguf.dequantize(np.asarray(tensor.data), tensor.tensor_type) for tensor in stored}
    config, tensors = text_config(source), {}
    for original in load_tensors(source):
        name, expert = file_name(original, config)
        values = held[name] if expert is None else held[name][expert]
        values = swapped(values, config["head_dim"] // 2, 2) if is_reordered(name, config) else values
        tensors[original] = np.ascontiguousarray(values)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
