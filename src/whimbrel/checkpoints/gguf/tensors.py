"""A file's tensors, and the views that undo what llama.cpp's converter did to them. They read only when used."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from whimbrel.checkpoints.encodings.ggml import ggml_matrix
from whimbrel.checkpoints.gguf.reader import GgufFile, TensorInfo
from whimbrel.checkpoints.matrix import Matrix
from whimbrel.core.errors import StartupError

MAX_EXPERTS = 2**12
_LAYER_NUMBER = re.compile(r"(?<=\bblk\.)\d{1,5}(?=\.)")


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    matrix: Matrix  # the same elements in the same order, in rows of any width

    @staticmethod
    def stored(info: TensorInfo) -> "Tensor":
        num_rows = math.prod(info.shape[:-1])
        return Tensor(info.shape, ggml_matrix(info.name, info.type, num_rows, info.shape[-1], info.read_rows))

    @staticmethod
    def computed(shape: tuple[int, ...], compute: Callable[..., np.ndarray], *sources: "Tensor") -> "Tensor":
        """For small tensors, since each read computes the whole from the values of the sources."""

        def read(start: int, end: int) -> np.ndarray:
            return compute(*(source.values() for source in sources)).reshape(-1, shape[-1])[start:end]

        name = f"{'+'.join(source.matrix.name for source in sources)} as {shape}"
        return Tensor(shape, Matrix(name, math.prod(shape[:-1]), shape[-1], read, sources[0].matrix.float_type))

    def values(self) -> np.ndarray:
        return self.matrix.read(0, self.matrix.num_outputs).reshape(self.shape)

    def elements(self, start: int, end: int) -> np.ndarray:
        """[start, end) of the flattened tensor."""
        width = self.matrix.num_inputs
        first_row = start // width
        rows = self.matrix.read(first_row, -(-end // width))
        return rows.reshape(-1)[start - first_row * width : end - first_row * width]

    def in_rows(self, width: int) -> Matrix:
        """It stays packed if these are the rows that it was quantized in."""
        if width == self.matrix.num_inputs:
            return self.matrix

        def read(start: int, end: int) -> np.ndarray:
            return self.elements(start * width, end * width).reshape(-1, width)

        name = f"{self.matrix.name} in rows of {width}"
        return Matrix(name, math.prod(self.shape) // width, width, read, self.matrix.float_type)

    def by_first_axis(self) -> Matrix:
        return self.in_rows(math.prod(self.shape[1:]))

    def entry(self, index: int) -> "Tensor":
        """Of a stack of matrices."""
        _, num_rows, width = self.shape
        return Tensor((num_rows, width), self.in_rows(width).rows(index * num_rows, (index + 1) * num_rows))


class Tensors:
    """By name. A method that finds a tensor missing or misshapen raises StartupError, which names the file."""

    def __init__(self, file: GgufFile) -> None:
        self.path: Path = file.path
        self.by_name = {name: Tensor.stored(info) for name, info in file.tensors.items()}

    def __contains__(self, name: str) -> bool:
        return name in self.by_name

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        self.by_name[name] = tensor

    def get(self, name: str, num_axes: int | None = None) -> Tensor:
        if name not in self.by_name:
            raise StartupError(f"{self.path} lacks the tensor {name}; convert the model again.")
        tensor = self.by_name[name]
        if num_axes not in (None, len(tensor.shape)):
            raise self.misshapen(tensor)
        return tensor

    def pop(self, name: str, num_axes: int | None = None) -> Tensor:
        self.get(name, num_axes)
        return self.by_name.pop(name)

    def shape(self, name: str, num_axes: int) -> tuple[int, ...]:
        return self.get(name, num_axes).shape

    def matching(self, pattern: str) -> list[str]:
        return [name for name in self.by_name if re.fullmatch(pattern, name)]

    def drop(self, pattern: str) -> None:
        for name in self.matching(pattern):
            del self.by_name[name]

    def misshapen(self, tensor: Tensor) -> StartupError:
        return StartupError(
            f"The tensor {tensor.matrix.name} in {self.path} has the shape {tensor.shape}, which does not fit."
        )

    def renamed(self, names: Mapping[str, str]) -> dict[str, Tensor]:
        return {original_name(name, names) or name: tensor for name, tensor in self.by_name.items()}

    def split(self, fused: str, sizes: Mapping[str, int]) -> None:
        """Cut a matrix or a bias into runs of outputs."""
        tensor = self.pop(fused)
        if tensor.shape[0] != sum(sizes.values()):
            raise self.misshapen(tensor)
        first = 0
        for name, size in sizes.items():
            self[name] = Tensor((size, *tensor.shape[1:]), tensor.by_first_axis().rows(first, first + size))
            first += size

    def join(self, fused: str, names: Sequence[str]) -> None:
        """Put equal matrices or biases one below the other."""
        parts = self._pop_alike(names, None)
        shape = len(parts) * parts[0].shape[0], *parts[0].shape[1:]
        self[fused] = Tensor(shape, Matrix.stack([part.by_first_axis() for part in parts]))

    def join_experts(self, fused: str, gate: str, up: str) -> None:
        """Into [experts, 2 * outputs, inputs], with each expert's gate above its up."""
        gates, ups = self._pop_alike((gate, up), 3)
        count, num_rows, width = gates.shape
        if count > MAX_EXPERTS:
            raise self.misshapen(gates)
        halves = [tensor.entry(index).matrix for index in range(count) for tensor in (gates, ups)]
        self[fused] = Tensor((count, 2 * num_rows, width), replace(Matrix.stack(halves), name=fused))

    def part_pairs(self, name: str, head_dim: int) -> None:
        tensor = self.get(name)
        if tensor.shape[0] % head_dim or head_dim % 2 or tensor.shape[0] > 2**20:
            raise self.misshapen(tensor)
        self[name] = Tensor(tensor.shape, tensor.by_first_axis().take_rows(pairs_apart(tensor.shape[0], head_dim)))

    def _pop_alike(self, names: Sequence[str], num_axes: int | None) -> list[Tensor]:
        parts = [self.pop(name, num_axes) for name in names]
        for part in parts:
            if part.shape != parts[0].shape:
                raise self.misshapen(part)
        return parts


def pairs_apart(num_rows: int, head_dim: int) -> np.ndarray:
    """GGUF's `llama` rotates neighbours in a head, and transformers its two halves. For each row, the file's."""
    return np.arange(num_rows).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).reshape(-1)


def original_name(name: str, names: Mapping[str, str]) -> str | None:
    """`names` has {} for a layer's number, and maps whole names, or modules without their `.weight` or `.bias`."""
    layer = _LAYER_NUMBER.search(name)
    pattern = _LAYER_NUMBER.sub("{}", name, count=1)
    module, _, suffix = pattern.rpartition(".")
    if pattern in names:
        return names[pattern].format(layer and layer[0])
    if module in names:
        return f"{names[module].format(layer and layer[0])}.{suffix}"
    return None


def within(theirs: str, ours: str, names: Mapping[str, str]) -> dict[str, str]:
    """The table with a prefix on each side."""
    return {theirs + name: ours + original for name, original in names.items()}
