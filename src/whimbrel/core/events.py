"""What an engine tells a router: what its caches hold, and how busy it is."""

from typing import TypeAlias

from msgspec import Struct

from whimbrel.core.request import MediaItem


class BlockStored(Struct, frozen=True, tag=True):
    """A full KV block of the cache group that keeps tokens longest can now be hit."""

    name: bytes
    parent: bytes | None
    start: int  # slot of its first token
    token_ids: list[int]
    media: tuple[MediaItem, ...]  # the items that overlap it


class BlockRemoved(Struct, frozen=True, tag=True):
    name: bytes


class EncodingStored(Struct, frozen=True, tag=True):
    digest: str


class EncodingRemoved(Struct, frozen=True, tag=True):
    digest: str


CacheEvent: TypeAlias = BlockStored | BlockRemoved | EncodingStored | EncodingRemoved


class PrefillProgress(Struct, frozen=True):
    """Of a prompt that is being computed."""

    request_id: str
    num_computed_tokens: int  # the cached ones included
    num_cached_tokens: int


class EngineLoad(Struct, frozen=True):
    num_running: int
    num_waiting: int
    num_pending_tokens: int  # prompt tokens still to compute, of running and waiting requests
    kv_cache_usage: float  # share of the blocks that requests hold
    # Totals since the start.
    num_prompt_tokens: int
    num_cached_tokens: int
    num_output_tokens: int
    num_preemptions: int
    num_encoder_hits: int
    num_encoder_misses: int
    # Of speculation. The last two are the part of a draft model or an MTP block.
    num_drafts: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    num_model_draft_tokens: int = 0
    num_model_accepted_tokens: int = 0
    # Of the prompt cache on disk. All but the last are totals too.
    num_restored_tokens: int = 0
    num_saved_bytes: int = 0
    num_disk_errors: int = 0
    num_unsaved_blocks: int = 0
