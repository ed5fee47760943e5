"""A checkpoint's tensors, read piece by piece so that loading never holds much more than the result."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import ml_dtypes
import numpy as np
import xxhash

from whimbrel.checkpoints.files import fault_in, listed, read_json
from whimbrel.checkpoints.matrix import Matrix
from whimbrel.core.errors import StartupError

_DTYPES = {"BF16": np.dtype(ml_dtypes.bfloat16), "F16": np.dtype("<f2"), "F32": np.dtype("<f4")}
_MAX_HEADER_BYTES = 100 * 2**20


class Weights(Protocol):
    files: list[Path]

    def __contains__(self, name: str) -> bool: ...

    def claim(self, name: str, shape: tuple[int, ...]) -> str:
        """Check that the tensor is there and count it as used. Returns the name of its type."""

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


@dataclass(frozen=True)
class _Entry:
    file: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int


class SafetensorsWeights(Weights):
    """The safetensors library maps a whole file, which stays resident as it is read; this reads what is asked."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = weight_files(folder)
        if not self.files:
            raise StartupError(f"{folder} has no .safetensors file; other weight formats are not read.")
        self.entries = {name: entry for file in self.files for name, entry in _read_header(file).items()}
        self.unclaimed = set(self.entries)

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def claim(self, name: str, shape: tuple[int, ...]) -> str:
        if name not in self.entries:
            raise StartupError(f"The weight {name} is missing from {self.folder}, but its config.json calls for it.")
        entry = self.entries[name]
        if entry.dtype not in _DTYPES:
            raise StartupError(f"The weight {name} is {entry.dtype}; use a bf16, fp16 or fp32 checkpoint.")
        if entry.shape != shape:
            raise StartupError(f"The weight {name} has shape {entry.shape}, but config.json implies {shape}.")
        self.unclaimed.discard(name)
        return _DTYPES[entry.dtype].name

    def read(self, name: str, start: int, end: int) -> np.ndarray:
        entry = self.entries[name]
        dtype = _DTYPES[entry.dtype]
        num_bytes = (end - start) * dtype.itemsize
        try:
            raw = np.fromfile(entry.file, np.uint8, num_bytes, offset=entry.offset + start * dtype.itemsize)
            if len(raw) < num_bytes:
                raise ValueError("it was cut short while it was being read")
        except (OSError, ValueError) as error:
            raise StartupError(f"{fault_in(entry.file, error)}.") from None
        return raw.view(dtype)

    def ignore(self, suffix: str = "", prefix: str = "") -> None:
        self.unclaimed -= {name for name in self.unclaimed if name.startswith(prefix) and name.endswith(suffix)}

    def check_all_claimed(self) -> None:
        if self.unclaimed:
            raise StartupError(
                f"{self.folder} has weights that its config.json has no use for: {listed(self.unclaimed)}."
            )


class DummyWeights(Weights):
    """Random weights of any name and shape, which cost what real ones cost."""

    def __init__(self) -> None:
        self.files: list[Path] = []
        self.shapes: dict[str, tuple[int, ...]] = {}
        # Tensors are windows on one pool, since drawing billions of numbers would take minutes.
        self.pool = (0.02 * np.random.default_rng(0).standard_normal(2**22 + 1)).astype(ml_dtypes.bfloat16)

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def claim(self, name: str, shape: tuple[int, ...]) -> str:
        self.shapes[name] = shape
        return "bfloat16"

    def read(self, name: str, start: int, end: int) -> np.ndarray:
        if len(self.shapes[name]) <= 1 and not name.endswith("bias"):
            return np.ones(end - start, np.float32)
        first = (xxhash.xxh32_intdigest(name.encode()) + start) % len(self.pool)
        window = self.pool[first : first + end - start]
        return window if len(window) == end - start else np.resize(np.roll(self.pool, -first), end - start)

    def ignore(self, suffix: str = "", prefix: str = "") -> None:
        """No tensor exists until it is claimed."""

    def check_all_claimed(self) -> None:
        """No tensor exists until it is claimed."""


def weight_files(folder: Path) -> list[Path]:
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.exists():
        return [whole]
    if not index.exists():
        return sorted(folder.glob("[!.]*.safetensors"))  # macOS leaves a hidden file beside each that it copies
    shards = read_json(index).get("weight_map")
    if not (shards and isinstance(shards, dict) and all(isinstance(name, str) for name in shards.values())):
        raise StartupError(f"{fault_in(index, 'it has no weight_map from tensors to files')}.")
    return [folder / name for name in sorted(set(shards.values()))]


def _read_header(file: Path) -> dict[str, _Entry]:
    try:
        with file.open("rb") as stream:
            file_bytes = os.fstat(stream.fileno()).st_size
            header_bytes = int.from_bytes(stream.read(8), "little")
            if header_bytes > _MAX_HEADER_BYTES:
                raise ValueError("it is not a safetensors file")
            if 8 + header_bytes > file_bytes:
                raise ValueError(f"it is cut short in its header, at {file_bytes:,} bytes")
            entries, full_bytes = _parse_header(file, stream.read(header_bytes))
        if file_bytes != full_bytes:  # a download that was resumed at the wrong place makes a file too long
            fault = "cut short" if file_bytes < full_bytes else "too long"
            raise ValueError(f"it is {fault}: {file_bytes:,} bytes in place of {full_bytes:,}")
    except (OSError, ValueError) as error:
        raise StartupError(f"{fault_in(file, error)}.") from None
    return entries


def _parse_header(file: Path, header: bytes) -> tuple[dict[str, _Entry], int]:
    """The entries, and the size that they give the file."""
    entries, data_start = {}, 8 + len(header)
    full_bytes = data_start
    try:
        for name, facts in json.loads(header).items():
            if name != "__metadata__":
                (start, end), dtype, shape = facts["data_offsets"], facts["dtype"], tuple(facts["shape"])
                if start < 0 or (dtype in _DTYPES and end - start != math.prod(shape) * _DTYPES[dtype].itemsize):
                    raise ValueError(f"the place of {name} does not fit its shape")
                entries[name] = _Entry(file, dtype, shape, data_start + start)
                full_bytes = max(full_bytes, data_start + end)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"its header is damaged: {error}") from None
    return entries, full_bytes
