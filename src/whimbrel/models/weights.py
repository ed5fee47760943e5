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

from whimbrel.core.checkpoint import read_json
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

    def ignore(self, suffix: str = "", prefix: str = "") -> None:
        """Count as used the tensors whose names begin and end so."""

    def check_all_claimed(self) -> None: ...


@dataclass(frozen=True)
class _Entry:
    file: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int


class SafetensorsWeights:
    """The safetensors library maps a whole file, which stays resident as it is read; this reads what is asked."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        index = folder / "model.safetensors.index.json"
        if (folder / "model.safetensors").exists() or not index.exists():
            self.files = sorted(folder.glob("model.safetensors")) or sorted(folder.glob("*.safetensors"))
        else:
            self.files = [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]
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
        raw = np.fromfile(
            entry.file, np.uint8, (end - start) * dtype.itemsize, offset=entry.offset + start * dtype.itemsize
        )
        return raw.view(dtype)

    def ignore(self, suffix: str = "", prefix: str = "") -> None:
        self.unclaimed -= {name for name in self.unclaimed if name.startswith(prefix) and name.endswith(suffix)}

    def check_all_claimed(self) -> None:
        if names := sorted(self.unclaimed):
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            raise StartupError(
                f"{self.folder} has weights that its config.json has no use for: {', '.join(names[:5])}{more}."
            )


class DummyWeights:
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


def _read_header(file: Path) -> dict[str, _Entry]:
    try:
        with file.open("rb") as stream:
            file_bytes = os.fstat(stream.fileno()).st_size
            header_bytes = int.from_bytes(stream.read(8), "little")
            if header_bytes > min(file_bytes, _MAX_HEADER_BYTES):
                raise ValueError("it is not a safetensors file")
            header = json.loads(stream.read(header_bytes))
        entries = {}
        for name, facts in header.items():
            if name != "__metadata__":
                start, end = (8 + header_bytes + offset for offset in facts["data_offsets"])
                if end > file_bytes:
                    raise ValueError(f"it is cut short at {file_bytes} bytes")
                dtype, shape = facts["dtype"], tuple(facts["shape"])
                if dtype in _DTYPES and end - start != math.prod(shape) * _DTYPES[dtype].itemsize:
                    raise ValueError(f"the size of {name} does not fit its shape")
                entries[name] = _Entry(file, dtype, shape, start)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"{file} cannot be read ({error}); download it again.") from None
    return entries
