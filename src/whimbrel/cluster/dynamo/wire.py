"""KV events and load as they travel: Dynamo's maps, and vLLM's arrays and maps."""

import re
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

import msgspec
from msgspec import Meta, Struct

from whimbrel.cluster.dynamo.hashes import hash_seed, media_hash

# Subscribing to this topic asks a Whimbrel worker to publish all that it holds. Other publishers ignore it.
SNAPSHOT_TOPIC = b"whimbrel-snapshot"

BlockId: TypeAlias = int | bytes  # the engine's own id for a block

_DIGEST = re.compile(r"[0-9a-fA-F]{64}")


class MediaObject(Struct):
    mm_hash: int
    offsets: list[tuple[int, int]] = []  # [start, end) in the prompt


class BlockMedia(Struct):
    mm_objects: list[MediaObject] = []


class _Event(Struct, tag_field="type", omit_defaults=True):
    pass


# The fields of these two are in the order of vLLM's arrays.
class Stored(_Event, tag="BlockStored", kw_only=True):
    block_hashes: list[BlockId]
    parent_block_hash: BlockId | None = None
    token_ids: list[Annotated[int, Meta(ge=0, lt=2**32)]]
    block_size: Annotated[int, Meta(gt=0)]
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: int | None = None
    block_mm_infos: list[BlockMedia | None] | None = None
    hash_seed: int | None = None  # Whimbrel's, so that a salt need not be published

    def media_hashes(self, index: int) -> list[int]:
        if self.block_mm_infos and index < len(self.block_mm_infos):
            media = self.block_mm_infos[index]
            return [each.mm_hash % 2**64 for each in media.mm_objects] if media else []
        keys = [key[0] if isinstance(key, list) and key else key for key in self._keys(index)]
        return [media_hash(key) for key in keys if isinstance(key, str) and _DIGEST.fullmatch(key)]

    def root_seed(self) -> int:
        """The seed of a chain that starts here. vLLM puts a salt among the first block's keys, after the others."""
        if self.hash_seed is not None:
            return self.hash_seed % 2**64
        adapter = self.lora_name or (str(self.lora_id) if self.lora_id else None)
        texts = [key for key in self._keys(0) if isinstance(key, str) and not _DIGEST.fullmatch(key)]
        if adapter in texts:
            texts.remove(adapter)
        return hash_seed(adapter, texts[-1] if texts else None)

    def _keys(self, index: int) -> list[Any]:
        return (self.extra_keys[index] or []) if self.extra_keys and index < len(self.extra_keys) else []


class Removed(_Event, tag="BlockRemoved"):
    block_hashes: list[BlockId]
    medium: str | None = None
    group_idx: int | None = None


class Cleared(_Event, tag="AllBlocksCleared"):
    pass


Event: TypeAlias = Stored | Removed | Cleared


class Load(Struct):
    num_waiting_reqs: Annotated[int, Meta(ge=0, le=2**31)] = 0
    kv_cache_usage: Annotated[float, Meta(ge=0)] = 0.0


_KINDS: dict[str, tuple[type[Event], tuple[str, ...]]] = {
    "BlockStored": (Stored, Stored.__struct_fields__[:-2]),
    "BlockRemoved": (Removed, Removed.__struct_fields__),
    "AllBlocksCleared": (Cleared, ()),
}


def encode_batch(timestamp: float, events: list[Event]) -> bytes:
    return msgspec.msgpack.encode([timestamp, events, 0])


def decode_batch(payload: bytes, on_skipped: Callable[[Exception], None] = lambda error: None) -> list[Event]:
    """Events of unknown kinds are left out. Raises ValueError.

    So is a BlockStored that cannot be read, since that costs only a hit. Any other may have been an eviction.
    """
    match msgspec.msgpack.decode(payload):
        case [_, list() as entries, *_] | {"events": list() as entries}:
            return [event for entry in entries if (event := _decode_event(entry, on_skipped))]
    raise ValueError("a batch must be [time, events] or [time, events, rank]")


def _decode_event(entry: Any, on_skipped: Callable[[Exception], None]) -> Event | None:
    match entry:
        case [str() as tag, *values]:
            fields = dict(zip(_KINDS[tag][1], values, strict=False)) if tag in _KINDS else {}
        case {"type": str() as tag}:
            fields = entry
        case _:
            raise ValueError("an event must name its type")
    if tag not in _KINDS:
        return None
    try:
        event = msgspec.convert(fields, _KINDS[tag][0], builtin_types=(bytes,))
        if isinstance(event, Stored) and len(event.token_ids) != len(event.block_hashes) * event.block_size:
            raise ValueError(f"{len(event.token_ids)} tokens do not fill {len(event.block_hashes)} blocks")
    except (ValueError, msgspec.ValidationError) as error:
        if tag != "BlockStored":
            raise
        on_skipped(error)
        return None
    return event
