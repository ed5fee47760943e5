"""Collectives on torch's tensors: NCCL on CUDA, and gloo for the reference backend."""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from whimbrel.core.errors import StartupError
from whimbrel.engine.parallel.collectives import Channels, Collectives

# Whoever supervises the worker notices a hang, so this only has to outlast the slowest step.
_TIMEOUT = timedelta(hours=1)


class TorchGroup(Collectives):
    """A process group of its own, so that no global state is involved."""

    def __init__(self, rank: int, channels: Channels, device: str) -> None:
        super().__init__(rank, len(channels.pipes))
        if not distributed.is_available():
            raise StartupError("--tensor-parallel-size needs torch.distributed, which this build of torch lacks.")
        self._on_gpu = device.startswith("cuda")
        if self._on_gpu and (count := torch.cuda.device_count()) < self.size:
            raise StartupError(f"--tensor-parallel-size {self.size} needs as many GPUs, but this process sees {count}.")
        # NCCL's monitor opens the store every second until the group is gone, and waits for minutes if it is missing.
        # So the group has a descriptor of its own, which it never closes.
        self._store_path = f"/proc/self/fd/{os.dup(channels.file)}"
        self._group: Any = None

    def connect(self) -> None:
        store = distributed.FileStore(self._store_path, self.size)
        if self._on_gpu:
            os.environ["NCCL_SOCKET_IFNAME"] = "lo"
            backend = distributed.ProcessGroupNCCL
            options = backend.Options()
        else:
            backend = distributed.ProcessGroupGloo
            options = backend._Options()
            # Left to itself, gloo listens on the address of the host's name.
            options._devices = [backend.create_device(hostname="127.0.0.1")]
        options._timeout = _TIMEOUT
        self._group = backend(store, self.rank, self.size, options)
        self._all_gather(torch.zeros(1, device=f"cuda:{self.rank}" if self._on_gpu else "cpu"))

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        first, *rest = self._of_every_rank(x, x.shape[1])
        total = first.float()
        for part in rest:
            total = total + part
        return total.to(x.dtype)

    def join(self, widths: Sequence[int], x: torch.Tensor) -> torch.Tensor:
        parts = self._of_every_rank(x, max(widths))
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def _of_every_rank(self, x: torch.Tensor, width: int) -> list[torch.Tensor]:
        """In rank order, and padded to `width`."""
        self._check_in_step()
        if x.shape[1] < width:
            x = torch.nn.functional.pad(x, (0, width - x.shape[1]))
        return self._all_gather(x.contiguous()) if len(x) else [x] * self.size

    def _all_gather(self, own: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(own) for _ in range(self.size)]
        self._group.allgather([parts], [own]).wait()
        return parts
