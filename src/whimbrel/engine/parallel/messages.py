"""What rank 0 and a follower say to each other, over the follower's standard input and output."""

from typing import IO, TypeAlias

import msgspec
import numpy as np
from msgspec import Struct

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.core.request import AdapterInfo
from whimbrel.core.settings import EngineSettings
from whimbrel.engine.executor import Task


class Load(Struct, frozen=True, tag=True):
    checkpoint: Checkpoint
    settings: EngineSettings
    rank: int


class Measure(Struct, frozen=True, tag=True):
    max_step_tokens: int


class Reply(Struct, frozen=True, tag=True):
    """A follower's answer to `Load` and to `Measure`. It answers nothing else."""

    failure: str | None = None
    free_memory_bytes: int = 0


class Connect(Struct, frozen=True, tag=True):
    rendezvous_file: str


class Allocate(Struct, frozen=True, tag=True):
    num_blocks: list[int]
    block_size: int


class Attach(Struct, frozen=True, tag=True):
    adapter: AdapterInfo


class Array(Struct, frozen=True, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    content: bytearray

    @classmethod
    def of(cls, array: np.ndarray) -> "Array":
        return cls(array.dtype.str, array.shape, bytearray(array.tobytes()))

    def unpack(self) -> np.ndarray:
        return np.frombuffer(self.content, self.dtype).reshape(self.shape)


class Run(Struct, frozen=True, tag=True):
    task: Task
    arrays: list[Array]
    scales: dict[str, Array]


Message: TypeAlias = Load | Measure | Reply | Connect | Allocate | Attach | Run
_DECODER = msgspec.msgpack.Decoder(Message)


def send(message: Message, *streams: IO[bytes]) -> None:
    body = msgspec.msgpack.encode(message)
    for stream in streams:
        stream.write(len(body).to_bytes(8) + body)
        stream.flush()


def receive(stream: IO[bytes]) -> Message | None:
    """None once the other side has ended."""
    num_bytes = int.from_bytes(stream.read(8))
    body = stream.read(num_bytes)
    return _DECODER.decode(body) if 0 < num_bytes == len(body) else None
