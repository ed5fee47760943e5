"""A folder's safetensors files. Their library maps a whole file, which stays resident; this reads what is asked."""

import json
import logging
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

from whimbrel.checkpoints.files import fault_in, listed, read_json
from whimbrel.core.errors import StartupError

logger = logging.getLogger(__name__)

FLOAT_TYPES = ("BF16", "F16", "F32")
DTYPES = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype("<f2"),
    "F32": np.dtype("<f4"),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E8M0": np.dtype(np.uint8),  # read as the exponent that it is
    "I8": np.dtype(np.int8),
    "U8": np.dtype(np.uint8),
    "I32": np.dtype("<i4"),
    "U32": np.dtype("<u4"),
    "I64": np.dtype("<i8"),
}
_MAX_HEADER_BYTES = 100 * 2**20
_ROWS_AT_ONCE = 16  # of a transposition: rows a power of two apart compete for one set of the CPU's cache
_SHARD = re.compile(r"(.*)-\d+-of-(\d+)\.safetensors")
# What PEFT, torch.compile, DDP, FSDP and activation checkpointing put into the names of the modules that they wrap.
_WRAPPERS = re.compile(
    r"^(module\.|base_model\.model\.)+|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\."
)


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int

    def read(self, start: int = 0, end: int | None = None) -> np.ndarray:
        """Elements [start, end) of the flattened tensor."""
        dtype = DTYPES[self.dtype]
        num_bytes = ((math.prod(self.shape) if end is None else end) - start) * dtype.itemsize
        try:
            raw = np.fromfile(self.file, np.uint8, num_bytes, offset=self.offset + start * dtype.itemsize)
            if len(raw) < num_bytes:
                raise ValueError("it was cut short while it was being read")
        except (OSError, ValueError) as error:
            raise StartupError(f"{fault_in(self.file, error)}.") from None
        return raw.view(dtype)

    def rows(self, start: int, end: int) -> np.ndarray:
        """Along the last axis, with all the others flattened."""
        width = self.shape[-1]
        return self.read(start * width, end * width).reshape(-1, width)

    def columns(self, start: int, end: int) -> np.ndarray:
        """Of a matrix, as rows. They lie all over the tensor, so it is mapped while they are copied."""
        try:
            mapped = np.memmap(
                self.file, np.uint8, "r", self.offset, math.prod(self.shape) * DTYPES[self.dtype].itemsize
            )
        except (OSError, ValueError) as error:
            raise StartupError(f"{fault_in(self.file, error)}.") from None
        wanted = mapped.view(DTYPES[self.dtype], np.ndarray).reshape(self.shape)[:, start:end]
        columns = np.empty(wanted.T.shape, wanted.dtype)
        for row in range(0, len(wanted), _ROWS_AT_ONCE):
            columns[:, row : row + _ROWS_AT_ONCE] = wanted[row : row + _ROWS_AT_ONCE].T
        return columns


class StoredTensors:
    """Keeps count of which were used, so that none is passed over in silence."""

    def __init__(self, folder: Path, files: list[Path]) -> None:
        if not files:
            raise StartupError(f"{folder} has no .safetensors file; other weight formats are not read.")
        self.folder = folder
        self.by_name = _read_headers(files)
        self.unclaimed = set(self.by_name)

    def __contains__(self, name: str) -> bool:
        return name in self.by_name

    def peek(self, name: str) -> StoredTensor:
        if name not in self.by_name:
            raise StartupError(f"The weight {name} is missing from {self.folder}, but its config.json calls for it.")
        return self.by_name[name]

    def claim(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...] | None = None) -> StoredTensor:
        tensor = self.peek(name)
        if tensor.dtype not in dtypes:
            raise StartupError(f"The weight {name} is {tensor.dtype}, but must be {' or '.join(dtypes)}.")
        if shape is not None and tensor.shape != shape:
            raise StartupError(f"The weight {name} has shape {tensor.shape}, but config.json implies {shape}.")
        self.unclaimed.discard(name)
        return tensor

    def ignore(self, suffix: str = "", prefix: str = "") -> None:
        self.unclaimed -= {name for name in self.unclaimed if name.startswith(prefix) and name.endswith(suffix)}


def weight_files(folder: Path) -> list[Path]:
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.exists():
        return [whole]
    present = sorted(folder.glob("[!.]*.safetensors"))  # macOS leaves a hidden file beside each that it copies
    # Tools leave an adapter, a value head or Mistral's own format beside the model.
    present = [file for file in present if file.name.startswith("model")] or present
    if not index.exists():
        return _whole_split(present) or present
    shards = read_json(index).get("weight_map")
    if not (shards and isinstance(shards, dict) and all(isinstance(name, str) for name in shards.values())):
        raise StartupError(f"{fault_in(index, 'it has no weight_map from tensors to files')}.")
    indexed = [folder / name for name in sorted(set(shards.values()))]
    if not any(map(os.path.lexists, indexed)) and (split := _whole_split(present)):
        logger.warning(f"{index} lists none of the files that are there, so {split[0].name} and its like are read.")
        return split
    return indexed


def _whole_split(files: list[Path]) -> list[Path] | None:
    """The files, if they are all the shards of one model."""
    splits = {match and match.groups() for match in (_SHARD.fullmatch(file.name) for file in files)}
    if len(splits) != 1 or not (split := splits.pop()):
        return None
    if len(files) < int(split[1]):
        raise StartupError(f"{files[0].parent} has {len(files)} of its {int(split[1])} shards; download the others.")
    return files


def _read_headers(files: list[Path]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        for name, tensor in _read_header(file).items():
            other = tensors.setdefault(_WRAPPERS.sub("", name), tensor)
            if other is not tensor and not _are_equal(other, tensor):
                raise StartupError(
                    f"{other.file} and {file.name} hold different values for {name}; remove the stale files."
                )
    if adapted := [name for name in tensors if ".lora_A." in name]:
        raise StartupError(
            f"{files[0].parent} holds an adapter that was not merged ({listed(adapted)}). "
            "Save it after PEFT's merge_and_unload(), or serve the base model with --lora."
        )
    if "embed_tokens.weight" in tensors:  # saved from the decoder alone, without the class that adds its head
        return {name if name.startswith("lm_head.") else f"model.{name}": each for name, each in tensors.items()}
    return tensors


def _are_equal(one: StoredTensor, other: StoredTensor) -> bool:
    is_alike = (one.dtype, one.shape) == (other.dtype, other.shape) and one.dtype in DTYPES
    return is_alike and np.array_equal(one.read().view(np.uint8), other.read().view(np.uint8))


def _read_header(file: Path) -> dict[str, StoredTensor]:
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


def _parse_header(file: Path, header: bytes) -> tuple[dict[str, StoredTensor], int]:
    """The entries, and the size that they give the file."""
    entries, data_start = {}, 8 + len(header)
    full_bytes = data_start
    try:
        for name, facts in json.loads(header).items():
            if name != "__metadata__":
                (start, end), dtype, shape = facts["data_offsets"], facts["dtype"], tuple(facts["shape"])
                if start < 0 or (dtype in DTYPES and end - start != math.prod(shape) * DTYPES[dtype].itemsize):
                    raise ValueError(f"the place of {name} does not fit its shape")
                entries[name] = StoredTensor(file, dtype, shape, data_start + start)
                full_bytes = max(full_bytes, data_start + end)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"its header is damaged: {error}") from None
    return entries, full_bytes
