"""Dynamo's block hashes, bit for bit."""

import struct
from collections.abc import Iterable, Sequence

from xxhash import xxh3_64_intdigest

from whimbrel.core.request import Request

SEED = 1337


def hash_seed(adapter: str | None = None, cache_salt: str | None = None) -> int:
    adapter_part = xxh3_64_intdigest(adapter.encode(), 0) if adapter else 0
    salt_part = xxh3_64_intdigest(cache_salt.encode(), 1) if cache_salt else 0
    return (SEED + adapter_part + salt_part) % 2**64


def media_hash(digest: str) -> int:
    return int(digest[:16], 16)


def local_hash(token_ids: Sequence[int], media_hashes: Iterable[int] = (), seed: int = SEED) -> int:
    """Of one block, whatever comes before it."""
    media = sorted(media_hashes)
    return xxh3_64_intdigest(struct.pack(f"<{len(token_ids)}I{len(media)}Q", *token_ids, *media), seed)


def sequence_hash(parent: int | None, local: int) -> int:
    """Of a block and all before it."""
    return local if parent is None else xxh3_64_intdigest(struct.pack("<2Q", parent, local), SEED)


def request_seed(request: Request) -> int:
    return hash_seed(",".join(f"{use.digest}:{use.scale}" for use in request.adapters), request.cache_salt)


def request_hashes(request: Request, block_size: int) -> list[int]:
    """The local hashes of the prompt's full blocks."""
    prompt, seed = request.prompt, request_seed(request)
    return [
        local_hash(
            prompt.token_ids[start : start + block_size],
            [media_hash(item.digest) for item in prompt.media_in(start, start + block_size)],
            seed,
        )
        for start in range(0, len(prompt.token_ids) - block_size + 1, block_size)
    ]
