"""One GPU: its memory, its streams and its graphs. No other file calls `torch.cuda`.

Everything runs in order on torch's current stream. A second one exists only because a graph cannot be captured on
the default stream, and the GPU is idle whenever work changes over between the two.
"""

import errno
import gc
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from whimbrel.core.errors import StartupError, WhimbrelError


class Device:
    def __init__(self, index: int, limit_bytes: int | None) -> None:
        self.device = torch.device("cuda", index)
        try:
            torch.cuda.set_device(index)
            total_bytes = torch.cuda.mem_get_info()[1]
        except (RuntimeError, AssertionError) as error:
            cause = str(error).strip().splitlines()[0]
            raise StartupError(
                f"GPU {index} cannot be used ({cause}); check `nvidia-smi`, or use --device cpu."
            ) from None
        self.architecture = "sm_{}{}".format(*torch.cuda.get_device_capability())
        self.limit_bytes = min(limit_bytes or total_bytes, total_bytes)
        torch.cuda.set_per_process_memory_fraction(self.limit_bytes / total_bytes)
        matmul = torch.backends.cuda.matmul  # by default cuBLAS may add the parts of a sum in 16 bits
        matmul.allow_bf16_reduced_precision_reduction = matmul.allow_fp16_reduced_precision_reduction = False
        self._capture_stream, self._graph_pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        # None is ever freed, since that may take the pool or the stream's cuBLAS workspace from the others.
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.graph_results: dict[tuple[int, int, torch.dtype], Tensor] = {}  # one buffer for all of a shape

    # Copies

    def pin(self, x: Tensor) -> Tensor:
        """A copy that the GPU can fetch while the host goes on. torch reuses its memory only after that fetch."""
        return x.pin_memory()

    def send(self, array: np.ndarray, into: Tensor | None = None) -> Tensor:
        """Queue a copy to the GPU. The array may be changed as soon as this returns."""
        source = torch.from_numpy(np.array(array, order="C"))
        into = torch.empty_like(source, device=self.device) if into is None else into
        return into.copy_(self.pin(source), non_blocking=True) if array.size else into

    def receive(self, x: Tensor) -> Callable[[], Tensor]:
        """Queue a copy to the host. The function waits for that copy, and not for what is queued after it."""
        copy = torch.empty(x.shape, dtype=x.dtype, pin_memory=True).copy_(x, non_blocking=True)
        copied = torch.cuda.Event()
        copied.record()

        def wait() -> Tensor:
            copied.synchronize()
            return copy

        return wait

    # Memory

    def free_bytes(self) -> int:
        """What this process may still allocate."""
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return min(torch.cuda.mem_get_info()[0], self.limit_bytes - torch.cuda.memory_reserved())

    def peak_bytes(self, work: Callable[[], None]) -> int:
        """The most that `work` takes from the GPU at one time, the allocator's waste included."""
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        work()
        return torch.cuda.max_memory_reserved() - before

    # Graphs

    def capture(self, work: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """A function that does `work` again on the current stream, and the tensor that it then fills.

        All graphs share their working memory, so the replay of one may overwrite the result of another.
        """
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        torch.cuda.synchronize()
        gc.disable()  # freeing a graph of some earlier engine would break the capture
        try:
            with torch.cuda.stream(self._capture_stream):
                work()  # compiles kernels, and lets cuBLAS set itself up for this stream: a capture allows neither
            torch.cuda.synchronize()
            with torch.cuda.graph(graph, self._graph_pool, self._capture_stream, capture_error_mode="thread_local"):
                result = work()
        finally:
            if collects:
                gc.enable()
            torch.cuda.synchronize()
        self.graphs.append(graph)
        return graph.replay, result


@contextmanager
def explaining_shortage(task: str, advice: str, kind: type[WhimbrelError] = StartupError) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # torch's allocator, the driver, Triton and cuBLAS each have their own
        if isinstance(error, WhimbrelError) or not re.search("out of memory|ALLOC_FAILED", str(error)):
            raise
        raise kind(f"The GPU ran out of memory {task}. {advice}") from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES):
            raise
        raise kind(
            f"Triton cannot keep its compiled kernels ({error}); set TRITON_CACHE_DIR to a folder with space that you "
            "may write to."
        ) from None
