"""Hashes of KV blocks. Two blocks have one hash only if everything that shapes their bits is equal."""

import hashlib
from array import array
from collections.abc import Sequence

import msgspec

from whimbrel.core.request import Request


def hash_bytes(*parts: bytes) -> bytes:
    # A cryptographic hash, so that one user cannot craft a prompt that takes the hash of another's.
    return hashlib.blake2b(b"".join(parts), digest_size=16).digest()


def root_hash(request: Request) -> bytes:
    """What a request's chain of hashes starts from."""
    return hash_bytes(msgspec.msgpack.encode((request.adapters, request.cache_salt)))


def block_hashes(
    request: Request, token_ids: Sequence[int], block_size: int, known: Sequence[bytes] = ()
) -> list[bytes]:
    """Hash the full blocks of `token_ids` (the request's prompt, then any output) that follow the `known` ones."""
    hashes: list[bytes] = []
    parent = known[-1] if known else root_hash(request)
    for start in range(len(known) * block_size, len(token_ids) - block_size + 1, block_size):
        end = start + block_size
        media = [(item.digest, item.start, item.end) for item in request.prompt.media_in(start, end)]
        parent = hash_bytes(parent, array("I", token_ids[start:end]).tobytes(), msgspec.msgpack.encode(media))
        hashes.append(parent)
    return hashes
