"""Build a checkpoint's model on a backend."""

import traceback
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.checkpoints.weights import DummyWeights, SafetensorsWeights, Weights
from whimbrel.core.errors import StartupError
from whimbrel.core.settings import EngineSettings
from whimbrel.models.batch import CacheGroup
from whimbrel.models.config import Config
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.lora import Adapters
from whimbrel.models.layers.sharding import ProcessGroup
from whimbrel.models.model import Model
from whimbrel.ops.interface import Ops, Origin
from whimbrel.system.cache_folder import content_digest


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    cache_groups: list[CacheGroup]
    precision: str
    adapters: Adapters


def load_model(
    checkpoint: Checkpoint, settings: EngineSettings, ops: Ops, process_group: ProcessGroup | None = None
) -> LoadedModel:
    if checkpoint.config.get("quantization_config"):
        raise StartupError("This checkpoint is already quantized; use the ordinary one, with --quantization.")
    weights: Weights = (
        DummyWeights() if settings.load_format == "dummy" else SafetensorsWeights(Path(checkpoint.folder))
    )
    weights.ignore("rotary_emb.inv_freq")  # old checkpoints store what the config implies
    adapters = Adapters(ops, weights, "float32" if settings.dtype == "float32" else "bfloat16")
    builder = LayerBuilder(ops, weights, settings, adapters, process_group)
    model = _build(checkpoint, builder)
    weights.check_all_claimed()
    origin = Origin(
        checkpoint.folder,
        builder.precision,
        partial(content_digest, weights.files),
        folder=settings.offload_dir,
        max_resident_bytes=settings.max_cpu_memory,
    )
    ops.finish_loading(origin if weights.files else None)
    return LoadedModel(model, builder.cache_groups, builder.precision, adapters)


def _build(checkpoint: Checkpoint, builder: LayerBuilder) -> Model:
    model_class = checkpoint.family.model_class()
    try:
        return model_class(builder, Config(checkpoint.config))
    except StartupError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise StartupError(
            f"A value in {Path(checkpoint.folder, 'config.json')} does not fit its architecture: {error!r} in "
            f"`{place.line}` ({Path(place.filename).name}, line {place.lineno})."
        ) from error
