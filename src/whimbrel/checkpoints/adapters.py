"""Read and verify PEFT LoRA adapters, and name them by their content."""

import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from whimbrel.checkpoints.checkpoint import fault_in, listed
from whimbrel.core.errors import RequestError, StartupError
from whimbrel.core.request import AdapterInfo, AdapterUse
from whimbrel.core.settings import MAX_LORA_SCALE, number

_DTYPES = {"BF16": np.dtype(ml_dtypes.bfloat16), "F16": np.dtype("<f2"), "F32": np.dtype("<f4"), "F64": np.dtype("<f8")}
# Rows of other requests pass through an adapter with a scale of zero, which an overflow would turn into NaN.
_MAX_VALUE = 1e6
_KEY = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.(?P<part>lora_A|lora_B|base_layer)(?:\.default)?\.weight")

# Options that are read here, or that matter only to training. Any other that is switched on is refused, so that a
# variant from a later PEFT is never served as plain LoRA. PEFT itself ignores fan_in_fan_out on a linear layer.
_KNOWN_OPTIONS = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "task_type"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    *("lora_dropout", "fan_in_fan_out", "eva_config", "velora_config", "qalora_group_size", "runtime_config"),
    *("megatron_config", "megatron_core"),
}
# The other initializations change the base weights, or the formula.
_PLAIN_VALUES = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


@dataclass(frozen=True)
class LowRank:
    """One module's update, scale * b @ a."""

    a: np.ndarray  # [rank, inputs]
    b: np.ndarray  # [outputs, rank]
    scale: float
    base: np.ndarray | None = None  # PEFT saves the base weight beside an adapted head

    @property
    def is_zero(self) -> bool:
        """Whether no rank has both a row of a and a column of b to act with."""
        return self.scale == 0 or not (self.a.any(axis=1) & self.b.any(axis=0)).any()


@dataclass(frozen=True)
class Adapter:
    info: AdapterInfo
    modules: dict[str, LowRank]  # by their names in the model that was trained


def read_adapter(name: str, path: str) -> Adapter:
    """Verify all that can be verified without the model. Raises StartupError."""
    folder = Path(os.path.expanduser(path)).absolute()
    try:
        config = _read_config(folder)
        tensors = _read_tensors(folder)
        modules = _paired(tensors, config)
        if all(module.is_zero for module in modules.values()):
            raise ValueError(f"its update is all zero, as before training ({listed(modules)})")
    except ValueError as error:
        raise StartupError(f"The adapter in {folder} cannot be used: {error}.") from None
    digest = hashlib.sha256(json.dumps({key: module.scale for key, module in modules.items()}).encode())
    for key, tensor in tensors.items():
        digest.update(f"{key} {tensor.dtype.name} {tensor.shape}".encode())
        digest.update(tensor.reshape(-1).view(np.uint8).data)
    num_nonzero = sum(bool(tensor.any()) for tensor in tensors.values())
    return Adapter(AdapterInfo(name, str(folder), digest.hexdigest(), len(modules), len(tensors), num_nonzero), modules)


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


def _read_config(folder: Path) -> dict[str, Any]:
    file = folder / "adapter_config.json"
    config = _parsed(file, json.loads, "give the folder that PEFT's save_pretrained wrote")
    if not isinstance(config, dict):
        raise ValueError(f"{file.name} does not hold a JSON object")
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
    entries = _parsed(file, safetensors.deserialize, "other weight formats are not read")
    tensors = {}
    for key, stored in sorted(entries, key=lambda entry: entry[0]):
        if stored["dtype"] not in _DTYPES:
            raise ValueError(f"{key} is {stored['dtype']}, not a float of 16 bits or more")
        tensors[key] = np.frombuffer(stored["data"], _DTYPES[stored["dtype"]]).reshape(stored["shape"])
    if not tensors:
        raise ValueError(f"{file.name} is empty, so no module is adapted")
    if damaged := [key for key, tensor in tensors.items() if not (abs(tensor.astype(np.float64)) < _MAX_VALUE).all()]:
        raise ValueError(f"there are NaNs or huge values in {listed(damaged)}")
    return tensors


def _paired(tensors: dict[str, np.ndarray], config: dict[str, Any]) -> dict[str, LowRank]:
    parts: dict[str, dict[str, np.ndarray]] = {}
    strays = []
    for key, tensor in tensors.items():
        match = _KEY.fullmatch(key)
        if match and tensor.ndim == 2 and match["part"] not in parts.get(match["module"], ()):
            parts.setdefault(match["module"], {})[match["part"]] = tensor
        else:
            strays.append(key)
    if strays:
        raise ValueError(f"only linear layers can be adapted, which leaves no use for {listed(strays)}")
    if halves := [module for module, found in parts.items() if not found.keys() >= {"lora_A", "lora_B"}]:
        raise ValueError(f"lora_A or lora_B is missing from {listed(halves)}")
    modules = {}
    for module, found in parts.items():
        a, b = found["lora_A"], found["lora_B"]
        rank = _setting_of(module, config, "r", "rank_pattern")
        if not 0 < rank == len(a) == b.shape[1]:
            raise ValueError(f"its config gives {module} rank {rank}, but its shapes are {a.shape} and {b.shape}")
        alpha = _setting_of(module, config, "lora_alpha", "alpha_pattern")
        scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        modules[module] = LowRank(a, b, scale, found.get("base_layer"))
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
