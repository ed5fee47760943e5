"""Exchange partial results among the ranks of one machine, over torch.distributed."""

import os
from collections.abc import Sequence
from datetime import timedelta
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import torch
from torch import distributed

from whimbrel.core.errors import StartupError

# Whoever supervises the worker notices a hang, so this only has to outlast the slowest step.
_TIMEOUT = timedelta(hours=1)


class Collectives:
    """`models.sharding.Peers`, on a process group of its own, so that no global state is involved."""

    def __init__(self, rank: int, size: int, device: str) -> None:
        self.rank, self.size, self.on_gpu = rank, size, device.startswith("cuda")
        self.is_in_step = False  # whether the other ranks are running what this one runs
        self._group: Any = None
        if not distributed.is_available():
            raise StartupError("--tensor-parallel-size needs torch.distributed, which this build of torch lacks.")
        if self.on_gpu and (count := torch.cuda.device_count()) < size:
            raise StartupError(f"--tensor-parallel-size {size} needs as many GPUs, but this process sees {count}.")
        if device == "cpu":
            torch.set_num_threads(1)  # the cores belong to the native kernels

    def connect(self, rendezvous_file: str) -> None:
        """Returns once every rank has connected, and then the file is no longer needed."""
        store = distributed.FileStore(rendezvous_file, self.size)
        if self.on_gpu:
            os.environ["NCCL_SOCKET_IFNAME"] = "lo"
            self._group = distributed.ProcessGroupNCCL(store, self.rank, self.size)
        else:
            # Left to itself, gloo listens on the address of the host's name.
            options = distributed.ProcessGroupGloo._Options()
            options._devices = [distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
            options._timeout = _TIMEOUT
            self._group = distributed.ProcessGroupGloo(store, self.rank, self.size, options)
        self._all_gather(torch.zeros(1, device=f"cuda:{self.rank}" if self.on_gpu else "cpu"))

    def all_reduce(self, x: Any) -> Any:
        # An all-reduce chooses its order by the tensor's size, which would tie a row's bits to the batch.
        return reduce(add, self._of_every_rank(x, x.shape[1]))

    def join(self, widths: Sequence[int], x: Any) -> Any:
        parts = [part[:, :width] for part, width in zip(self._of_every_rank(x, max(widths)), widths, strict=True)]
        return np.concatenate(parts, axis=1) if isinstance(x, np.ndarray) else torch.cat(parts, dim=1)

    def _of_every_rank(self, x: Any, width: int) -> list[Any]:
        """In rank order, of x's own kind, and padded to `width`."""
        if not self.is_in_step:
            raise RuntimeError("A sharded layer ran on one rank alone; a tower's layers must come from `for_tower()`.")
        is_array = isinstance(x, np.ndarray)
        own = torch.from_numpy(x) if is_array else x
        if own.shape[1] < width:
            own = torch.nn.functional.pad(own, (0, width - own.shape[1]))
        parts = self._all_gather(own.contiguous()) if len(own) else [own] * self.size
        return [part.numpy() for part in parts] if is_array else parts

    def _all_gather(self, own: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(own) for _ in range(self.size)]
        self._group.allgather([parts], [own]).wait()
        return parts
