"""Bring weights to the card, or keep them in host memory and copy them in for each use."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from whimbrel.core.errors import StartupError
from whimbrel.ops.cuda.device import Device
from whimbrel.ops.cuda.kernels.products import GROUP_SIZE, Packed, quantize
from whimbrel.ops.interface import Matrix

_READ_ELEMENTS = 2**22
_PIECE_BYTES = 2**21  # torch rounds pinned memory up to a power of two, so pieces of this size waste none


class Offloaded:
    """A tensor of equally large matrices, in pinned host memory."""

    def __init__(self, card: Device, x: Tensor) -> None:
        self.device, self.shape, self.dtype = card.device, x.shape, x.dtype
        self.pieces = [card.pin(piece) for piece in x.view(-1).view(torch.uint8).split(_PIECE_BYTES)]

    def fetch(self, matrices: Sequence[int], num_matrices: int) -> Tensor:
        """On the card, with only these matrices filled in. The stream's order makes it safe to drop once used."""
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
    bits: int = 0
    num_matrices: int = 1
    is_table: bool = False  # read a row at a time, so never worth copying in
    resident: Packed | None = None
    parked: Sequence[Offloaded] = ()

    @property
    def num_rows(self) -> int:
        return sum(source.num_outputs for source in self.sources)

    @property
    def layout(self) -> list[tuple[int, torch.dtype]]:
        """The width and the type of each tensor of `Packed`."""
        num_inputs = self.sources[0].num_inputs
        num_groups = -(-num_inputs // GROUP_SIZE)
        if not self.bits:
            return [(num_inputs, self.dtype)]
        return [(num_groups * GROUP_SIZE * self.bits // 8, torch.uint8), (2 * num_groups, torch.bfloat16)]

    @property
    def num_bytes(self) -> int:
        return self.num_rows * sum(width * dtype.itemsize for width, dtype in self.layout)

    def load(self, card: Device, stays_on_host: bool) -> None:
        device, start = "cpu" if stays_on_host else card.device, 0
        tensors = [torch.empty(self.num_rows, width, dtype=dtype, device=device) for width, dtype in self.layout]
        for rows in self._read():
            parts = quantize(rows.to(card.device), self.bits) if self.bits else [rows]
            for tensor, part in zip(tensors, parts, strict=True):
                tensor[start : start + len(rows)].copy_(part)
            start += len(rows)
        if stays_on_host:
            self.parked = [Offloaded(card, tensor) for tensor in tensors]
        else:
            self.resident = self._packed(*tensors)

    def on_card(self, ids: Tensor | None = None) -> Packed:
        """Of parked experts only those in `ids` are fetched, which is worth waiting for the card to learn."""
        if self.resident:
            return self.resident
        assert self.parked, "a weight was used before finish_loading"
        wanted = [0] if ids is None else [i for i in set(ids.flatten().tolist()) if 0 <= i < self.num_matrices]
        return self._packed(*(parked.fetch(wanted, self.num_matrices) for parked in self.parked))

    def _packed(self, values: Tensor, ranges: Tensor | None = None) -> Packed:
        return Packed(values, ranges, self.bits, len(values) // self.num_matrices)

    def _read(self) -> Iterator[Tensor]:
        for source in self.sources:
            step = max(_READ_ELEMENTS // source.num_inputs, 1)
            for start in range(0, source.num_outputs, step):
                yield _as_tensor(source.read(start, min(start + step, source.num_outputs)))


def _as_tensor(rows: np.ndarray) -> Tensor:
    rows = np.require(rows, requirements=["C", "W"])
    if rows.dtype.name == "bfloat16":  # torch does not know numpy's
        return torch.from_numpy(rows.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(rows)


def choose_offloaded(weights: Sequence[Weight], room_bytes: int, may_park: bool) -> set[Weight]:
    """Those that must stay in host memory, so that the others and the one being copied in fit `room_bytes`."""
    resident_bytes, largest_bytes, parked = sum(weight.num_bytes for weight in weights), 0, set()
    # Experts go first, since a step copies only those that it uses. Then the small, which need less room to land.
    movable = [weight for weight in weights if may_park and not weight.is_table]
    for weight in sorted(movable, key=lambda weight: (weight.num_matrices == 1, weight.num_bytes)):
        if resident_bytes + 2 * largest_bytes <= room_bytes:  # an expert layer fetches two weights
            break
        parked.add(weight)
        resident_bytes, largest_bytes = resident_bytes - weight.num_bytes, max(largest_bytes, weight.num_bytes)
    if (needed_bytes := resident_bytes + 2 * largest_bytes) > room_bytes:
        advice = "Raise --max-gpu-memory" if may_park else "Keep a part in host memory with --max-gpu-memory"
        raise StartupError(
            f"The weights need {needed_bytes / 2**30:.2f} GiB on the GPU, which has {max(room_bytes, 0) / 2**30:.2f} "
            f"GiB for them. {advice}, or use --quantization or --tensor-parallel-size."
        )
    return parked
