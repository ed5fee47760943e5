"""The GEMMA4_ variables of the persona server, as defaults for the settings of `whimbrel serve`."""

import logging
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from whimbrel.core.errors import StartupError
from whimbrel.core.settings import EngineSettings
from whimbrel.prompts.settings import PromptSettings
from whimbrel.serving.settings import ServerSettings

_PREFIX = "GEMMA4_"
_CONTEXT_TOKENS = 131072
# variable: (setting, default). ATTN_IMPLEMENTATION has nothing to set.
_VARIABLES: dict[str, tuple[str, Any]] = {
    "MODEL_DIR": ("model", None),
    "ADAPTER_DIR": ("lora", None),
    "TEMPLATE_PATH": ("chat_template", None),
    "STATE_PATH": ("state_file", None),
    "OFFLOAD_DIR": ("offload_dir", None),
    "SYSTEM_PROMPT_PATH": ("system_prompt_file", "system_prompt.md"),
    "HOST": ("host", "127.0.0.1"),
    "PORT": ("port", 8091),
    "ALIAS": ("served_model_name", None),
    "LORA_SCALE": ("lora_scale", 0.45),
    "MAX_CONTEXT": ("max_model_len", None),
    "MAX_IMAGE_TOKENS": ("max_image_tokens", 1120),
    "MAX_GPU_MEMORY": ("max_gpu_memory", "14GiB"),
    "MAX_CPU_MEMORY": ("max_cpu_memory", "48GiB"),
}
_BEHAVIOUR = {
    "override_generation_config": {"temperature": 0, "top_p": 0.95, "max_new_tokens": 256},
    "default_chat_template_kwargs": {"enable_thinking": False},
    "strict_max_tokens": True,
}


def persona_defaults(environment: Mapping[str, str], names_model: bool) -> dict[str, Any]:
    """Empty unless the model comes from GEMMA4_MODEL_DIR: an adapter or a prompt must not stray onto another."""
    if names_model or not environment.get(f"{_PREFIX}MODEL_DIR"):
        if any(environment.get(_PREFIX + variable) for variable in _VARIABLES):
            logging.getLogger("whimbrel").warning(
                "The GEMMA4_ variables are ignored: they apply only when GEMMA4_MODEL_DIR alone names the model."
            )
        return {}
    kinds = (ServerSettings, EngineSettings, PromptSettings)
    parsers = {entry.name: entry.metadata.get("parse") for kind in kinds for entry in fields(kind)}
    defaults: dict[str, Any] = dict(_BEHAVIOUR)
    for variable, (name, default) in _VARIABLES.items():
        text, parse = environment.get(_PREFIX + variable), parsers[name]
        assert parse
        try:
            defaults[name] = parse(text) if text else default
        except ValueError as error:
            raise StartupError(f"{_PREFIX}{variable} {error}, not {text!r}.") from None
    folder = Path(defaults["model"]).expanduser()
    if not folder.is_dir():
        raise StartupError(f"{_PREFIX}MODEL_DIR must be a folder that exists, not {defaults['model']!r}.")
    defaults["served_model_name"] = defaults["served_model_name"] or folder.absolute().name
    defaults["max_model_len"] = defaults["max_model_len"] or _default_context(folder)
    return defaults


def _default_context(folder: Path) -> int | None:
    """The persona server's, unless the model has no more than that."""
    from whimbrel.checkpoints.checkpoint import read_json

    config = read_json(folder / "config.json")
    num_positions = (config.get("text_config") or config).get("max_position_embeddings")
    return _CONTEXT_TOKENS if isinstance(num_positions, int) and num_positions > _CONTEXT_TOKENS else None
