"""The GGUF container: its metadata, and where its tensors lie, in one file or in the parts of a split.

Nothing in a header is trusted: each count is held against a limit and the file's size before anything is made of it.
Arrays stay on disk until they are asked for, since a vocabulary is most of a header and few readers need it.
"""

import math
import os
import re
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np

from whimbrel.checkpoints.encodings.ggml import GGML_TYPES, GgmlType
from whimbrel.checkpoints.files import fault_in
from whimbrel.checkpoints.gguf.metadata import STRING, Array, Metadata, Value
from whimbrel.core.errors import StartupError

MAGIC = b"GGUF"

# Gemma 4, with 262,144 tokens and twice as many merges, has a header of 16 MB.
MAX_HEADER_BYTES = 128 * 2**20
MAX_STRINGS = 2**22
MAX_KEYS = MAX_TENSORS = 2**16
MAX_NAME_BYTES = 2**10
MAX_ALIGNMENT = 2**20
MAX_PARTS = 2**12

_ARRAY = 9
_NUMBER_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_FIRST_PART = re.compile(r"(?P<stem>.*)-00001-of-(?P<count>\d{5})\.gguf", re.IGNORECASE)


@dataclass(frozen=True)
class TensorInfo:
    file: Path
    name: str
    type: GgmlType
    shape: tuple[int, ...]  # in numpy's order, which is the reverse of the file's
    offset: int  # from the start of the file

    @property
    def num_bytes(self) -> int:
        return self.type.num_bytes(math.prod(self.shape))

    def read_rows(self, start: int, end: int) -> np.ndarray:
        """[end - start, bytes of a row], where a row runs along the last axis."""
        row_bytes = self.type.num_bytes(self.shape[-1])
        num_bytes = (end - start) * row_bytes
        with _blaming(self.file):
            raw = np.fromfile(self.file, np.uint8, num_bytes, offset=self.offset + start * row_bytes)
            if len(raw) < num_bytes:
                raise ValueError("it was cut short while it was being read")
        return raw.reshape(end - start, row_bytes)


@dataclass(frozen=True)
class GgufFile:
    parts: tuple[Path, ...]
    metadata: Metadata  # of the first part, which alone describes the model
    tensors: dict[str, TensorInfo]

    @property
    def path(self) -> Path:
        return self.parts[0]


def read_gguf(path: Path) -> GgufFile:
    """`path` is a whole file or the first part of a split. Raises StartupError."""
    metadata, tensors = _read_part(path)
    parts = _parts_of_split(path, metadata)
    for index, part in enumerate(parts[1:], 1):
        own_metadata, own_tensors = _read_part(part)
        place = own_metadata.integer("split.no", 0, lowest=0), own_metadata.integer("split.count", 1)
        if place != (index, len(parts)) or own_tensors.keys() & tensors.keys():
            raise StartupError(f"{part} is not part {index + 1} of the split that {path.name} begins.")
        tensors = tensors | own_tensors
        if len(tensors) > MAX_TENSORS:
            raise StartupError(f"The split that {path} begins has more than {MAX_TENSORS:,} tensors.")
    if len(parts) > 1 and (expected := metadata.integer("split.tensors.count", len(tensors))) != len(tensors):
        raise StartupError(
            f"The split that {path} begins has {len(tensors)} tensors in place of {expected}; "
            "its parts may come from different models."
        )
    return GgufFile(parts, metadata, tensors)


def _parts_of_split(path: Path, metadata: Metadata) -> tuple[Path, ...]:
    count = metadata.integer("split.count", 1, lowest=0, highest=MAX_PARTS)  # a merged split keeps the key, as 0
    if count <= 1:
        return (path,)
    if index := metadata.integer("split.no", 0, lowest=0):
        raise StartupError(f"{path} is part {index + 1} of {count}; give the first, ...-00001-of-{count:05}.gguf.")
    named = _FIRST_PART.fullmatch(path.name)
    if not named or int(named["count"]) != count:
        raise StartupError(
            f"{path} is the first of {count} parts, and the others are found by its name, "
            f"which must end in -00001-of-{count:05}.gguf."
        )
    rest = (path.with_name(f"{named['stem']}-{number:05}-of-{count:05}{path.suffix}") for number in range(2, count + 1))
    return (path, *rest)


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except (OSError, ValueError) as error:
        raise StartupError(f"{fault_in(path, error)}.") from None


def _read_part(path: Path) -> tuple[Metadata, dict[str, TensorInfo]]:
    with _blaming(path):
        facts = path.stat()
        if not stat.S_ISREG(facts.st_mode):  # opening a pipe would wait for ever
            raise StartupError(f"{path} is not an ordinary file.")
        return _parse(path, (facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns))


@lru_cache(maxsize=8)  # a start asks several times
def _parse(path: Path, stamp: tuple[int, ...]) -> tuple[Metadata, dict[str, TensorInfo]]:
    with path.open("rb") as stream:
        return _Header(path, stream).parse()


