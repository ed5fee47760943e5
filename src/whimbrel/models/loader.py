"""Build a checkpoint's model on a backend."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.checkpoints.gguf.value_heads import ValueHeads
from whimbrel.checkpoints.gguf.weights import GgufWeights
from whimbrel.checkpoints.weights import DummyWeights, SafetensorsWeights, Weights
from whimbrel.core.settings import EngineSettings
from whimbrel.models.caches import CacheGroup
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.lora import Adapters
from whimbrel.models.layers.sharding import ProcessGroup
from whimbrel.models.model import Model
from whimbrel.models.pooling import build_pooling_model
from whimbrel.ops.interface import Format, Ops, Origin
from whimbrel.system.cache_folder import content_id

logger = logging.getLogger(__name__)

_MTP_MODULES = ("mtp", "model.mtp", "language_model.mtp")


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    cache_groups: list[CacheGroup]
    precision: str
    adapters: Adapters
    weight_files: list[Path]
    mtp: "LoadedModel | None" = None  # its own block that guesses tokens ahead


def load_model(
    checkpoint: Checkpoint, settings: EngineSettings, ops: Ops, process_group: ProcessGroup | None = None
) -> LoadedModel:
    weights = _open_weights(checkpoint, settings)
    adapter_format: Format = "float32" if settings.dtype == "float32" else "bfloat16"
    value_heads = ValueHeads.of_config(asdict(checkpoint.text_config))
    adapters = Adapters(ops, weights, adapter_format, checkpoint.text_config.head_dim, value_heads)
    builder = LayerBuilder(ops, weights, settings, adapters, process_group, checkpoint.text_config.num_hidden_layers)
    if checkpoint.pooling:
        model = build_pooling_model(builder, checkpoint, checkpoint.pooling)
    else:
        model = checkpoint.family.model_class()(builder, checkpoint.typed_config)
    mtp = _build_mtp(checkpoint, builder, model)
    weights.check_all_claimed()
    origin = Origin(
        checkpoint.folder,
        builder.precision,
        partial(content_id, weights.files),
        folder=settings.offload_dir,
        max_resident_bytes=settings.max_cpu_memory,
    )
    ops.finish_loading(origin if weights.files else None)
    return LoadedModel(model, builder.cache_groups, builder.precision, adapters, weights.files, mtp)


def _build_mtp(checkpoint: Checkpoint, builder: LayerBuilder, model: Any) -> LoadedModel | None:
    """It shares the model's embedding and head, but has caches of its own and takes no adapters."""
    kind, settings = checkpoint.family.mtp_class(), builder.settings
    if not kind or settings.speculation != "auto" or checkpoint.draft or builder.process_group:
        return None
    module = next((name for name in _MTP_MODULES if builder.has(f"{name}.fc.weight")), None)
    if module is None:
        return None
    adapters = Adapters(builder.ops, builder.weights, "bfloat16", checkpoint.text_config.head_dim)
    own = LayerBuilder(builder.ops, builder.weights, settings, adapters, norm_offset=model.norm_offset)
    return LoadedModel(kind(own / module, checkpoint.text_config, model), own.cache_groups, own.precision, adapters, [])


def _open_weights(checkpoint: Checkpoint, settings: EngineSettings) -> Weights:
    if settings.load_format == "dummy":
        if checkpoint.config.get("quantization_config"):
            logger.warning("Dummy weights are not quantized as config.json says; --quantization chooses their format.")
        return DummyWeights()
    return GgufWeights(checkpoint.gguf) if checkpoint.gguf else SafetensorsWeights(Path(checkpoint.folder))
