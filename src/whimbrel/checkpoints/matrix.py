"""A weight matrix that has not been read yet, and views of it. A backend may read it piecewise or not at all."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from whimbrel.checkpoints.encodings.blocks import BLOCK_SIZE, Blocks, Encoding

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Quantized:
    """A matrix's rows as its checkpoint quantized them."""

    encoding: Encoding
    read: Callable[[int, int], Blocks]  # rows [start, end)
    input_order: np.ndarray | None = None  # int32: the input that each stored column meets, if not its own

    @property
    def key(self) -> tuple[Encoding, str | None]:
        """Equal for matrices that one product can take together."""
        return self.encoding, None if self.input_order is None else _digest(self.input_order)


@dataclass(frozen=True, eq=False)
class Matrix:
    name: str  # with the checkpoint's content, this identifies the values
    num_outputs: int
    num_inputs: int
    read: Callable[[int, int], np.ndarray]  # the values of rows [start, end), in any float type
    float_type: str = "float32"  # what `read` gives
    quantized: Quantized | None = None

    @property
    def storage(self) -> object:
        """Equal for matrices that are stored alike."""
        return self.quantized.key if self.quantized else self.float_type

    @staticmethod
    def of_array(name: str, values: np.ndarray) -> "Matrix":
        return Matrix(name, len(values), values.shape[1], lambda start, end: values[start:end], values.dtype.name)

    @staticmethod
    def of_blocks(
        name: str, num_outputs: int, num_inputs: int, encoding: Encoding, read: Callable[[int, int], Blocks]
    ) -> "Matrix":
        def read_floats(start: int, end: int) -> np.ndarray:
            return read(start, end).floats(encoding)[:, :num_inputs]

        return Matrix(name, num_outputs, num_inputs, read_floats, quantized=Quantized(encoding, read))

    @staticmethod
    def stack(matrices: Sequence["Matrix"]) -> "Matrix":
        """One below the other. The result stays quantized if all are quantized alike."""
        first = matrices[0]
        if len(matrices) == 1:
            return first
        float_type = first.float_type if len({each.float_type for each in matrices}) == 1 else "float32"

        def overlaps(start: int, end: int) -> Iterator[tuple[int, int, int]]:
            for index, matrix in enumerate(matrices):
                if max(start, 0) < min(end, matrix.num_outputs):
                    yield index, max(start, 0), min(end, matrix.num_outputs)
                start, end = start - matrix.num_outputs, end - matrix.num_outputs

        def read(start: int, end: int) -> np.ndarray:
            pieces = [matrices[index].read(low, high) for index, low, high in overlaps(start, end)]
            is_mixed = len({piece.dtype for piece in pieces}) > 1
            return np.concatenate(pieces, dtype=np.float32 if is_mixed else pieces[0].dtype)

        sources = [each.quantized for each in matrices if each.quantized]

        def read_blocks(start: int, end: int) -> Blocks:
            return Blocks.concatenate([sources[index].read(low, high) for index, low, high in overlaps(start, end)])

        are_alike = len(sources) == len(matrices) and len({source.key for source in sources}) == 1
        return Matrix(
            "+".join(each.name for each in matrices),
            sum(each.num_outputs for each in matrices),
            first.num_inputs,
            read,
            float_type,
            replace(sources[0], read=read_blocks) if are_alike else None,
        )

    def rows(self, first: int, stop: int) -> "Matrix":
        if (first, stop) == (0, self.num_outputs):
            return self
        source = self.quantized
        return replace(
            self,
            name=f"{self.name}[{first}:{stop}]",
            num_outputs=stop - first,
            read=lambda start, end: self.read(first + start, first + end),
            quantized=source and replace(source, read=lambda start, end: source.read(first + start, first + end)),
        )

    def split_rows(self, count: int) -> list["Matrix"]:
        """Equal runs of rows, such as the experts of a tensor that holds them all."""
        size = self.num_outputs // count
        return [self.rows(index * size, (index + 1) * size) for index in range(count)]

    def take_rows(self, indices: np.ndarray) -> "Matrix":
        """Row r is row `indices[r]` of this matrix. All rows between those of a piece are read, so keep them near."""
        source = self.quantized

        def around(start: int, end: int) -> tuple[int, int, np.ndarray]:
            wanted = indices[start:end]
            return int(wanted.min()), int(wanted.max()) + 1, wanted - wanted.min()

        def read(start: int, end: int) -> np.ndarray:
            low, high, wanted = around(start, end)
            return self.read(low, high)[wanted]

        def read_blocks(start: int, end: int) -> Blocks:
            assert source
            low, high, wanted = around(start, end)
            return source.read(low, high).rows(wanted)

        return replace(
            self,
            name=f"{self.name}[rows {_digest(indices)}]",
            num_outputs=len(indices),
            read=read,
            quantized=source and replace(source, read=read_blocks),
        )

    def runs_of_rows(self, indices: np.ndarray) -> "Matrix":
        """As `take_rows`, for a few runs of neighbours that may lie far apart."""
        runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
        parts = [self.rows(int(run[0]), int(run[-1]) + 1) for run in runs]
        if len(parts) == 1:
            return parts[0]
        return replace(Matrix.stack(parts), name=f"{self.name}[rows {_digest(indices)}]")

    def columns(self, first: int, stop: int) -> "Matrix":
        if (first, stop) == (0, self.num_inputs):
            return self
        return replace(
            self,
            name=f"{self.name}[:,{first}:{stop}]",
            num_inputs=stop - first,
            read=lambda start, end: self.read(start, end)[:, first:stop],
            quantized=self._quantized_columns(first, stop),
        )

    def meeting_inputs(self, order: np.ndarray) -> "Matrix":
        """For columns that were stored in another order: column j of this matrix belongs to input `order[j]`."""
        inverse, source = np.argsort(order), self.quantized
        assert source is None or source.input_order is None
        return replace(
            self,
            name=f"{self.name}[inputs {_digest(order)}]",
            read=lambda start, end: self.read(start, end)[:, inverse],
            quantized=source and replace(source, input_order=order.astype(np.int32)),
        )

    def transposed(self) -> "Matrix":
        """As floats. Each piece reads the whole matrix."""

        def read(start: int, end: int) -> np.ndarray:
            return np.ascontiguousarray(self.read(0, self.num_outputs)[:, start:end].T)

        return Matrix(f"{self.name}.T", self.num_inputs, self.num_outputs, read, self.float_type)

    def _quantized_columns(self, first: int, stop: int) -> Quantized | None:
        source = self.quantized
        if source is None:
            return None
        encoding = source.encoding
        if source.input_order is not None or first % 32:
            logger.warning(f"{self.name} cannot be cut between its groups, so its shards are held as floats.")
            return None
        if first % math.lcm(encoding.unit, BLOCK_SIZE if encoding.block_scale_type else 1) == 0:
            return Quantized(encoding, lambda *rows: source.read(*rows).columns(encoding, first, stop))
        plain = encoding.plain
        return Quantized(plain, lambda *rows: source.read(*rows).plain(encoding).columns(plain, first, stop))


def _digest(indices: np.ndarray) -> str:
    return xxhash.xxh3_64_hexdigest(indices.astype("<i4").tobytes())
