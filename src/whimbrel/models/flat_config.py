"""The decoder's part of a config.json that no class of transformers has filled in or brought up to date."""

from typing import Any

from whimbrel.core.errors import StartupError
from whimbrel.models.config import Config


def with_defaults(config: Config, **defaults: Any) -> Config:
    return Config(defaults | {name: value for name, value in config.values.items() if value is not None})


def decoder_config(config: Config, **defaults: Any) -> Config:
    """With the defaults that Llama, Qwen2 and Qwen3 have in common, and RoPE under `rope_parameters`."""
    values = with_defaults(config, hidden_act="silu", rms_norm_eps=1e-6, rope_theta=1e4, **defaults).values
    if values.get("use_sliding_window"):
        raise StartupError("config.json has use_sliding_window, which this architecture is not published with.")
    rope = values.get("rope_parameters") or values.get("rope_scaling") or {}
    rope = {"rope_theta": values["rope_theta"], "rope_type": rope.get("type", "default")} | rope
    return Config(values | {"rope_parameters": rope, "sliding_window": None})
