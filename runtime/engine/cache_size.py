"""Settles the cache's size and the longest sequence, each of which bounds the other."""

import logging
from typing import NamedTuple

from aotpack.runtime.errors import OptionError
from aotpack.runtime.host import usable_memory
from aotpack.runtime.options import EngineOptions
from aotpack.runtime.sizes import format_size, parse_size
from aotpack.runtime.targets import Executor

DEFAULT_CACHE_BYTES = 4 << 30
DEFAULT_SHARE_OF_MEMORY = 0.25

logger = logging.getLogger("aotpack")


class CacheSize(NamedTuple):
    blocks: int
    max_model_len: int


def size_cache(options: EngineOptions, executor: Executor, model_limit: int) -> CacheSize:
    length = options.max_model_len or model_limit
    if length > model_limit:
        raise OptionError(f"--max-model-len {length} is above the model's limit of {model_limit}")
    needed = -(-length // executor.block_size)

    if options.kv_cache_memory is not None:
        blocks = parse_size(options.kv_cache_memory, "--kv-cache-memory") // executor.block_bytes
    elif executor.max_blocks:
        blocks = executor.max_blocks
    else:
        allowance = int(min(DEFAULT_CACHE_BYTES, usable_memory() * DEFAULT_SHARE_OF_MEMORY))
        blocks = min(allowance // executor.block_bytes, needed * options.max_num_seqs)
        if options.max_model_len and needed * executor.block_bytes <= usable_memory():
            blocks = max(blocks, needed)

    capacity = blocks * executor.block_size
    if capacity >= length:
        return CacheSize(blocks, length)
    if options.max_model_len or not blocks:
        raise OptionError(
            f"the cache is too small: --max-model-len {length} needs "
            f"{format_size(needed * executor.block_bytes)}, and there is room for {capacity} "
            "tokens. Raise --kv-cache-memory, or lower --max-model-len."
        )
    logger.info("The cache limits a sequence to %d of the model's %d tokens.", capacity, length)
    return CacheSize(blocks, capacity)
