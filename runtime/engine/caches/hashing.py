"""The hashes by which the prefix cache finds a block: each covers all that came before it."""

import hashlib
from array import array

from aotpack.runtime.engine.request import Request


def hash_blocks(request: Request, count: int, block_size: int) -> None:
    """Extends `request.block_hashes` to its first `count` blocks, which must be full."""
    hashes = request.block_hashes
    for start in range(len(hashes) * block_size, count * block_size, block_size):
        # SHA-256, since a collision would let one client steer another's answer.
        digest = hashlib.sha256(hashes[-1] if hashes else _root_hash(request))
        digest.update(array("i", request.token_ids[start : start + block_size]))
        for image in request.prompt.images_within(start, start + block_size):
            digest.update(image.digest + array("i", [image.start - start]).tobytes())
        hashes.append(digest.digest())


def _root_hash(request: Request) -> bytes:
    keys = request.prompt.cache_salt, request.extra_hash_key
    return hashlib.sha256(ascii(keys).encode()).digest()
