"""Name all that shapes a block's bits and that its hash leaves out. The hash has tokens, media, adapters and salt."""

import json
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.core.hashing import hash_bytes
from whimbrel.core.settings import EngineSettings
from whimbrel.engine.executor import ModelExecutor
from whimbrel.system.cache_folder import content_digest, file_digest

# Any other setting counts, so that a new one is safe before anyone has thought about it.
# `max_model_len` does, since it chooses LongRoPE's factors.
_SETTINGS_THAT_CHANGE_NO_BIT = (
    "device",  # what it came to counts
    "threads",
    "max_num_seqs",
    "max_num_batched_tokens",
    "kv_cache_memory",
    "gpu_memory_utilization",
    "encoder_cache_memory",
    "enforce_eager",
    "speculation",
    "draft_model",
    "tokenizer",
    "max_gpu_memory",
    "max_cpu_memory",
    "offload_dir",
    "lora_modules",
    "lora",
    "lora_scale",
    "prompt_cache_dir",
    "prompt_cache_size",
)
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_PACKAGES_THAT_COMPUTE = ("checkpoints", "core", "engine", "models", "ops", "prompts")
_LIBRARIES = ("numpy", "pillow", "av", "pypdfium2")


def fingerprint(checkpoint: Checkpoint, settings: EngineSettings, executor: ModelExecutor) -> str:
    ops, loaded = executor.ops, executor.loaded
    facts = {
        "weights": content_digest(loaded.weight_files),
        "config": [checkpoint.config, *map(checkpoint.read, _PROCESSOR_FILES)],
        "max_image_pixels": checkpoint.max_image_pixels,
        "settings": {key: value for key, value in asdict(settings).items() if key not in _SETTINGS_THAT_CHANGE_NO_BIT},
        "groups": [(group, group.spec.bytes_per_block(ops, settings.block_size)) for group in loaded.cache_groups],
        "backend": (ops.device, ops.instruction_set, loaded.precision),
        "numerics": numerics_version(ops.device, ops.instruction_set),
    }
    return hash_bytes(json.dumps(facts, sort_keys=True, default=repr).encode()).hex()


def numerics_version(device: str, instruction_set: str) -> list[str]:
    """The code itself, since a number would have to be raised by hand with every change to a kernel or a layer."""
    root = Path(__file__).parents[2]
    files = sorted(file for name in _PACKAGES_THAT_COMPUTE for file in (root / name).rglob("*.py"))
    if device == "cpu":
        core = find_spec(f"whimbrel.ops.cpu._{instruction_set}")
        assert core and core.origin
        files.append(Path(core.origin))
    versions = [file_digest(file) for file in files]
    for library in _LIBRARIES if device == "cpu" else (*_LIBRARIES, "torch", "triton"):
        with suppress(metadata.PackageNotFoundError):
            versions.append(metadata.version(library))
    return versions
