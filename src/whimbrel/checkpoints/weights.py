"""A checkpoint's tensors, read piece by piece so that loading never holds much more than the result."""

import math
from pathlib import Path
from typing import Protocol

import ml_dtypes
import numpy as np
import xxhash

from whimbrel.checkpoints.configs.quantization import read_quantization
from whimbrel.checkpoints.encodings.grouped import Weight
from whimbrel.checkpoints.encodings.methods import ACTIVATION_SCALES, codes_name, quantized_matrix
from whimbrel.checkpoints.files import listed
from whimbrel.checkpoints.matrix import Matrix
from whimbrel.checkpoints.safetensors import DTYPES, FLOAT_TYPES, StoredTensors, weight_files
from whimbrel.core.errors import StartupError

# What older checkpoints store though the config implies it, and the value head that TRL trains beside the model.
_UNUSED_SUFFIXES = (
    "inv_freq",
    "cos_cached",
    "sin_cached",
    "position_ids",
    "v_head.summary.weight",
    "v_head.summary.bias",
)


class Weights(Protocol):
    files: list[Path]

    def __contains__(self, name: str) -> bool: ...

    def claim(self, name: str, shape: tuple[int, ...]) -> str:
        """Check that the tensor is there and count it as used. Returns the name of its type."""

    def stored_shape(self, name: str) -> tuple[int, ...]:
        """Of a tensor that tools save in several layouts. Empty where there is no choice."""
        return ()

    def num_rows(self, name: str) -> int | None:
        """Of a matrix whose size the config may have wrong. None where the config has to be believed."""
        return None

    def read(self, name: str, start: int, end: int) -> np.ndarray:
        """Elements [start, end) of the flattened tensor."""

    def matrix(self, name: str, shape: tuple[int, ...], num_row_dims: int = 1) -> Matrix:
        """Claim the tensor. Its first `num_row_dims` dimensions make the rows, and the others are flattened."""
        float_type = self.claim(name, shape)
        width = math.prod(shape[num_row_dims:])

        def read(start: int, end: int) -> np.ndarray:
            return self.read(name, start * width, end * width).reshape(-1, width)

        return Matrix(name, math.prod(shape[:num_row_dims]), width, read, float_type)

    def ignore(self, suffix: str = "", prefix: str = "") -> None:
        """Count as used the tensors whose names begin and end so."""

    def check_all_claimed(self) -> None: ...


class SafetensorsWeights(Weights):
    """A quantized weight is asked for under the name and shape that it had as floats."""

    def __init__(self, folder: Path) -> None:
        self.files = weight_files(folder)
        self.tensors = StoredTensors(folder, self.files)
        self._decoded: dict[str, np.ndarray] = {}
        # Merging a QLoRA adapter gives floats, and leaves the config of their quantization behind.
        has_codes = any(each.dtype not in (*FLOAT_TYPES, "I64") for each in self.tensors.by_name.values())
        self.quantization = read_quantization(folder) if has_codes else None
        for suffix in (*_UNUSED_SUFFIXES, *(ACTIVATION_SCALES if self.quantization else ())):
            self.tensors.ignore(suffix)

    def __contains__(self, name: str) -> bool:
        return name in self.tensors or self._codes_name(name) is not None

    def stored_shape(self, name: str) -> tuple[int, ...]:
        return self.tensors.peek(name).shape if name in self.tensors else ()

    def num_rows(self, name: str) -> int | None:
        shape = self.stored_shape(name)
        return shape[0] if shape else None

    def claim(self, name: str, shape: tuple[int, ...]) -> str:
        if len(shape) == 2 and self._codes_name(name):  # a small matrix that its model wants as an array
            self._decoded[name] = self.matrix(name, shape).read(0, shape[0]).ravel()
            return "float32"
        return DTYPES[self.tensors.claim(name, FLOAT_TYPES, shape).dtype].name

    def read(self, name: str, start: int, end: int) -> np.ndarray:
        if name in self._decoded:
            return self._decoded[name][start:end]
        return self.tensors.peek(name).read(start, end)

    def matrix(self, name: str, shape: tuple[int, ...], num_row_dims: int = 1) -> Matrix:
        if self.quantization and (codes := self._codes_name(name)):
            if len(shape) != num_row_dims + 1:
                raise StartupError(f"The weight {name} is quantized, which in its layout {shape} is not supported.")
            return quantized_matrix(Weight(self.tensors, name, shape), codes, self.quantization)
        channels_last = (shape[0], *shape[2:], shape[1])
        is_convolution = len(shape) > 2 and num_row_dims == 1
        if is_convolution and self.tensors.peek(name).shape == channels_last != shape:  # as mlx has it
            kernel = self.tensors.claim(name, FLOAT_TYPES).read().reshape(channels_last)
            return Matrix.of_array(name, np.moveaxis(kernel, -1, 1).reshape(shape[0], -1))
        return super().matrix(name, shape, num_row_dims)

    def ignore(self, suffix: str = "", prefix: str = "") -> None:
        self.tensors.ignore(suffix, prefix)

    def check_all_claimed(self) -> None:
        if unused := [name for name in self.tensors.unclaimed if not self._is_zero_bias(name)]:
            raise StartupError(
                f"{self.tensors.folder} has weights that its config.json has no use for: {listed(unused)}."
            )

    def _codes_name(self, name: str) -> str | None:
        return codes_name(self.tensors, name) if self.quantization else None

    def _is_zero_bias(self, name: str) -> bool:
        """AutoGPTQ gave every module one."""
        tensor = self.tensors.peek(name)
        return name.endswith(".bias") and tensor.dtype in FLOAT_TYPES and not tensor.read().any()


class DummyWeights(Weights):
    """Random weights of any name and shape, which cost what real ones cost."""

    def __init__(self) -> None:
        self.files: list[Path] = []
        self.shapes: dict[str, tuple[int, ...]] = {}
        # Tensors are windows on one pool, since drawing billions of numbers would take minutes.
        self.pool = (0.02 * np.random.default_rng(0).standard_normal(2**22 + 1)).astype(ml_dtypes.bfloat16)
        self._twice = np.tile(self.pool, 2)  # so that a window past the pool's end needs no copy

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def claim(self, name: str, shape: tuple[int, ...]) -> str:
        self.shapes[name] = shape
        return "bfloat16"

    def read(self, name: str, start: int, end: int) -> np.ndarray:
        if len(self.shapes[name]) <= 1 and not name.endswith("bias"):
            return np.ones(end - start, np.float32)
        first = (xxhash.xxh32_intdigest(name.encode()) + start) % len(self.pool)
        window = self._twice[first : first + end - start]
        return window if len(window) == end - start else np.resize(np.roll(self.pool, -first), end - start)

    def ignore(self, suffix: str = "", prefix: str = "") -> None:
        """No tensor exists until it is claimed."""

    def check_all_claimed(self) -> None:
        """No tensor exists until it is claimed."""
