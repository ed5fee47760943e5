"""What the front end and a worker say to each other: one msgpack frame, then one frame a tensor."""

from typing import Any, TypeAlias

import msgspec
import numpy as np
from msgspec import Struct

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.cluster.pin import Pin
from whimbrel.core.arrays import ArrayLayout, decode_array, encode_array
from whimbrel.core.events import CacheEvent, EngineLoad, PrefillProgress
from whimbrel.core.request import AdapterInfo, EngineInfo, MediaTensors, NewTokens, Request
from whimbrel.core.settings import EngineSettings

SECRET_KEY_VARIABLE = "_WHIMBREL_WORKER_KEY"


class Endpoint(Struct, frozen=True):
    """A worker's socket. Over TCP it is encrypted, and only those who were told its public key can shake hands."""

    address: str
    public_key: bytes | None = None


class Start(Struct, frozen=True, tag=True):
    checkpoint: Checkpoint
    settings: EngineSettings
    wants_events: bool
    pin: Pin


class Add(Struct, frozen=True, tag=True):
    request: Request
    adapters: tuple[AdapterInfo, ...] = ()  # those of its adapters that the worker may not have loaded yet


class Abort(Struct, frozen=True, tag=True):
    request_id: str


class Media(Struct, frozen=True, tag=True):
    digest: str
    layouts: dict[str, ArrayLayout]  # of the frames that follow, by their tensors' names


class Ping(Struct, frozen=True, tag=True):
    """Asks for a report after the present step."""


class Ready(Struct, frozen=True, tag=True):
    info: EngineInfo
    load: EngineLoad


class StartFailed(Struct, frozen=True, tag=True):
    cause: str


class Refusal(Struct, frozen=True):
    request_id: str
    cause: str
    param: str | None = None
    status: int = 400


class Report(Struct, frozen=True, tag=True, omit_defaults=True):
    """All that has happened since the last report."""

    load: EngineLoad
    tokens: list[NewTokens] = []
    refusals: list[Refusal] = []
    wanted_media: list[str] = []
    events: list[CacheEvent] = []
    prefills: list[PrefillProgress] = []


Command: TypeAlias = Start | Add | Abort | Media | Ping
WorkerMessage: TypeAlias = Ready | StartFailed | Report


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"{type(value).__name__} cannot be sent to another process")


encode = msgspec.msgpack.Encoder(enc_hook=_plain).encode
decode_command = msgspec.msgpack.Decoder(Command).decode
decode_worker_message = msgspec.msgpack.Decoder(WorkerMessage).decode


def media_frames(digest: str, tensors: MediaTensors) -> list[Any]:
    encoded = {name: encode_array(tensor) for name, tensor in tensors.items()}
    head = Media(digest, {name: layout for name, (layout, _) in encoded.items()})
    return [encode(head), *(content for _, content in encoded.values())]


def media_tensors(media: Media, buffers: list[memoryview]) -> MediaTensors:
    layouts = media.layouts.items()
    return {name: decode_array(layout, buffer) for (name, layout), buffer in zip(layouts, buffers, strict=True)}
