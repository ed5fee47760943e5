"""Replay a recorded step as a CUDA graph, padded to the next of a few sizes.

A graph has its tensors' addresses and shapes built in, so each input is copied to a buffer that never moves.
Integer rows are padded with -1, which the kernels read as no token, no slot and nothing to see. Float rows keep what
an earlier step left, which only padding reads.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from whimbrel.ops.cuda.device import Device
from whimbrel.ops.cuda.recording import Recording

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
MAX_TABLE_BLOCKS = 2**18
# A capture costs several steps, and most sets of adapters do not stay together for long.
MISSES_BEFORE_CAPTURE = 16
MAX_GRAPHS = 128


def bucket_sizes(max_rows: int) -> list[int]:
    """Beyond the last, a step takes so long that launching its kernels one by one costs little."""
    return sorted({min(size, max_rows) for size in _SIZES})


class Graphs:
    """Those of one recording."""

    def __init__(
        self,
        card: Device,
        recording: Recording,
        examples: Sequence[np.ndarray],
        tables: Collection[int],
        sizes: list[int],
    ) -> None:
        """`tables` says which inputs are block tables. Their length is no part of a launch, so they need no padding."""
        assert recording.result_origin is not None
        self.card, self.recording, self.tables, self.sizes = card, recording, tables, sizes
        self._result_origin = recording.result_origin
        self._buffers = [
            card.send(_blank(MAX_TABLE_BLOCKS if index in tables else sizes[-1], example))
            for index, example in enumerate(examples)
        ]
        self._captured: dict[int, tuple[Callable[[], None], Tensor]] = {}
        self._num_misses: Counter[int] = Counter()

    def capture_all(self) -> None:
        for size in reversed(self.sizes):  # the others fit into the memory that the largest took
            self._capture(size)

    def run(self, arrays: Sequence[np.ndarray]) -> Tensor | None:
        """None if there is no graph for this step, and then nothing has run."""
        num_rows = max(len(array) for index, array in enumerate(arrays) if index not in self.tables)
        size = next((size for size in self.sizes if size >= num_rows), None)
        if size is None or any(len(arrays[index]) > MAX_TABLE_BLOCKS for index in self.tables):
            return None
        if size not in self._captured:
            self._num_misses[size] += 1
            if self._num_misses[size] < MISSES_BEFORE_CAPTURE or len(self.card.graphs) >= MAX_GRAPHS:
                return None
            self._capture(size)
        for index, (array, buffer) in enumerate(zip(arrays, self._buffers, strict=True)):
            if index not in self.tables and buffer.dtype == torch.int32 and len(array) < size:
                array = np.concatenate([array, _blank(size - len(array), array)])
            self.card.send(array, into=buffer[: len(array)])
        replay, result = self._captured[size]
        replay()
        num_real_rows = len(result) * len(arrays[self._result_origin]) // size
        return result[:num_real_rows].clone()  # the next replay of any graph may overwrite it

    def _capture(self, size: int) -> None:
        key_ranges = [buffer if index in self.tables else buffer[:size] for index, buffer in enumerate(self._buffers)]
        for view in key_ranges:  # a capture has a trial run, which must write to no KV page
            view.fill_(-1 if view.dtype == torch.int32 else 0)
        self._captured[size] = self.card.capture(partial(self.recording.run, key_ranges))


def _blank(num_rows: int, like: np.ndarray) -> np.ndarray:
    return np.full((num_rows, like.shape[1]), -1 if like.dtype == np.int32 else 0, like.dtype)
