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
        gpu: Device,
        recording: Recording,
        examples: Sequence[np.ndarray | Tensor],
        tables: Collection[int],
        sizes: list[int],
    ) -> None:
        """`tables` says which inputs are block tables. Their length is no part of a launch, so they need no padding."""
        assert recording.result_origin is not None
        self.gpu, self.recording, self.tables, self.sizes = gpu, recording, tables, sizes
        self._result_origin = recording.result_origin
        self._buffers = [
            self._blank(MAX_TABLE_BLOCKS if index in tables else sizes[-1], example)
            for index, example in enumerate(examples)
        ]
        self._captured: dict[int, tuple[Callable[[], None], Tensor]] = {}
        self._num_misses: Counter[int] = Counter()

    def capture_all(self) -> None:
        for size in reversed(self.sizes):  # the others fit into the memory that the largest took
            self._capture(size)

    def compile_larger_steps(self, max_rows: int) -> None:
        """Run padding at sizes that have no graph, so that no request waits for the kernels that they take."""
        num_rows = self.sizes[-1]
        while num_rows < max_rows:
            num_rows = min(2 * num_rows, max_rows)
            lengths = [1 if index == self._result_origin else num_rows for index in range(len(self._buffers))]
            self.recording.run([self._blank(*each) for each in zip(lengths, self._buffers, strict=True)])

    def run(self, arrays: Sequence[np.ndarray | Tensor]) -> Tensor | None:
        """None if there is no graph for this step, and then nothing has run."""
        num_rows = max(len(array) for index, array in enumerate(arrays) if index not in self.tables)
        size = next((size for size in self.sizes if size >= num_rows), None)
        if size is None or any(len(arrays[index]) > MAX_TABLE_BLOCKS for index in self.tables):
            return None
        if size not in self._captured:
            self._num_misses[size] += 1
            if self._num_misses[size] < MISSES_BEFORE_CAPTURE or len(self.gpu.graphs) >= MAX_GRAPHS:
                return None
            self._capture(size)
        for index, (array, buffer) in enumerate(zip(arrays, self._buffers, strict=True)):
            is_padded = index not in self.tables and buffer.dtype == torch.int32
            self._fill(buffer[: size if is_padded else len(array)], array)
        replay, result = self._captured[size]
        replay()
        num_real_rows = len(result) * len(arrays[self._result_origin]) // size
        return result[:num_real_rows].clone()  # the next replay of any graph may overwrite it

    def _fill(self, buffer: Tensor, array: np.ndarray | Tensor) -> None:
        num_padding_rows = len(buffer) - len(array)
        if isinstance(array, Tensor):
            buffer[: len(array)].copy_(array)
            buffer[len(array) :].fill_(-1)
        elif num_padding_rows:
            padding = np.full((num_padding_rows, array.shape[1]), -1, array.dtype)
            self.gpu.send(np.concatenate([array, padding]), into=buffer)
        else:
            self.gpu.send(array, into=buffer)

    def _capture(self, size: int) -> None:
        inputs = [buffer if index in self.tables else buffer[:size] for index, buffer in enumerate(self._buffers)]
        for view in inputs:  # a capture has a trial run, which must write to no KV page
            view.fill_(_padding_of(view))
        self._captured[size] = self.gpu.capture(partial(self._run_into_shared_result, inputs, size))

    def _run_into_shared_result(self, inputs: list[Tensor], size: int) -> Tensor:
        """Logits are too large for every graph to keep its own. The trial run makes the buffer."""
        result = self.recording.run(inputs)
        key = len(result) * self.sizes[-1] // size, result.shape[1], result.dtype
        if key not in self.gpu.graph_results:
            self.gpu.graph_results[key] = result.new_empty(key[:2])
        return self.gpu.graph_results[key][: len(result)].copy_(result)

    def _blank(self, num_rows: int, like: np.ndarray | Tensor) -> Tensor:
        example = like if isinstance(like, Tensor) else self.gpu.send(like[:0])
        return example.new_full((num_rows, like.shape[1]), _padding_of(example))


def _padding_of(x: Tensor) -> int:
    return -1 if x.dtype == torch.int32 else 0
