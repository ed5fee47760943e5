"""A GGUF's keys, each read as the type that its reader expects."""

import math
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from whimbrel.checkpoints.files import fault_in
from whimbrel.core.errors import StartupError

STRING = 8  # its number among the types of values
MAX_ARRAY_LENGTH = 2**22


@dataclass(frozen=True)
class Array:
    """An array that has not been read."""

    dtype: np.dtype | None  # None for strings
    length: int
    start: int  # its bytes in the file
    end: int

    def __repr__(self) -> str:
        return f"an array of {self.length:,} {'strings' if self.dtype is None else 'numbers'}"


Value: TypeAlias = str | int | float | bool | Array


@dataclass(frozen=True, eq=False)
class Metadata:
    """A key without a default is required. Every method raises StartupError, which names the file and the key."""

    path: Path
    values: dict[str, Value]
    prefix: str = ""

    def __truediv__(self, name: str) -> "Metadata":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.values

    def text(self, key: str, default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str):
            raise self.wrong(key, "text")
        return value

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if value not in (False, True):
            raise self.wrong(key, "true or false")
        return bool(value)

    def integer(self, key: str, default: int | None = None, lowest: int = 1, highest: int = 2**31 - 1) -> int:
        value = self._get(key, default)
        if not isinstance(value, int) or not lowest <= value <= highest:
            raise self.wrong(key, f"a whole number from {lowest} to {highest}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        """The shortest decimal that gives the same float32, which is what the original config said."""
        value = self._get(key, default)
        if not isinstance(value, int | float) or not (math.isfinite(value) and abs(value) < 1e38):
            raise self.wrong(key, "a finite number")
        return float(str(np.float32(value)))

    def positive(self, key: str, default: float | None = None) -> float:
        if (value := self.number(key, default)) <= 0:
            raise self.wrong(key, "above zero")
        return value

    def per_layer(self, key: str, num_layers: int, default: int | None = None, lowest: int = 1) -> list[int]:
        """For a key that holds one integer for all layers, or one for each."""
        if not self.is_array(key):
            return [self.integer(key, default, lowest)] * num_layers
        values = self.numbers(key)
        if len(values) != num_layers or values.dtype.kind == "f" or not lowest <= values.min() <= values.max() < 2**31:
            raise self.wrong(key, f"a whole number from {lowest} for each of {num_layers} layers")
        return values.astype(int).tolist()

    def is_array(self, key: str) -> bool:
        return isinstance(self.values.get(self.prefix + key), Array)

    def numbers(self, key: str, length: int | None = None) -> np.ndarray:
        array = self._get(key, None)
        if not isinstance(array, Array) or array.dtype is None or array.length > MAX_ARRAY_LENGTH:
            raise self.wrong(key, f"an array of at most {MAX_ARRAY_LENGTH:,} numbers")
        if length not in (None, array.length):
            raise self.wrong(key, f"an array of {length:,} numbers")
        return np.frombuffer(self.stored_bytes(array), array.dtype)

    def strings(self, key: str) -> list[str]:
        array = self._get(key, None)
        if not isinstance(array, Array) or array.dtype is not None:
            raise self.wrong(key, "an array of strings")
        raw, unpack = self.stored_bytes(array), struct.Struct("<Q").unpack_from
        strings: list[str] = []
        end = 0
        try:
            for _ in range(array.length):
                start = end + 8
                end = start + unpack(raw, end)[0]
                strings.append(raw[start:end].decode())
        except (UnicodeDecodeError, struct.error, OverflowError):
            cause = f"entry {len(strings)} of {self.prefix}{key} is not UTF-8 text"
            raise StartupError(f"{fault_in(self.path, cause)}.") from None
        return strings

    def stored_bytes(self, array: Array) -> bytes:
        try:
            with self.path.open("rb") as stream:
                stream.seek(array.start)
                raw = stream.read(array.end - array.start)
        except OSError as error:
            raise StartupError(f"{fault_in(self.path, error)}.") from None
        if len(raw) < array.end - array.start:
            raise StartupError(f"{fault_in(self.path, 'it was cut short while it was being read')}.")
        return raw

    def wrong(self, key: str, expected: str) -> StartupError:
        value = self.values.get(self.prefix + key)
        return StartupError(f"{self.prefix}{key} in {self.path} must be {expected}, not {value!r:.80}.")

    def _get(self, key: str, default: Any) -> Any:
        value = self.values.get(self.prefix + key, default)
        if value is None:
            raise StartupError(f"{self.path} lacks the key {self.prefix}{key}; convert the model again.")
        return value
