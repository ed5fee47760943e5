"""From the models on the command line and those of --config to the settings of each."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from whimbrel.cli.flags import read_settings
from whimbrel.cluster.settings import ClusterSettings
from whimbrel.core.errors import StartupError
from whimbrel.core.settings import EngineSettings, flag_name
from whimbrel.prompts.settings import PromptSettings
from whimbrel.serving.limits import Limits
from whimbrel.serving.settings import ModelSettings, ModelSpec, ServerSettings, check_names

# One value of these cannot be meant for every model.
_OF_ONE_MODEL = ("served_model_name", "revision", "model_type", "mmproj", "tokenizer", "lora", "lora_modules")
_MAX_MODELS = 256
# A KV pool costs memory only as it fills, and seldom do more than this many fill at once.
_MOST_KV_SHARES = 3


def read_specs(
    args: argparse.Namespace, server: ServerSettings, defaults: Mapping[str, Any], tables: Sequence[Mapping[str, Any]]
) -> list[ModelSpec]:
    """Each table has the values of one model, which win over the flags. No table stands for one model, by the flags."""
    tables = tables or [{}]
    if len(tables) > _MAX_MODELS:
        raise StartupError(f"{len(tables)} models are named, and the limit is {_MAX_MODELS}.")
    shared = ModelSpec(
        ModelSettings(**{entry.name: getattr(server, entry.name) for entry in fields(ModelSettings)}),
        read_settings(args, EngineSettings, defaults),
        read_settings(args, PromptSettings, defaults),
        read_settings(args, ClusterSettings, defaults),
        read_settings(args, Limits, defaults),
    )
    if len(tables) > 1:
        _check_shared(shared)
        num_shares = min(len(tables), server.max_loaded_models or len(tables), _MOST_KV_SHARES)
        kv_share = max(shared.engine.gpu_memory_utilization / num_shares, 0.01)
        shared = replace(shared, engine=replace(shared.engine, gpu_memory_utilization=kv_share))
    specs = [_with_table(shared, table, is_one_of_several=len(tables) > 1) for table in tables]
    check_names(specs)
    if any(spec.workers.is_published and (len(specs) > 1 or spec.settings.idle_timeout) for spec in specs):
        raise StartupError("The router's and the KV events' ports are for a server of one model that stays loaded.")
    return specs


def _check_shared(shared: ModelSpec) -> None:
    values = vars(shared.settings) | vars(shared.engine)
    for name in _OF_ONE_MODEL:
        if values[name]:
            raise StartupError(f"{flag_name(name)} is for one model; with several, put it in a table of --config.")


def _with_table(shared: ModelSpec, table: Mapping[str, Any], is_one_of_several: bool) -> ModelSpec:
    parts = {}
    for name in ("settings", "engine", "prompts", "workers", "limits"):
        part = getattr(shared, name)
        parts[name] = replace(part, **{key: value for key, value in table.items() if key in vars(part)})
    return ModelSpec(**parts, is_context_a_cap=is_one_of_several and "max_model_len" not in table)
