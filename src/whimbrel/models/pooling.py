"""From a text's hidden states to one vector or one score."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.checkpoints.configs.encoder import EncoderConfig
from whimbrel.checkpoints.matrix import Matrix
from whimbrel.checkpoints.pooling import Dense, Pooling, PoolingMode
from whimbrel.checkpoints.weights import DummyWeights, SafetensorsWeights, Weights
from whimbrel.core.errors import StartupError
from whimbrel.models.layers.basic import Linear
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.ops.interface import Ops, Tensor


def _weighted_mean(rows: np.ndarray, first_position: int) -> np.ndarray:
    weights = np.arange(first_position + 1, first_position + 1 + len(rows), dtype=np.float32)[:, None]
    return (rows * weights).sum(axis=0) / weights.sum()


# Each takes the rows of one text, and the position of the first. numpy adds rows in order, so a text has one sum.
POOLERS: dict[PoolingMode, Callable[[np.ndarray, int], np.ndarray]] = {
    "cls": lambda rows, _: rows[0],
    "lasttoken": lambda rows, _: rows[-1],
    "max": lambda rows, _: rows.max(axis=0),
    "mean": lambda rows, _: rows.sum(axis=0) / len(rows),
    "mean_sqrt_len_tokens": lambda rows, _: rows.sum(axis=0) / len(rows) ** 0.5,
    "weightedmean": _weighted_mean,
}


def build_pooling_model(builder: LayerBuilder, checkpoint: Checkpoint, pooling: Pooling) -> Any:
    """A `TextEncoder`, or a decoder whose `logits` are its hidden states or its scores."""
    family, config = checkpoint.family.model_class(), checkpoint.typed_config
    if isinstance(config, EncoderConfig):
        return family(builder, config, has_classifier=pooling.task == "score")
    if not pooling.answer_ids:  # it needs no head, and may have none
        config = replace(config, tie_word_embeddings=True)
    shared = {entry.name: getattr(builder, entry.name) for entry in fields(builder)}
    return family(_DecoderBuilder(**shared, pooling=pooling), config)


@dataclass(frozen=True, kw_only=True)
class _DecoderBuilder(LayerBuilder):
    pooling: Pooling

    def head(self, name: str, num_inputs: int, vocab_size: int) -> Any:
        answer_ids, builder = self.pooling.answer_ids, self.unquantized()
        if self.pooling.task == "embed" or not answer_ids:
            self.weights.ignore(prefix="lm_head.")
        if self.pooling.task == "embed":
            self.weights.ignore(prefix="score.")
            return lambda hidden: hidden
        if not answer_ids:
            return builder.linear("score", num_inputs, 1)
        if max(answer_ids) >= vocab_size:
            raise StartupError(f"The reranker answers with token {max(answer_ids)}, but has only {vocab_size} tokens.")
        head = self.matrix(f"{name}.weight", vocab_size, num_inputs)
        yes, *no = (head.read(each, each + 1).astype(np.float32) for each in answer_ids)
        return builder.linear_of(Matrix.of_array(f"{head.name}{answer_ids}", yes - no[0] if no else yes))


class DenseLayers:
    """sentence-transformers' Dense modules. Load them after the model, since their files are not part of its pack."""

    def __init__(self, ops: Ops, checkpoint: Checkpoint, pooling: Pooling, is_dummy: bool) -> None:
        self._layers = [
            _dense_layer(
                ops, DummyWeights() if is_dummy else SafetensorsWeights(Path(checkpoint.folder, each.folder)), each
            )
            for each in pooling.dense
        ]
        if self._layers:
            ops.finish_loading(None)

    def __call__(self, pooled: Tensor) -> Tensor:
        for layer in self._layers:
            pooled = layer(pooled)
        return pooled


def _dense_layer(ops: Ops, weights: Weights, dense: Dense) -> Linear:
    shape = dense.num_outputs, dense.num_inputs
    values = weights.matrix("linear.weight", shape).read(0, dense.num_outputs).astype(np.float32)
    bias = None
    if dense.has_bias:
        weights.claim("linear.bias", shape[:1])
        bias = ops.upload(weights.read("linear.bias", 0, dense.num_outputs).astype(np.float32)[None])
    weights.check_all_claimed()
    return Linear(ops, ops.load_linear(Matrix.of_array(dense.folder, values), "float32"), bias, dense.activation)
