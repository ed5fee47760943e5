"""Attach LoRA adapters to a model's linear layers.

A layer's update, b @ (scale * a @ x), enters its product as a bias for each row. So base weights are never touched,
whatever their precision, and a row whose scale is zero keeps the base model's bits.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from whimbrel.checkpoints.adapters import Adapter, LowRank
from whimbrel.checkpoints.checkpoint import listed
from whimbrel.checkpoints.weights import Weights
from whimbrel.core.errors import StartupError
from whimbrel.models.layers.sharding import Shard
from whimbrel.ops.interface import Handle, Matrix, Ops, Precision, Tensor

# One decoder layer is model.layers.0, model.language_model.layers.0, language_model.model.layers.0 and more,
# by the class that an adapter was trained on and the release of transformers.
_WRAPPERS = re.compile(r"(?:(?:model|language_model|text_model|llm)\.)*")

# A survey runs this many tokens and wants fewer, so that a layer's rows tell which of the two it works on.
SURVEY_TOKENS, SURVEY_WANTED = 3, 2


class Scales(NamedTuple):
    """One adapter's scale, as a column: for each token of a step, and for each whose logits are wanted."""

    of_tokens: Tensor
    of_wanted: Tensor


class Projection(NamedTuple):
    """A module of the checkpoint, and the outputs of it that this rank computes."""

    module: str
    matrix: Matrix
    outputs: Shard


@dataclass(eq=False)
class LoraTarget:
    """A product that adapters can reach: one projection, or several of one input side by side."""

    adapters: "Adapters"
    inputs: Shard
    projections: Sequence[Projection]
    updates: dict[str, tuple[Handle, Handle]] = field(default_factory=dict)  # a and b, by digest
    surveyed_rows: set[int] = field(default_factory=set)

    def add_updates(self, x: Tensor, total: Tensor | None) -> Tensor | None:
        ops = self.adapters.ops
        if self.adapters.is_surveying:
            self.surveyed_rows.add(len(ops.download(x)))
        for digest, scales in self.adapters.active.items():
            if digest in self.updates:
                a, b = self.updates[digest]
                column = scales.of_wanted if SURVEY_WANTED in self.surveyed_rows else scales.of_tokens
                total = ops.linear(ops.linear(x, a) * column, b, total)
        return total

    @property
    def follows_requests(self) -> bool:
        """Whether each of its rows is known to belong to one request, which is not so in a tower."""
        return self.surveyed_rows in ({SURVEY_TOKENS}, {SURVEY_WANTED})


class Adapters:
    """The sites of one model, and the adapters that are attached to them."""

    def __init__(self, ops: Ops, weights: Weights, precision: Precision) -> None:
        self.ops, self.weights, self.precision = ops, weights, precision
        self.lora_targets: list[LoraTarget] = []
        self.digests: set[str] = set()
        # Set while a step is recorded, so that no model file needs a word of adapters.
        self.active: Mapping[str, Scales] = {}
        self.is_surveying = False

    def lora_target(self, inputs: Shard, projections: Sequence[Projection]) -> LoraTarget:
        self.lora_targets.append(LoraTarget(self, inputs, projections))
        return self.lora_targets[-1]

    @contextmanager
    def applied(self, scales: Mapping[str, Scales], is_surveying: bool = False) -> Iterator[None]:
        self.active, self.is_surveying = scales, is_surveying
        try:
            yield
        finally:
            self.active, self.is_surveying = {}, False

    def attach(self, adapter: Adapter) -> None:
        """The sites must have been surveyed. Raises StartupError, and then nothing has changed."""
        if problem := self._misfit(adapter):
            raise StartupError(f"The adapter in {adapter.info.path} does not fit this model: {problem}.")
        digest = adapter.info.digest
        modules = {_bare(name): module for name, module in adapter.modules.items() if not module.is_zero}
        loaded = {}
        for index, lora_target in enumerate(self.lora_targets):
            if any(found := [modules.get(_bare(projection.module)) for projection in lora_target.projections]):
                a, b = _stacked(lora_target, found)
                loaded[lora_target] = self._load(f"{digest} {index} a", a), self._load(f"{digest} {index} b", b)
        self.ops.finish_loading(None)
        for lora_target, update in loaded.items():
            lora_target.updates[digest] = update
        self.digests.add(digest)

    def _load(self, name: str, values: np.ndarray) -> Handle:
        matrix = Matrix(name, len(values), values.shape[1], lambda start, end: values[start:end])
        return self.ops.load_linear(matrix, self.precision)

    def _misfit(self, adapter: Adapter) -> str | None:
        projections = [(each, lora_target) for lora_target in self.lora_targets for each in lora_target.projections]
        matrices = {_bare(each.module): each.matrix for each, _ in projections}
        unreachable = {_bare(each.module) for each, lora_target in projections if not lora_target.follows_requests}
        wrappers = {each.module.removesuffix(_bare(each.module)) for each, _ in projections}
        problems: dict[str, list[str]] = {}
        seen = set()
        for name, module in adapter.modules.items():
            bare = _bare(name)
            matrix = matrices.get(bare)
            shape = len(module.b), module.a.shape[1]
            if bare in seen:
                problem = "it has a second update, under another prefix, for"
            elif matrix is None and not any(f"{wrapper}{bare}.weight" in self.weights for wrapper in wrappers):
                problem = "the model has no linear layer named"
            elif matrix and shape != (matrix.num_outputs, matrix.num_inputs):
                problem = "it was trained on another model, with other shapes in"
            elif module.base is not None and not (matrix and _are_equal(module.base, matrix)):
                problem = "it replaces the base weights of"
            # Training on text alone leaves a tower's updates at zero, and those do no harm.
            elif (matrix is None or bare in unreachable) and not module.is_zero:
                problem = "only the decoder's linear layers can be adapted, not a tower's or an expert's such as"
            else:
                seen.add(bare)
                continue
            problems.setdefault(problem, []).append(name)
        return "; ".join(f"{problem} {listed(names)}" for problem, names in problems.items()) or None


def _bare(module: str) -> str:
    return _WRAPPERS.sub("", module, count=1)


def _are_equal(values: np.ndarray, matrix: Matrix) -> bool:
    return np.array_equal(values.astype(np.float32), matrix.read(0, matrix.num_outputs).astype(np.float32))


def _stacked(lora_target: LoraTarget, modules: Sequence[LowRank | None]) -> tuple[np.ndarray, np.ndarray]:
    """One a and one b for all the site's projections: each a below the last, and the b's along a diagonal."""
    a = np.concatenate([m.a[:, lora_target.inputs.span].astype(np.float32) * np.float32(m.scale) for m in modules if m])
    b = np.zeros((sum(len(projection.outputs) for projection in lora_target.projections), len(a)), np.float32)
    row = column = 0
    for projection, module in zip(lora_target.projections, modules, strict=True):
        if module:
            b[row : row + len(projection.outputs), column : column + len(module.a)] = module.b[projection.outputs.span]
            column += len(module.a)
        row += len(projection.outputs)
    return a, b
