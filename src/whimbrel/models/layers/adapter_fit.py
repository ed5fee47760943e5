"""Match an adapter's tensors with a model's. Each must find a place or have no effect."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from whimbrel.checkpoints.adapters import Adapter, LowRank
from whimbrel.checkpoints.checkpoint import listed
from whimbrel.checkpoints.matrix import Matrix
from whimbrel.checkpoints.weights import Weights
from whimbrel.core.errors import StartupError

# One decoder layer is model.layers.0, model.language_model.layers.0, language_model.model.layers.0 and more,
# by the class that an adapter was trained on and the release of transformers.
_WRAPPERS = re.compile(r"(?:(?:model|language_model|text_model|llm|backbone)\.)*")
_TOWER, _OLD_TOWER = "vision_tower.", "vision_tower.vision_model."  # SigLIP, since transformers 5 and before
_BY_TOKEN = ("embed_tokens.weight", "lm_head.weight")
_COMPARED_ROWS = 1024

_TWICE = "it has a second update, under another prefix, for"
_UNKNOWN = "the model has nothing named"
_OTHER_SHAPE = "it was trained on another model, with other shapes in"
_MORE_TOKENS = "it must be merged into its model (PEFT's merge_and_unload), since it adds tokens to"
_UNREACHABLE = (
    "it must be merged into its model (PEFT's merge_and_unload), since only linear layers, embeddings and norms can "
    "be adapted, not experts or convolutions such as"
)


@dataclass(frozen=True)
class Changes:
    """What an adapter does to each tensor that it changes, by the tensor's name in the model."""

    low_ranks: dict[str, LowRank] = field(default_factory=dict)
    differences: dict[str, Matrix] = field(default_factory=dict)  # float32: the saved tensor less the checkpoint's


def fit(adapter: Adapter, tensors: Mapping[str, Matrix], weights: Weights) -> Changes:
    """`tensors` are those that can be changed. Raises StartupError."""
    model = _Model(tensors, weights)
    changes = Changes()
    problems: dict[str, list[str]] = {}
    for name, module in adapter.modules.items():
        if problem := model.place_low_rank(f"{name}.weight", module, changes):
            problems.setdefault(problem, []).append(name)
    for name, values in adapter.saved.items():
        if problem := model.place_saved(name, values, adapter.info.digest, changes):
            problems.setdefault(problem, []).append(name)
    if not (problems or changes.low_ranks or changes.differences):
        problems["it changes nothing, as before training, in"] = [*adapter.modules, *adapter.saved]
    if problems:
        causes = "; ".join(f"{problem} {listed(names)}" for problem, names in problems.items())
        raise StartupError(f"The adapter in {adapter.info.path} does not fit this model: {causes}.")
    return changes


class _Model:
    """Each `place_` method adds one tensor's change, or says why it cannot."""

    def __init__(self, tensors: Mapping[str, Matrix], weights: Weights) -> None:
        self.tensors, self.weights = tensors, weights
        self.names = {_bare(name): name for name in tensors}
        self.wrappers = sorted({name.removesuffix(_WRAPPERS.sub("", name, count=1)) for name in tensors})

    def place_low_rank(self, trained_name: str, module: LowRank, changes: Changes) -> str | None:
        name = self.names.get(_bare(trained_name))
        if name is None:
            if self._stored_name(trained_name) is None:
                return _UNKNOWN
            return None if module.is_zero else _UNREACHABLE  # training leaves at zero what it never runs
        base = self.tensors[name]
        if name in changes.low_ranks:
            return _TWICE
        if (len(module.b), module.a.shape[1]) != (base.num_outputs, base.num_inputs):
            return _OTHER_SHAPE
        if not module.is_zero:
            changes.low_ranks[name] = module
        return None

    def place_saved(self, trained_name: str, values: np.ndarray, digest: str, changes: Changes) -> str | None:
        name = self.names.get(_bare(trained_name))
        if name is None:
            return self._check_unchanged(trained_name, values)
        base, saved = self.tensors[name], np.atleast_2d(values)
        if name in changes.differences:
            return _TWICE
        if saved.shape[1:] != (base.num_inputs,):
            return _OTHER_SHAPE
        # Trainers resize these to the tokenizer, which is often a little shorter than the model's padded vocabulary.
        if name.endswith(_BY_TOKEN) and len(saved) > base.num_outputs:
            return _MORE_TOKENS
        if not name.endswith(_BY_TOKEN) and len(saved) != base.num_outputs:
            return _OTHER_SHAPE
        if not _is_copy(saved, base):
            changes.differences[name] = _difference(f"{digest} {name}", saved, base)
        return None

    def _check_unchanged(self, trained_name: str, values: np.ndarray) -> str | None:
        if (name := self._stored_name(trained_name)) is None:
            return _UNKNOWN
        try:
            self.weights.claim(name, values.shape)
        except StartupError:
            return _OTHER_SHAPE
        stored = self.weights.read(name, 0, values.size)
        return None if _is_copy(values.reshape(1, -1), Matrix.of_array(name, stored[None])) else _UNREACHABLE

    def _stored_name(self, trained_name: str) -> str | None:
        bare = _bare(trained_name)
        names = (wrapper + each for wrapper in self.wrappers for each in (bare, bare.replace(_TOWER, _OLD_TOWER)))
        return next((name for name in names if name in self.weights), None)


def _bare(name: str) -> str:
    return _WRAPPERS.sub("", name, count=1).replace(_OLD_TOWER, _TOWER)


def _is_copy(saved: np.ndarray, base: Matrix) -> bool:
    """Whether it holds the first rows of the base, in whatever type the trainer loaded them."""
    for start in range(0, len(saved), _COMPARED_ROWS):
        piece = saved[start : start + _COMPARED_ROWS]
        stored = base.read(start, start + len(piece)).astype(np.float32).astype(saved.dtype)
        if not np.array_equal(piece, stored):
            return False
    return True


def _difference(name: str, saved: np.ndarray, base: Matrix) -> Matrix:
    def read(start: int, end: int) -> np.ndarray:
        rows, piece = np.zeros((end - start, base.num_inputs), np.float32), saved[start:end]
        if len(piece):
            rows[: len(piece)] = piece.astype(np.float32) - base.read(start, start + len(piece)).astype(np.float32)
        return rows

    return Matrix(name, base.num_outputs, base.num_inputs, read)
