"""The tensors of a GGUF and its projector, as the weights that a model asks for."""

import logging
import math
import re

import numpy as np

from whimbrel.checkpoints.checkpoint import GgufFiles
from whimbrel.checkpoints.encodings.ggml import widening_notice
from whimbrel.checkpoints.files import listed
from whimbrel.checkpoints.gguf.source import GgufSource
from whimbrel.checkpoints.gguf.tensors import Tensor
from whimbrel.checkpoints.matrix import Matrix
from whimbrel.checkpoints.weights import Weights
from whimbrel.core.errors import StartupError

logger = logging.getLogger(__name__)

# A file stacks its experts: `experts.3.up_proj.weight` is entry 3 of `experts.up_proj.weight`.
_EXPERT = re.compile(r"(?P<module>.*\bexperts)\.(?P<index>\d+)\.(?P<rest>.*)")


class GgufWeights(Weights):
    def __init__(self, files: GgufFiles) -> None:
        source = GgufSource(files)
        self.files = [part for file in source.files for part in file.parts]
        self.label = " with ".join(str(file.path) for file in source.files)
        self.tensors = source.conversion.tensors
        self.unclaimed = set(self.tensors)
        stored = [info for file in source.files for info in file.tensors.values()]
        if notice := widening_notice((info.type, math.prod(info.shape)) for info in stored):
            logger.warning(notice)

    def __contains__(self, name: str) -> bool:
        return self._find(name) is not None

    def claim(self, name: str, shape: tuple[int, ...]) -> str:
        return self._claim(name, shape).matrix.float_type

    def read(self, name: str, start: int, end: int) -> np.ndarray:
        found = self._find(name)
        assert found, "a tensor is claimed before it is read"
        return found[1].elements(start, end)

    def matrix(self, name: str, shape: tuple[int, ...], num_row_dims: int = 1) -> Matrix:
        return self._claim(name, shape).in_rows(math.prod(shape[num_row_dims:]))

    def ignore(self, suffix: str = "", prefix: str = "") -> None:
        self.unclaimed -= {name for name in self.unclaimed if name.startswith(prefix) and name.endswith(suffix)}

    def check_all_claimed(self) -> None:
        if self.unclaimed:
            names = [self.tensors[name].matrix.name for name in self.unclaimed]
            raise StartupError(f"{self.label} has tensors that its architecture has no use for: {listed(names)}.")

    def _claim(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if not (found := self._find(name)):
            raise StartupError(f"{self.label} lacks the weight that transformers calls {name}.")
        key, tensor = found
        if _squeezed(tensor.shape) != _squeezed(shape):
            raise StartupError(
                f"The tensor {tensor.matrix.name} in {self.label} has the shape {tensor.shape}, "
                f"but the metadata implies {shape}."
            )
        self.unclaimed.discard(key)
        return tensor

    def _find(self, name: str) -> tuple[str, Tensor] | None:
        if name in self.tensors:
            return name, self.tensors[name]
        if expert := _EXPERT.fullmatch(name):
            key, index = f"{expert['module']}.{expert['rest']}", int(expert["index"])
            stack = self.tensors.get(key)
            if stack and len(stack.shape) == 3 and index < stack.shape[0]:
                return key, stack.entry(index)
        return None


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Converters add and drop axes of length 1."""
    return tuple(length for length in shape if length != 1)
