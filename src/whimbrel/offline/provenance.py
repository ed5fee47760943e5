"""What the answers of a batch were made with, so that a resumed run adds no answers of another model."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.cluster.pin import files_read_by_workers
from whimbrel.core.settings import EngineSettings, flag_name
from whimbrel.prompts.settings import PromptSettings
from whimbrel.system.cache_folder import content_digest

Provenance = dict[str, Any]
"""Stored with each answer. A key is left out where a setting has its default, so a new setting needs no new version."""

VERSION = 1
# Those that change an answer by more than rounding. Threads, devices and limits may change between two runs.
_ENGINE_SETTINGS = ("dtype", "quantization", "lora_scale", "task", "pooling", "kv_cache_dtype")
_PROMPT_SETTINGS = ("max_image_tokens", "video_fps", "video_max_frames", "pdf_mode")
_FILES = {
    "config": ("config.json", "generation_config.json", "*processor_config.json"),
    "tokenizer": ("tokenizer*", "vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    "chat_template": ("chat_template.*",),
}
_POOLING_FILES = ("modules.json", "config_sentence_transformers.json", "[0-9]_*/*")
_DIGESTS = {
    "weights": "the weights",
    "config": "the config",
    "tokenizer": "the tokenizer",
    "chat_template": "the chat template",
    "modules": "the pooling modules",
    "lora": "--lora",
    "lora_modules": "--lora-modules",
}


def provenance_of(checkpoint: Checkpoint, engine: EngineSettings, prompts: PromptSettings) -> Provenance:
    facts: Provenance = {"version": VERSION}
    if engine.load_format == "dummy":
        facts["load_format"] = "dummy"
    for settings, names in ((engine, _ENGINE_SETTINGS), (prompts, _PROMPT_SETTINGS)):
        for name in names:
            if getattr(settings, name) != getattr(type(settings), name):
                facts[name] = getattr(settings, name)
    files = {name: _matching(checkpoint.folder, patterns) for name, patterns in _FILES.items()}
    files["weights"] = [file for file in files_read_by_workers(checkpoint, engine) if file.name != "tokenizer.json"]
    if checkpoint.pooling:
        files["modules"] = _matching(checkpoint.folder, _POOLING_FILES)
    if checkpoint.tokenizer_folder:
        files["tokenizer"] = _matching(checkpoint.tokenizer_folder, _FILES["tokenizer"] + _FILES["chat_template"])
    if prompts.chat_template:
        files["chat_template"] = [Path(prompts.chat_template)]
    facts |= {name: _digest(listed) for name, listed in files.items() if listed}
    if engine.lora:
        facts["lora"] = _adapter_digest(engine.lora)
    if engine.lora_modules:
        named = (entry.split("=", 1) for entry in engine.lora_modules)
        facts["lora_modules"] = {name: _adapter_digest(folder) for name, folder in named}
    return facts


def differences(earlier: Mapping[str, Any], present: Provenance) -> list[str]:
    """In words, such as "--quantization was int8, and is now unset"."""
    if earlier.get("version") != VERSION:
        return ["another version of Whimbrel wrote it"]
    found = []
    for name in sorted(earlier.keys() | present.keys(), key=lambda name: (name in _DIGESTS, name)):
        was, now = earlier.get(name), present.get(name)
        if was == now:
            continue
        if name in _DIGESTS:
            found.append(f"the files of {_DIGESTS[name]} differ")
        else:
            found.append(f"{flag_name(name)} was {_shown(was)}, and is now {_shown(now)}")
    return found


def _shown(value: object) -> str:
    return "unset" if value is None else str(value)


def _matching(folder: str, patterns: Iterable[str]) -> list[Path]:
    return sorted(file for pattern in patterns for file in Path(folder).glob(pattern) if file.is_file())


def _adapter_digest(folder: str) -> str:
    return _digest(_matching(folder, ("adapter_*", *_FILES["chat_template"])))


def _digest(files: list[Path]) -> str:
    return content_digest(files)[:12]