class _Header:
    """Reads a header from front to back. Its methods raise ValueError with the cause."""

    def __init__(self, path: Path, stream: BinaryIO) -> None:
        self.path = path
        self.stream = stream
        self.file_bytes = os.fstat(stream.fileno()).st_size
        self.buffer = bytearray()  # the file from its start
        self.position = 0
        self.num_strings = 0

    def parse(self) -> tuple[Metadata, dict[str, TensorInfo]]:
        self._check_version()
        num_tensors = self._count("tensors", MAX_TENSORS)
        num_keys = self._count("keys", MAX_KEYS)
        values: dict[str, Value] = {}
        for _ in range(num_keys):
            key = self._name()
            if key in values:
                raise ValueError(f"its header has the key {key!r} twice")
            values[key] = self._value(key)
        metadata = Metadata(self.path, values)
        alignment = metadata.integer("general.alignment", 32, highest=MAX_ALIGNMENT)
        if alignment.bit_count() != 1:
            raise ValueError(f"its alignment, {alignment}, is not a power of two")
        described = [self._tensor() for _ in range(num_tensors)]
        data_start = _round_up(self.position, alignment)
        tensors = {
            name: TensorInfo(self.path, name, kind, shape, data_start + offset)
            for name, kind, shape, offset in described
        }
        if len(tensors) < num_tensors:
            raise ValueError("two of its tensors have the same name")
        if tensors:
            self._check_places(list(tensors.values()), alignment)
        return metadata, tensors

    def _check_version(self) -> None:
        magic = self._take(4)
        if magic in (b"lmgg", b"fmgg", b"tjgg"):
            raise ValueError("it is in GGML's format, which came before GGUF")
        if magic != MAGIC:
            raise ValueError(f"it is not a GGUF file: it starts with {magic!r}")
        version = self._number("I")
        if version in (2 << 24, 3 << 24):
            raise StartupError(f"{self.path} is big-endian; `gguf-convert-endian FILE little` converts it.")
        if version not in (2, 3):
            raise ValueError(f"it is GGUF version {version}, and versions 2 and 3 are read")

    def _value(self, key: str) -> Value:
        kind = self._number("I")
        if kind == STRING:
            return self._take(self._number("Q")).decode(errors="replace")
        if kind != _ARRAY:
            return self._number(self._format(kind, key))
        kind, count = self._number("I"), self._number("Q")
        start = self.position
        if kind == STRING:
            self._skip_strings(count)
            return Array(None, count, start, self.position)
        dtype = np.dtype(f"<{self._format(kind, key)}")
        self._skip(count * dtype.itemsize)
        return Array(dtype, count, start, self.position)

    def _format(self, kind: int, key: str) -> str:
        if kind not in _NUMBER_FORMATS:
            raise ValueError(f"its key {key!r} has a value of the unknown type {kind}")
        return _NUMBER_FORMATS[kind]

    def _skip_strings(self, count: int) -> None:
        self.num_strings += count
        if self.num_strings > MAX_STRINGS:
            raise ValueError(f"its header claims {self.num_strings:,} strings, and the limit is {MAX_STRINGS:,}")
        # This loop is most of the time that a header takes, hence no call of ours in it.
        unpack, buffer, position = struct.Struct("<Q").unpack_from, self.buffer, self.position
        filled = len(buffer)
        for _ in range(count):
            if position + 8 > filled:
                self._fill(position + 8)
                filled = len(buffer)
            position += 8 + unpack(buffer, position)[0]
        self._skip(position - self.position)

    def _tensor(self) -> tuple[str, GgmlType, tuple[int, ...], int]:
        name = self._name()
        num_axes = self._number("I")
        if num_axes > 4:
            raise ValueError(f"its tensor {name!r} has {num_axes} dimensions")
        shape = tuple(reversed([self._number("Q") for _ in range(num_axes)])) or (1,)
        type_id, offset = self._number("I"), self._number("Q")
        if type_id not in GGML_TYPES:
            raise StartupError(
                f"{self.path} holds {name!r} in ggml's type {type_id}, which is not supported; "
                "choose a file in one of the usual types, such as Q4_K_M."
            )
        kind = GGML_TYPES[type_id]
        if 0 in shape or shape[-1] % kind.block_size:
            raise ValueError(f"its tensor {name!r} has the shape {shape}, which {kind.name} cannot hold")
        return name, kind, shape, offset

    def _check_places(self, tensors: list[TensorInfo], alignment: int) -> None:
        """Tensors that share bytes would let a small file ask for any amount of memory."""
        tensors.sort(key=lambda tensor: tensor.offset)
        for tensor in tensors:
            if tensor.offset % alignment:
                raise ValueError(f"its tensor {tensor.name!r} does not start at a multiple of {alignment}")
        for first, second in pairwise(tensors):
            if first.offset + first.num_bytes > second.offset:
                raise ValueError(f"its tensors {first.name!r} and {second.name!r} overlap")
        end = tensors[-1].offset + tensors[-1].num_bytes
        if end > self.file_bytes:
            raise ValueError(f"it is cut short: {self.file_bytes:,} bytes in place of {end:,}")
        if _round_up(end, alignment) < self.file_bytes:  # as after a download that was resumed at the wrong place
            raise ValueError(f"it is too long: {self.file_bytes:,} bytes in place of {_round_up(end, alignment):,}")

    def _name(self) -> str:
        name = self._take(self._count("bytes in a name", MAX_NAME_BYTES)).decode(errors="replace")
        if not name.isprintable():
            raise ValueError(f"its header has the damaged name {name!r:.80}")
        return name

    def _count(self, what: str, limit: int) -> int:
        count = self._number("Q")
        if count > limit:
            raise ValueError(f"its header claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def _number(self, code: str) -> int:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def _take(self, num_bytes: int) -> bytes:
        self._skip(num_bytes)
        return bytes(self.buffer[self.position - num_bytes : self.position])

    def _skip(self, num_bytes: int) -> None:
        self.position += num_bytes
        if self.position > len(self.buffer):
            self._fill(self.position)

    def _fill(self, end: int) -> None:
        if end <= self.file_bytes and end > MAX_HEADER_BYTES:
            raise ValueError(f"its header is longer than the limit of {MAX_HEADER_BYTES:,} bytes")
        if end <= self.file_bytes:
            self.buffer += self.stream.read(max(end - len(self.buffer), 2**20))
        if end > len(self.buffer):
            raise ValueError(f"it is cut short or damaged: its header goes on past its {self.file_bytes:,} bytes")


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
