"""Names a block by everything that its keys and values depend on."""

import hashlib
from array import array

from aotpack.runtime.engine.request import Request


def hash_blocks(request: Request, count: int, block_size: int) -> list[bytes]:
    """The hashes of the request's first `count` blocks, which must be full."""
    hashes = request.block_hashes
    for start in range(len(hashes) * block_size, count * block_size, block_size):
        # SHA-256, since a collision would let one client steer another's answer.
        digest = hashlib.sha256(hashes[-1] if hashes else _root(request))
        digest.update(array("i", request.token_ids[start : start + block_size]))
        for image in request.prompt.images_within(start, start + block_size):
            digest.update(image.digest + array("i", [image.start - start]).tobytes())
        hashes.append(digest.digest())
    return hashes[:count]


def _root(request: Request) -> bytes:
    return hashlib.sha256(ascii((request.prompt.cache_salt, request.is_long)).encode()).digest()
