"""Bring weights to the GPU, or keep them in host memory and copy them in for each use."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from whimbrel.checkpoints.encodings.blocks import Blocks, Encoding
from whimbrel.checkpoints.matrix import Matrix
from whimbrel.core.errors import StartupError
from whimbrel.ops.cuda.device import Device
from whimbrel.ops.cuda.kernels.codes import Coding, Packed, pack, quantize
from whimbrel.ops.interface import Format

logger = logging.getLogger(__name__)

_ROUNDED = {"int8": Coding(8), "int4": Coding(4)}
_NARROW_SCALES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
_READ_ELEMENTS = 2**22
_PIECE_BYTES = 2**21  # torch rounds pinned memory up to a power of two, so pieces of this size waste none


class Offloaded:
    """A tensor of equally large matrices, in pinned host memory."""

    def __init__(self, gpu: Device, x: Tensor) -> None:
        self.device, self.shape, self.dtype = gpu.device, x.shape, x.dtype
        self.pieces = [gpu.pin(piece) for piece in x.view(-1).view(torch.uint8).split(_PIECE_BYTES)]

    def fetch(self, matrices: Sequence[int], num_matrices: int) -> Tensor:
        """On the GPU, with only these matrices filled in. The stream's order makes it safe to drop once used."""
        out = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        targets, size = out.view(-1).view(torch.uint8).split(_PIECE_BYTES), out.nbytes // num_matrices
        spans = (range(index * size // _PIECE_BYTES, -(-(index + 1) * size // _PIECE_BYTES)) for index in matrices)
        for piece in sorted({piece for span in spans for piece in span}):
            targets[piece].copy_(self.pieces[piece], non_blocking=True)
        return out


@dataclass(eq=False)
class Weight:
    """One matrix, or one for each expert. It is only a plan until `load`."""

    sources: Sequence[Matrix]  # their rows, one below the other
    dtype: torch.dtype  # of its products
    coding: Coding | None = None
    keeps_codes: bool = False  # those of the checkpoint; otherwise a coding rounds its floats
    num_matrices: int = 1
    is_table: bool = False  # read a row at a time, so never worth copying in
    resident: Packed | None = None
    offloaded: Sequence[Offloaded] = ()
    _input_order: Tensor | None = None

    @staticmethod
    def plan(sources: Sequence[Matrix], dtype: torch.dtype, precision: Format, num_matrices: int) -> "Weight":
        if precision == "stored" and not are_alike(sources):
            _warn_once("Experts of one layer are quantized in different ways, so the GPU holds them as floats.")
        elif precision == "stored" and (quantized := sources[0].quantized):
            return Weight(sources, dtype, _coding_of(quantized.encoding), True, num_matrices)
        return Weight(sources, dtype, _ROUNDED.get(precision), False, num_matrices)

    @property
    def num_rows(self) -> int:
        return sum(source.num_outputs for source in self.sources)

    @property
    def num_inputs(self) -> int:
        return self.sources[0].num_inputs

    @property
    def layout(self) -> list[tuple[int, torch.dtype]]:
        """The width and the type of the values, and of any scales and offsets."""
        if not (coding := self.coding):
            return [(self.num_inputs, self.dtype)]
        width = coding.padded(self.num_inputs)
        of_groups = [(width // coding.group_size, coding.scale_type)] * (1 + coding.has_offsets)
        return [(width * coding.bits // 8, torch.uint8), *of_groups]

    @property
    def num_bytes(self) -> int:
        return self.num_rows * sum(width * dtype.itemsize for width, dtype in self.layout)

    def load(self, gpu: Device, stays_on_host: bool) -> None:
        device, first_row = "cpu" if stays_on_host else gpu.device, 0
        tensors = [torch.empty(self.num_rows, width, dtype=dtype, device=device) for width, dtype in self.layout]
        for source, start, end in self._pieces():
            for tensor, part in zip(tensors, self._read(source, start, end, gpu.device), strict=True):
                tensor[first_row : first_row + end - start].copy_(part)
            first_row += end - start
        quantized = self.sources[0].quantized
        if self.keeps_codes and quantized and quantized.input_order is not None:
            self._input_order = gpu.send(quantized.input_order)
        if stays_on_host:
            self.offloaded = [Offloaded(gpu, tensor) for tensor in tensors]
        else:
            self.resident = self._packed(*tensors)

    def on_gpu(self, ids: Tensor | None = None) -> Packed:
        """Of offloaded experts only those in `ids` are fetched, which is worth waiting for the GPU to learn."""
        if self.resident:
            return self.resident
        assert self.offloaded, "a weight was used before finish_loading"
        chosen = range(self.num_matrices) if ids is None else set(ids.flatten().tolist())
        wanted = [i for i in chosen if 0 <= i < self.num_matrices]
        return self._packed(*(each.fetch(wanted, self.num_matrices) for each in self.offloaded))

    def _packed(self, values: Tensor, scales: Tensor | None = None, offsets: Tensor | None = None) -> Packed:
        num_outputs = len(values) // self.num_matrices
        return Packed(num_outputs, self.num_inputs, values, scales, offsets, self.coding, self._input_order)

    def _pieces(self) -> Iterator[tuple[Matrix, int, int]]:
        step = max(_READ_ELEMENTS // self.num_inputs, 1)
        for source in self.sources:
            for start in range(0, source.num_outputs, step):
                yield source, start, min(start + step, source.num_outputs)

    def _read(self, source: Matrix, start: int, end: int, device: torch.device) -> list[Tensor]:
        """Some rows of each tensor of the layout."""
        if self.coding and self.keeps_codes and (quantized := source.quantized):
            arrays = _unpacked(quantized.read(start, end), quantized.encoding, self.coding)
            return pack(self.coding, self.num_inputs, *(_as_tensor(array).to(device) for array in arrays))
        rows = _as_tensor(source.read(start, end))
        return quantize(rows.to(device), self.coding.bits) if self.coding else [rows]


def are_alike(matrices: Sequence[Matrix]) -> bool:
    """Whether one product can take them all as they are stored."""
    return len({matrix.quantized and matrix.quantized.key for matrix in matrices}) == 1


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def _coding_of(encoding: Encoding) -> Coding:
    """Codes grow to 4 or 8 bits, and a block's scale is multiplied into those of its groups. No value changes."""
    bits = 4 if encoding.bits <= 4 else 8
    scale_type = torch.float32 if encoding.block_scale_type else _NARROW_SCALES.get(encoding.scale_type, torch.float32)
    return Coding(
        bits, encoding.group_size, scale_type, encoding.has_offsets, encoding.zero, encoding.levels, encoding.is_float8
    )


def _unpacked(blocks: Blocks, encoding: Encoding, coding: Coding) -> list[np.ndarray]:
    """One code a byte, the scales, and any offsets."""
    levels, scales, offsets = blocks.groups(encoding)
    if coding.levels:
        codes = encoding.planes[0].unpack(blocks.codes[0])
    else:
        codes = levels.view(np.uint8) + np.uint8(0 if coding.is_float8 else coding.zero)
    return [codes, scales] if offsets is None else [codes, scales, offsets]


def _as_tensor(rows: np.ndarray) -> Tensor:
    rows = np.require(rows, requirements=["C", "W"])
    if rows.dtype.name == "bfloat16":  # torch does not know numpy's
        return torch.from_numpy(rows.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(rows)


def choose_offloaded(weights: Sequence[Weight], free_bytes: int, may_offload: bool) -> set[Weight]:
    """Those that must stay in host memory, so that the others and the one being copied in fit `free_bytes`."""
    resident_bytes, largest_bytes, offloaded = sum(weight.num_bytes for weight in weights), 0, set()
    # Experts go first, since a step copies only those that it uses. Then the small, whose copies take less.
    movable = [weight for weight in weights if may_offload and not weight.is_table]
    for weight in sorted(movable, key=lambda weight: (weight.num_matrices == 1, weight.num_bytes)):
        if resident_bytes + 2 * largest_bytes <= free_bytes:  # an expert layer fetches two weights
            break
        offloaded.add(weight)
        resident_bytes, largest_bytes = resident_bytes - weight.num_bytes, max(largest_bytes, weight.num_bytes)
    if (needed_bytes := resident_bytes + 2 * largest_bytes) > free_bytes:
        advice = "Raise --max-gpu-memory" if may_offload else "Keep a part in host memory with --max-gpu-memory"
        raise StartupError(
            f"The weights need {needed_bytes / 2**30:.2f} GiB on the GPU, which has {max(free_bytes, 0) / 2**30:.2f} "
            f"GiB for them. {advice}, or use --quantization or --tensor-parallel-size."
        )
    return offloaded
