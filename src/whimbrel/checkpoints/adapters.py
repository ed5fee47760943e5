"""Read and verify LoRA adapters, from PEFT's folders or GGUF files, and name them by their content."""

import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from whimbrel.checkpoints.checkpoint import fault_in, listed
from whimbrel.checkpoints.gguf.adapter import read_gguf_adapter
from whimbrel.checkpoints.gguf.tensors import pairs_apart
from whimbrel.checkpoints.gguf.value_heads import ValueHeads
from whimbrel.checkpoints.stop_tokens import template_text
from whimbrel.core.errors import RequestError, StartupError
from whimbrel.core.request import AdapterInfo, AdapterUse
from whimbrel.core.settings import MAX_LORA_SCALE, number

_DTYPES = {"BF16": np.dtype(ml_dtypes.bfloat16), "F16": np.dtype("<f2"), "F32": np.dtype("<f4"), "F64": np.dtype("<f8")}
# Rows of other requests pass through an adapter with a scale of zero, which an overflow would turn into NaN.
_MAX_VALUE = 1e6
# What PEFT, torch.compile, DDP, FSDP and gradient checkpointing wrap around a model or one of its layers.
_WRAPPERS = re.compile(
    r"^(?:_orig_mod\.|module\.)*(?:base_model\.model\.)?"
    r"|(?<=\.)(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer|modules_to_save|default)\."
)
_HALF = re.compile(r"(?P<module>.+)\.lora_(?:(?P<half>[AB])\.weight|embedding_(?P<table_half>[AB])(?:\.default)?)")

