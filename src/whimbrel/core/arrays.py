"""How an array travels between processes: its layout in a message, and its bytes beside it."""

import numpy as np
from msgspec import Struct


class ArrayLayout(Struct, frozen=True, array_like=True):
    dtype: str
    shape: tuple[int, ...]


def encode_array(array: np.ndarray) -> tuple[ArrayLayout, memoryview]:
    """A contiguous array is not copied."""
    return ArrayLayout(array.dtype.name, array.shape), array.ravel().view(np.uint8).data


def decode_array(layout: ArrayLayout, content: memoryview) -> np.ndarray:
    """The bytes are copied only if the native core could not use them where they lie."""
    if layout.dtype == "bfloat16":
        import ml_dtypes  # noqa: F401  (teaches numpy the name)

    array = np.frombuffer(content, layout.dtype).reshape(layout.shape)
    return np.require(array, requirements=["ALIGNED", "WRITEABLE"])
