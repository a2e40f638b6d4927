"""Sizes the caches and `max_model_len`, each of which bounds the other."""

import logging
from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple, cast

from aotpack.runtime.engine.caches.attention import most_window_blocks
from aotpack.runtime.errors import OptionError
from aotpack.runtime.host import usable_memory
from aotpack.runtime.package.cache_groups import cache_groups
from aotpack.runtime.package.manifest import CacheGroup, Manifest
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.sizes import format_size, parse_size
from aotpack.runtime.targets import DeviceMemoryExecutor, Executor, RecurrentExecutor

DEFAULT_CACHE_BYTES = 4 << 30
DEFAULT_SHARE_OF_MEMORY = 0.25
DEFAULT_SHARE_OF_DEVICE = 0.75  # the rest is for a step's activations, and a tower's
SPARE_SLOTS = 4  # beside the running requests', for the state before a draft or for snapshots
SNAPSHOTS_A_REQUEST = 3  # that are worth room: after its image, its prompt and its answer
DRAFT_SLOTS = 12

logger = logging.getLogger("aotpack")


@dataclass(frozen=True)
class Needs:
    """What a model asks of its executor's memory."""

    executor: Executor
    groups: list[CacheGroup]
    longest_chunk: int

    @classmethod
    def of(cls, executor: Executor, manifest: Manifest, options: EngineOptions) -> "Needs":
        return cls(executor, cache_groups(manifest), options.max_num_batched_tokens)

    @property
    def state_bytes(self) -> int:
        has_state = any(group["kind"] == "recurrent" for group in self.groups)
        return cast(RecurrentExecutor, self.executor).state_bytes if has_state else 0

    @property
    def can_copy_state(self) -> bool:
        return getattr(self.executor, "can_copy_state", False)

    @property
    def snapshot_blocks(self) -> int:
        """That a snapshot of the state takes, or 0 if it cannot lie among the pages."""
        block_bytes = self.executor.block_bytes
        is_paged = block_bytes and getattr(self.executor, "can_page_state", False)
        return -(-self.state_bytes // block_bytes) if is_paged else 0

    def blocks(self, tokens: int) -> int:
        """The most that a request of that length holds at once."""
        size, total = self.executor.block_size, 0
        whole = -(-tokens // size)
        for group in self.groups:
            if group["kind"] == "window":
                total += min(whole, most_window_blocks(group["window"], size, self.longest_chunk))
            elif group["kind"] == "full":
                total += whole
        return total


class CacheSize(NamedTuple):
    blocks: int
    max_model_len: int
    max_running: int
    slots: int  # of recurrent state
    draft: "CacheSize | None" = None


def resolve_max_model_len(options: EngineOptions, model_limit: int) -> int:
    length = options.max_model_len or model_limit
    if length > model_limit:
        raise OptionError(f"--max-model-len {length} is above the model's limit of {model_limit}")
    return length


def size_cache(
    options: EngineOptions, model: Needs, model_limit: int, draft: Needs | None = None
) -> CacheSize:
    """Pages, state slots and a draft model's cache share one budget."""
    length = resolve_max_model_len(options, model_limit)
    if not model.groups:
        return CacheSize(0, length, options.max_num_seqs, 0)
    needed, block_bytes = model.blocks(length), model.executor.block_bytes
    draft_state = 0
    if draft:
        block_bytes += -(-draft.blocks(length) * draft.executor.block_bytes // needed)
        draft_state = _draft_slots(draft) * draft.state_bytes
    pages = needed * block_bytes  # of one sequence
    budget = _budget(options, model, block_bytes, pages, draft_state) - draft_state

    slots = _slots(options, model, budget, pages)
    running = min(slots or options.max_num_seqs, options.max_num_seqs)
    if (left := budget - slots * model.state_bytes) < 0:
        raise OptionError(
            "the cache is too small: one request's state needs "
            f"{format_size(model.state_bytes + draft_state)}. Raise --kv-cache-memory."
        )
    # With no attention, blocks take no memory. They still tell which prefixes have been seen.
    blocks = left // block_bytes if pages else needed * slots

    capacity = bisect_right(range(1, length + 1), blocks, key=model.blocks)
    if capacity < length and (options.max_model_len or not capacity):
        raise OptionError(
            f"the cache is too small: --max-model-len {length} needs "
            f"{format_size(pages + model.state_bytes + draft_state)}, and there is room for "
            f"{capacity} tokens. Raise --kv-cache-memory, or lower --max-model-len."
        )
    if capacity < length:
        logger.info("The cache limits a sequence to %d of the model's %d tokens.", capacity, length)
    if running < options.max_num_seqs:
        logger.info("The cache has room for the state of %d requests at once.", running)
    size = CacheSize(blocks, capacity, running, slots)
    if not draft:
        return size
    # It holds as many sequences as the main cache does.
    blocks = max(1, blocks * draft.blocks(length) // needed)
    blocks = min(blocks, draft.executor.max_blocks or blocks)
    return size._replace(draft=size._replace(blocks=blocks, slots=_draft_slots(draft)))


def _draft_slots(draft: Needs) -> int:
    return _within_limit(draft, DRAFT_SLOTS, least=1) if draft.state_bytes else 0


def is_on_host(executor: Executor) -> bool:
    return not executor.max_blocks and _free_device_memory(executor) is None


def _slots(options: EngineOptions, model: Needs, budget: int, pages: int) -> int:
    if not (state := model.state_bytes):
        return 0
    requests = options.max_num_seqs
    # Most sequences are far from the longest, so the slots may take half.
    half = budget - max(budget // 2, pages if options.max_model_len else 0)
    beside_longest = max(budget // (pages + state), (budget - pages * requests) // state)
    slots = min(_usual_slots(options, model), max(1, half // state, beside_longest))
    if model.can_copy_state and not model.snapshot_blocks:  # more, if they shorten no sequence
        wanted = (1 + SNAPSHOTS_A_REQUEST) * requests
        slots = max(slots, min(wanted, min(half, budget - pages) // state))
    return _within_limit(model, slots, least=min(slots, requests))


def _usual_slots(options: EngineOptions, model: Needs) -> int:
    needs_spares = model.can_copy_state and (
        options.speculative_config or not model.snapshot_blocks
    )
    requests = options.max_num_seqs
    return _within_limit(model, requests + (SPARE_SLOTS if needs_spares else 0), least=requests)


def _within_limit(model: Needs, slots: int, least: int) -> int:
    """An executor that lacks even `least` says so itself."""
    return max(least, min(slots, getattr(model.executor, "max_slots", None) or slots))


def _budget(
    options: EngineOptions, model: Needs, block_bytes: int, pages: int, draft_state: int
) -> int:
    if options.kv_cache_memory is not None:
        return parse_size(options.kv_cache_memory, "--kv-cache-memory")
    states = _usual_slots(options, model) * model.state_bytes + draft_state
    if model.executor.max_blocks:
        return model.executor.max_blocks * block_bytes + states
    allowance, most = _default_and_most_memory(model.executor)
    sequence = pages + model.state_bytes + draft_state
    snapshots = SNAPSHOTS_A_REQUEST * model.snapshot_blocks * block_bytes
    budget = min(allowance, (pages + snapshots) * options.max_num_seqs + states)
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