# Options that are read here, or that matter only to training. Any other that is switched on is refused, so that a
# variant from a later PEFT is never served as plain LoRA. PEFT itself ignores fan_in_fan_out on a linear layer.
_KNOWN_OPTIONS = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "task_type"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    *("lora_dropout", "fan_in_fan_out", "eva_config", "velora_config", "qalora_group_size", "runtime_config"),
    *("megatron_config", "megatron_core", "merge_weights", "modules_to_save"),
    *("loftq_config", "corda_config", "lora_ga_config"),  # they act only if init_lora_weights names them
    *("lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),  # of ms-swift
}
# The other initializations change the base weights, or the formula.
_PLAIN_VALUES = {"bias": ("none", "all", "lora_only"), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


@dataclass(frozen=True)
class LowRank:
    """One module's update, scale * b @ a."""

    a: np.ndarray  # [rank, inputs]
    b: np.ndarray  # [outputs, rank]
    scale: float

    @property
    def is_zero(self) -> bool:
        """Whether no rank has both a row of a and a column of b to act with."""
        return self.scale == 0 or not (self.a.any(axis=1) & self.b.any(axis=0)).any()


@dataclass(frozen=True)
class Adapter:
    info: AdapterInfo
    modules: dict[str, LowRank]  # by their names in the model that was trained
    saved: dict[str, np.ndarray]  # tensors that take the place of the model's own, by their names there
    pairs_neighbours: bool = False  # whether its queries and keys are in the order of GGUF's `llama`
    moves_value_heads: bool = False  # whether its recurrent layers' value heads are in the order of GGUF's `qwen35`

    def for_heads_of(self, head_dim: int) -> "Adapter":
        """With queries and keys in the model's order. An update that heads do not divide will not fit anyway."""
        if not self.pairs_neighbours:
            return self
        reordered = {
            name: replace(module, b=module.b[pairs_apart(len(module.b), head_dim)])
            for name, module in self.modules.items()
            if name.endswith(("q_proj", "k_proj")) and len(module.b) % head_dim == 0
        }
        return replace(self, modules=self.modules | reordered, pairs_neighbours=False)

    def for_value_heads(self, heads: ValueHeads | None) -> "Adapter":
        """With value heads in the model's order. An update of another size will not fit anyway."""
        if not (self.moves_value_heads and heads):
            return self
        rows = {"in_proj_qkv": heads.channels, "in_proj_z": heads.values}
        rows |= {"in_proj_b": heads.heads, "in_proj_a": heads.heads}
        modules = dict(self.modules)
        for name, module in self.modules.items():
            kind = name.rpartition(".linear_attn.")[2]
            if kind in rows and len(module.b) == len(rows[kind]):
                modules[name] = replace(module, b=module.b[rows[kind]])
            elif kind == "out_proj" and module.a.shape[1] == heads.width:
                modules[name] = replace(module, a=module.a[:, heads.values])
        return replace(self, modules=modules, moves_value_heads=False)


def read_adapter(name: str, path: str) -> Adapter:
    """Verify all that can be verified without the model. Raises StartupError."""
    folder = Path(os.path.expanduser(path)).absolute()
    try:
        if os.path.isfile(folder) and folder.suffix not in (".json", ".safetensors"):
            config, tensors, pairs_neighbours, moves_value_heads = read_gguf_adapter(folder)
        else:
            config, tensors = _read_config(folder), _read_tensors(folder)
            pairs_neighbours = moves_value_heads = False
        if damaged := [key for key, tensor in tensors.items() if not _is_moderate(tensor)]:
            raise ValueError(f"there are NaNs or huge values in {listed(damaged)}")
        halves, saved = _sorted_out(tensors)
        modules = _paired(halves, config)
        if not saved and all(module.is_zero for module in modules.values()):
            raise ValueError(f"its update is all zero, as before training ({listed(modules)})")
    except StartupError:
        raise
    except ValueError as error:
        raise StartupError(f"The adapter in {folder} cannot be used: {error}.") from None
    digest = hashlib.sha256(json.dumps({key: module.scale for key, module in modules.items()}).encode())
    if pairs_neighbours:
        digest.update(b"pairs neighbours")
    if moves_value_heads:
        digest.update(b"moves value heads")
    for key, tensor in tensors.items():
        digest.update(f"{key} {tensor.dtype.name} {tensor.shape}".encode())
        digest.update(tensor.reshape(-1).view(np.uint8).data)
    digest.update(template_text(folder).encode(errors="replace"))  # so that it also tells how to prompt the adapter
    num_nonzero = sum(bool(tensor.any()) for tensor in tensors.values())
    num_modules = len(modules.keys() | {key.rpartition(".")[0] for key in saved})
    info = AdapterInfo(name, str(folder), digest.hexdigest(), num_modules, len(tensors), num_nonzero)
    return Adapter(info, modules, saved, pairs_neighbours, moves_value_heads)


def read_again(info: AdapterInfo) -> Adapter:
    """Read what another process has verified. Raises StartupError."""
    adapter = read_adapter(info.name, info.path)
    if adapter.info.digest != info.digest:
        raise StartupError(f"The adapter in {info.path} has changed since it was first read; load it again.")
    return adapter


def adapter_uses(scales: Iterable[tuple[str, Any]]) -> tuple[AdapterUse, ...]:
    """From (digest, scale) pairs to the one form of `Request.adapters`, so that equal requests share their caches."""
    totals: dict[str, float] = {}
    for digest, scale in scales:
        try:
            totals[digest] = totals.get(digest, 0.0) + number(-MAX_LORA_SCALE, MAX_LORA_SCALE)(scale)
        except ValueError as error:
            raise RequestError(f"An adapter's scale {error}, not {scale!r:.60}.", "lora") from None
    return tuple(AdapterUse(digest, scale) for digest, scale in sorted(totals.items()) if scale)


def _parsed(file: Path, parse: Callable[[bytes], Any], advice_if_missing: str) -> Any:
    try:
        return parse(file.read_bytes())
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        if isinstance(error, FileNotFoundError | NotADirectoryError) and not file.is_symlink():
            raise ValueError(f"there is no {file.name}; {advice_if_missing}") from None
        raise ValueError(fault_in(file, error)) from None


def _advice_on(folder: Path) -> str:
    """For a folder without an adapter's config. A trainer's output folder has its adapters one level down."""
    if inner := [file.parent.name for file in folder.glob("*/adapter_config.json")]:
        return f"give one of the folders in it that have one ({listed(inner)})"
    return "give the folder that PEFT's save_pretrained wrote"


def _read_config(folder: Path) -> dict[str, Any]:
    file = folder / "adapter_config.json"
    config = _parsed(file, json.loads, _advice_on(folder))
    if not isinstance(config, dict):
        raise ValueError(f"{file.name} does not hold a JSON object")
    if "peft_type" not in config and "lora_parameters" in config:
        raise ValueError("it is in MLX's format, not PEFT's; merge it into its model (mlx_lm.fuse)")
    if config.get("peft_type") != "LORA":
        raise ValueError(f"its peft_type is {config.get('peft_type')!r}, and only LORA is supported")
    refused = [
        f"{option}={value!r:.80}"
        for option, value in config.items()
        if value and option not in _KNOWN_OPTIONS and value not in _PLAIN_VALUES.get(option, ())
    ]
    if refused:
        raise ValueError(f"{', '.join(refused)} is not supported; merge it into the model (PEFT's merge_and_unload)")
    return config


def _read_tensors(folder: Path) -> dict[str, np.ndarray]:
    file = folder / "adapter_model.safetensors"
    advice = "other weight formats are not read, so load the adapter with PEFT and call save_pretrained"
    entries = _parsed(file, safetensors.deserialize, advice)
    tensors = {}
    for key, stored in sorted(entries, key=lambda entry: entry[0]):
        if stored["dtype"] not in _DTYPES:
            raise ValueError(f"{key} is {stored['dtype']}, not a float of 16 bits or more")
        tensors[key] = np.frombuffer(stored["data"], _DTYPES[stored["dtype"]]).reshape(stored["shape"])
    if not tensors:
        raise ValueError(f"{file.name} is empty, so no module is adapted")
    return tensors


def _is_moderate(tensor: np.ndarray) -> bool:
    pieces = np.array_split(tensor.reshape(-1), 1 + tensor.size // 2**22)  # a saved embedding may take gigabytes
    return all((abs(piece.astype(np.float64)) < _MAX_VALUE).all() for piece in pieces)


def _sorted_out(tensors: dict[str, np.ndarray]) -> tuple[dict[str, dict[str, np.ndarray]], dict[str, np.ndarray]]:
    """The halves "A" and "B" of each module, and the tensors that were saved whole."""
    halves: dict[str, dict[str, np.ndarray]] = {}
    saved: dict[str, np.ndarray] = {}
    strays = []
    for key, tensor in tensors.items():
        name = _WRAPPERS.sub("", key)
        if (match := _HALF.fullmatch(name)) and tensor.ndim >= 2:
            half, matrix = match["half"], tensor.reshape(len(tensor), math.prod(tensor.shape[1:]))
            if half is None:  # PEFT holds an embedding's update transposed
                half, matrix = {"A": "B", "B": "A"}[match["table_half"]], matrix.T
            if halves.setdefault(match["module"], {}).setdefault(half, matrix) is not matrix:
                strays.append(key)
        elif "lora_" in name or (name in saved and not np.array_equal(saved[name], tensor)):  # PEFT repeats biases
            strays.append(key)
        elif ".original_module." not in name:  # the untrained twin of a module that was saved whole
            saved[name] = tensor
    if strays:
        raise ValueError(f"plain LoRA has no use for {listed(strays)}")
    return halves, saved


def _paired(halves: dict[str, dict[str, np.ndarray]], config: dict[str, Any]) -> dict[str, LowRank]:
    if lone := [module for module, found in halves.items() if len(found) < 2]:
        raise ValueError(f"lora_A or lora_B is missing from {listed(lone)}")
    modules = {}
    for module, found in halves.items():
        a, b = found["A"], found["B"]
        rank = _setting_of(module, config, "r", "rank_pattern")
        if not 0 < rank == len(a) == b.shape[1]:
            raise ValueError(f"its config gives {module} rank {rank}, but its shapes are {a.shape} and {b.shape}")
        alpha = _setting_of(module, config, "lora_alpha", "alpha_pattern")
        scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        modules[module] = LowRank(a, b, scale)
    return modules


def _setting_of(module: str, config: dict[str, Any], option: str, patterns_option: str) -> float:
    """A pattern is a regex for a dot-bounded end of the module's name, and the first that matches wins."""
    patterns = config.get(patterns_option) or {}
    if not isinstance(patterns, Mapping):
        raise ValueError(f"{patterns_option} must map patterns to numbers")
    try:
        overrides = [value for pattern, value in patterns.items() if re.match(rf"(.*\.)?({pattern})$", module)]
    except re.error as error:
        raise ValueError(f"{patterns_option} has a key that is no regular expression ({error})") from None
    value = overrides[0] if overrides else config.get(option, 8)  # PEFT's default for both
    if not isinstance(value, int | float) or not abs(value) < _MAX_VALUE:
        raise ValueError(f"{patterns_option if overrides else option} must be a number, not {value!r:.60}")
    return value
