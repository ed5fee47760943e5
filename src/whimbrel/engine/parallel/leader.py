"""Rank 0 of tensor parallelism: it starts the other ranks, and has them run whatever it runs."""

import logging
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import IO, cast

import numpy as np

from whimbrel.checkpoints.adapters import Adapter
from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.core.arrays import encode_array
from whimbrel.core.errors import StartupError
from whimbrel.core.settings import EngineSettings
from whimbrel.engine.cache.transfer import Transfer
from whimbrel.engine.executor import ModelExecutor, Task
from whimbrel.engine.parallel import messages
from whimbrel.engine.parallel.collectives import Channels
from whimbrel.engine.parallel.groups import open_group
from whimbrel.models.loader import load_model
from whimbrel.ops.backends import open_backend
from whimbrel.ops.interface import Tensor
from whimbrel.system.machine import free_memory_bytes, usable_threads
from whimbrel.system.processes import child_environment

logger = logging.getLogger(__name__)


class Followers:
    """The processes of ranks 1 and up."""

    def __init__(self, size: int) -> None:
        self.channels = Channels.open(size)
        self.processes: list[subprocess.Popen[bytes]] = []
        self._inputs: list[IO[bytes]] = []
        self._is_ending = False

    def start(self, checkpoint: Checkpoint, settings: EngineSettings) -> None:
        command = [sys.executable, "-P", "-m", "whimbrel.engine.parallel.follower", str(os.getpid())]
        try:
            for rank in range(1, settings.tensor_parallel_size):
                process = subprocess.Popen(
                    command,
                    env=child_environment(),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    pass_fds=self.channels.used_by(rank),
                )
                self.processes.append(process)
                self._inputs.append(cast(IO[bytes], process.stdin))
        finally:
            self.channels.close_all_but(0)
        for rank, stream in enumerate(self._inputs, 1):
            with suppress(BrokenPipeError):  # `replies` says so
                messages.send(messages.Load(checkpoint, settings, rank, self.channels), stream)

    def replies(self) -> list[messages.FollowerStatus]:
        replies = []
        for rank, process in enumerate(self.processes, 1):
            reply = messages.receive(cast(IO[bytes], process.stdout))
            if not isinstance(reply, messages.FollowerStatus):
                raise StartupError(f"Rank {rank} ended with status {process.wait()} while the model was loading.")
            if reply.failure:
                raise StartupError(reply.failure)
            replies.append(reply)
        return replies

    def watch(self) -> None:
        """From here on, the end of a follower is the end of this process."""
        for rank, process in enumerate(self.processes, 1):
            threading.Thread(target=self._exit_with, args=(rank, process), daemon=True).start()

    def send(self, command: messages.Message) -> None:
        messages.send(command, *self._inputs)

    def end(self) -> None:
        self._is_ending = True
        for process in self.processes:
            process.kill()  # a follower holds nothing that is worth a gentler end
        for process in self.processes:
            with suppress(BrokenPipeError), process:  # closes its pipes and waits for it
                pass

    def close(self) -> None:
        self.end()
        for descriptor in self.channels.used_by(0):
            os.close(descriptor)

    def _exit_with(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        status = process.wait()
        if not self._is_ending:
            # Its share of every request's KV is gone. Requests resume on another worker, or on this one's successor.
            logger.error(f"Rank {rank} ended with status {status}, so its worker ends too.")
            self.end()
            os._exit(1)


class Leader(ModelExecutor):
    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings) -> None:
        size = settings.tensor_parallel_size
        settings = replace(
            settings,
            threads=max((settings.threads or usable_threads()) // size, 1),
            max_cpu_memory=settings.max_cpu_memory and settings.max_cpu_memory // size,
        )
        self.followers = Followers(size)
        self._end_followers = weakref.finalize(self, self.followers.close)
        try:
            self.followers.start(checkpoint, settings)
            ops = open_backend(settings)  # only now, or they would inherit the CPUs that this thread keeps to
            self.process_group = open_group(0, self.followers.channels, ops.device)
            super().__init__(ops, load_model(checkpoint, settings, ops, self.process_group))
            self.followers.replies()
            self.followers.watch()
            self.followers.send(messages.Connect())
            self.process_group.connect()
        except BaseException:
            self.close()
            raise
        self.num_threads = size * ops.num_threads

    def free_memory_bytes(self, max_step_tokens: int) -> int:
        with self._together(messages.Measure(max_step_tokens)):
            own = super().free_memory_bytes(max_step_tokens)
        least = min(own, *(reply.free_memory_bytes for reply in self.followers.replies()))
        if self.ops.device.startswith("cuda"):
            return least
        # All draw on one memory, and each has set aside about as much for its weights.
        machine = free_memory_bytes()
        return max(machine // self.process_group.size - (machine - least), machine // self.process_group.size // 8)

    def allocate(self, num_blocks: Sequence[int], block_size: int) -> None:
        super().allocate(num_blocks, block_size)
        self.followers.send(messages.Allocate(list(num_blocks), block_size))

    def attach(self, adapter: Adapter) -> None:
        super().attach(adapter)  # first, so that followers never hear of an adapter that does not fit
        self.followers.send(messages.Attach(adapter.info))

    def run(self, task: Task, arrays: list[np.ndarray], scales: dict[str, np.ndarray]) -> Tensor:
        columns = {digest: encode_array(each) for digest, each in scales.items()}
        with self._together(messages.Run(task, [encode_array(each) for each in arrays], columns)):
            return super().run(task, arrays, scales)

    def transfer(self, transfer: Transfer, rank: int = 0) -> list[str | None]:
        self.followers.send(transfer)
        own = super().transfer(transfer)
        others = [reply.transfer_errors for reply in self.followers.replies()]
        return [next(filter(None, errors), None) for errors in zip(own, *others, strict=True)]

    def close(self) -> None:
        self._end_followers()

    @contextmanager
    def _together(self, command: messages.Message) -> Iterator[None]:
        self.followers.send(command)
        self.process_group.is_in_step = True
        try:
            yield
        finally:
            self.process_group.is_in_step = False
