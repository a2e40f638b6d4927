"""Sizes the KV cache and `max_model_len`, each of which bounds the other."""

import logging
from typing import NamedTuple, cast

from aotpack.runtime.errors import OptionError
from aotpack.runtime.host import usable_memory
from aotpack.runtime.package.manifest import Manifest
from aotpack.runtime.package.tasks import is_recurrent, main_program
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.sizes import format_size, parse_size
from aotpack.runtime.targets import DeviceMemoryExecutor, Executor, RecurrentExecutor

DEFAULT_CACHE_BYTES = 4 << 30
DEFAULT_SHARE_OF_MEMORY = 0.25
DEFAULT_SHARE_OF_DEVICE = 0.75  # the rest is for a step's activations, and a tower's
SOFT_LIMIT_TOKENS = 4096

logger = logging.getLogger("aotpack")


class CacheSize(NamedTuple):
    blocks: int
    max_model_len: int
    slots: int  # requests that may run at once, each with its recurrent state if there is any


def allocate_cache(
    executor: Executor, manifest: Manifest, options: EngineOptions, draft: Executor | None = None
) -> CacheSize:
    model_limit = manifest["model"]["max_model_len"]
    if main_program(manifest) == "encoder":
        return CacheSize(0, resolve_max_model_len(options, model_limit), options.max_num_seqs)
    recurrent = cast(RecurrentExecutor, executor) if is_recurrent(manifest) else None
    state_bytes = recurrent.state_bytes if recurrent else 0
    size = size_cache(options, executor, model_limit, state_bytes, draft)
    if recurrent:
        recurrent.allocate_state(size.slots)
    executor.allocate_cache(size.blocks)
    return size


def allocate_draft_cache(draft: Executor, tokens: int) -> int:
    """As many tokens as the main model's cache has, which `size_cache` left room for."""
    blocks = max(1, tokens // draft.block_size)
    blocks = min(blocks, draft.max_blocks or blocks)
    draft.allocate_cache(blocks)
    return blocks


def soft_limit(executor: Executor, options: EngineOptions) -> int | None:
    """`BlockPool`'s. There is none where the size was asked for, or the memory is a device's."""
    is_on_host = not executor.max_blocks and _free_device_memory(executor) is None
    if is_on_host and options.kv_cache_memory is None:
        return SOFT_LIMIT_TOKENS // executor.block_size
    return None


def resolve_max_model_len(options: EngineOptions, model_limit: int) -> int:
    length = options.max_model_len or model_limit
    if length > model_limit:
        raise OptionError(f"--max-model-len {length} is above the model's limit of {model_limit}")
    return length


def size_cache(
    options: EngineOptions,
    executor: Executor,
    model_limit: int,
    state_bytes: int = 0,
    draft: Executor | None = None,
) -> CacheSize:
    """Pages, state slots and a draft model's pages share one budget."""
    length = resolve_max_model_len(options, model_limit)
    needed = -(-length // executor.block_size)
    block_bytes = executor.block_bytes
    if draft:
        block_bytes += -(-draft.block_bytes * executor.block_size // draft.block_size)
    pages = needed * block_bytes  # of one sequence
    budget = _budget(options, executor, block_bytes, pages, state_bytes)

    slots = options.max_num_seqs
    if state_bytes:
        # Most sequences are far from the longest, so the slots may take half.
        spare = budget - max(budget // 2, pages if options.max_model_len else 0)
        slots = min(slots, max(1, budget // (pages + state_bytes), spare // state_bytes))
    if (left := budget - slots * state_bytes) < 0:
        raise OptionError(
            f"the cache is too small: one request's state needs {format_size(state_bytes)}. "
            "Raise --kv-cache-memory."
        )
    blocks = left // block_bytes if pages else needed * slots

    capacity = blocks * executor.block_size
    if capacity < length and (options.max_model_len or not blocks):
        raise OptionError(
            f"the cache is too small: --max-model-len {length} needs "
            f"{format_size(pages + state_bytes)}, and there is room for {capacity} "
            "tokens. Raise --kv-cache-memory, or lower --max-model-len."
        )
    if capacity < length:
        logger.info("The cache limits a sequence to %d of the model's %d tokens.", capacity, length)
    if slots < options.max_num_seqs:
        logger.info("The cache has room for the state of %d requests at once.", slots)
    return CacheSize(blocks, min(length, capacity), slots)


def _budget(
    options: EngineOptions, executor: Executor, block_bytes: int, pages: int, state_bytes: int
) -> int:
    if options.kv_cache_memory is not None:
        return parse_size(options.kv_cache_memory, "--kv-cache-memory")
    if executor.max_blocks:
        return executor.max_blocks * block_bytes + options.max_num_seqs * state_bytes
    allowance, most = _default_and_most_memory(executor)
    sequence = pages + state_bytes
    budget = min(allowance, sequence * options.max_num_seqs)
    is_asked_for = options.max_model_len and sequence <= most
    return max(budget, sequence) if is_asked_for else budget


def _default_and_most_memory(executor: Executor) -> tuple[int, int]:
    if (free := _free_device_memory(executor)) is not None:
        return int(free * DEFAULT_SHARE_OF_DEVICE), free
    usable = usable_memory()
    return int(min(DEFAULT_CACHE_BYTES, usable * DEFAULT_SHARE_OF_MEMORY)), usable


def _free_device_memory(executor: Executor) -> int | None:
    if hasattr(executor, "free_memory"):
        return cast(DeviceMemoryExecutor, executor).free_memory()
    return None
