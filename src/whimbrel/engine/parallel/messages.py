"""What rank 0 and a follower say to each other, over the follower's standard input and output."""

from typing import IO, TypeAlias

import msgspec
from msgspec import Struct

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.core.arrays import ArrayLayout
from whimbrel.core.request import AdapterInfo
from whimbrel.core.settings import EngineSettings
from whimbrel.engine.cache.transfer import Transfer
from whimbrel.engine.executor import Task
from whimbrel.engine.parallel.collectives import Channels


class Load(Struct, frozen=True, tag=True):
    checkpoint: Checkpoint
    settings: EngineSettings
    rank: int
    channels: Channels


class Measure(Struct, frozen=True, tag=True):
    max_step_tokens: int


class FollowerStatus(Struct, frozen=True, tag=True):
    """A follower's answer to `Load`, `Measure` and `Transfer`. It answers nothing else."""

    failure: str | None = None
    free_memory_bytes: int = 0
    transfer_errors: list[str | None] = []


class Connect(Struct, frozen=True, tag=True):
    """Every rank has loaded its share."""


class Allocate(Struct, frozen=True, tag=True):
    num_blocks: list[int]
    block_size: int


class Attach(Struct, frozen=True, tag=True):
    adapter: AdapterInfo


class Run(Struct, frozen=True, tag=True):
    task: Task
    arrays: list[tuple[ArrayLayout, memoryview]]
    scales: dict[str, tuple[ArrayLayout, memoryview]]


Message: TypeAlias = Load | Measure | FollowerStatus | Connect | Allocate | Attach | Run | Transfer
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
