"""Build a model of real size from its config, without any weights."""

import math

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.checkpoints.weights import DummyWeights
from whimbrel.core.settings import EngineSettings
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.lora import Adapters


class IdleOps:
    def __getattr__(self, name):
        return lambda *args, **options: None


def count_parameters(config):
    """How many numbers the model asks its checkpoint for. A tied head counts once."""
    checkpoint, ops, weights = Checkpoint("folder", config, {}), IdleOps(), DummyWeights()
    adapters = Adapters(ops, weights, "bfloat16", checkpoint.text_config.head_dim)
    checkpoint.family.model_class()(LayerBuilder(ops, weights, EngineSettings(), adapters), checkpoint.typed_config)
    return sum(math.prod(shape) for shape in weights.shapes.values())
