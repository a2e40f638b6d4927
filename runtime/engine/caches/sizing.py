"""Sizes the caches and `max_model_len`, each of which bounds the other."""

import logging
from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple, cast

from aotpack.runtime.engine.caches.attention import most_window_blocks
from aotpack.runtime.errors import OptionError
from aotpack.runtime.host import usable_memory
from aotpack.runtime.package.cache_groups import cache_groups
from aotpack.runtime.package.manifest import CacheGroup, Manifest, two_way_tokens
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.sizes import format_size, parse_size
from aotpack.runtime.targets import DeviceMemoryExecutor, Executor, RecurrentExecutor

DEFAULT_CACHE_BYTES = 4 << 30
DEFAULT_SHARE_OF_MEMORY = 0.25
DEFAULT_SHARE_OF_DEVICE = 0.75  # the rest is for a step's activations, and a tower's
WORKING_SHARE = 0.1  # of what --gpu-memory-utilization leaves, for the same
BACKUP_SLOTS = 4  # beside the running requests', for the state before a draft
SNAPSHOTS_A_REQUEST = 3  # that are worth room: after its image, its prompt and its answer
DRAFT_SLOTS = 12  # a draft model runs for few requests, each with a backup and a snapshot

logger = logging.getLogger("aotpack")


@dataclass(frozen=True)
class Needs:
    """What a model asks of its executor's memory."""

    executor: Executor
    groups: list[CacheGroup]
    longest_chunk: int
    package_bytes: int = 0

    @classmethod
    def of(cls, executor: Executor, manifest: Manifest, options: EngineOptions) -> "Needs":
        longest_chunk = max(options.max_num_batched_tokens, two_way_tokens(manifest["model"]))
        size = sum(member["size"] for member in manifest["members"].values())
        return cls(executor, cache_groups(manifest), longest_chunk, size)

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

    def page_bytes(tokens: int) -> int:
        return sum(x.blocks(tokens) * x.executor.block_bytes for x in (model, draft) if x)

    longest, state = page_bytes(length), model.state_bytes
    fixed_blocks = model.executor.max_blocks
    ample = longest * options.max_num_seqs  # more pages than these would hold only old prefixes
    ample = -(-longest * fixed_blocks // model.blocks(length)) if fixed_blocks else ample
    draft_slots = _within_limit(draft, DRAFT_SLOTS) if draft and draft.state_bytes else 0
    draft_state = draft_slots * draft.state_bytes if draft else 0
    budget = _budget(options, model, longest + draft_state, ample + draft_state) - draft_state

    running, slots = options.max_num_seqs, 0
    if state:
        running, slots = _divide_slots(options, model, budget, longest, ample)
    if (left := budget - slots * state) < 0:
        raise OptionError(
            "the cache is too small: one request's state needs "
            f"{format_size(state + draft_state)}. Raise --kv-cache-memory."
        )
    capacity = bisect_right(range(1, length + 1), left, key=page_bytes)
    if capacity < length and (options.max_model_len or not capacity):
        raise OptionError(
            f"the cache is too small: --max-model-len {length} needs "
            f"{format_size(longest + state + draft_state)}, and there is room for "
            f"{capacity} tokens. Raise --kv-cache-memory, or lower --max-model-len."
        )
    if capacity < length:
        logger.info("The cache limits a sequence to %d of the model's %d tokens.", capacity, length)
    if running < options.max_num_seqs:
        logger.info("The cache has room for the state of %d requests at once.", running)
    if slots == 1 and options.speculative_config:
        logger.warning("There will be no drafts, as the cache has no room to save a state in.")

    def blocks_of(needs: Needs) -> int:
        """With no attention, blocks take no memory. They still tell which prefixes were seen."""
        each = needs.blocks(capacity)
        return left * each // page_bytes(capacity) if longest else each * slots

    size = CacheSize(blocks_of(model), capacity, running, slots)
    if not draft:
        return size
    draft_blocks = min(blocks_of(draft), draft.executor.max_blocks or blocks_of(draft))
    return size._replace(draft=size._replace(blocks=draft_blocks, slots=draft_slots))


def is_on_host(executor: Executor) -> bool:
    return not executor.max_blocks and _free_device_memory(executor) is None


def _divide_slots(
    options: EngineOptions, model: Needs, budget: int, longest: int, ample: int
) -> tuple[int, int]:
    """The slots for running requests, and those with the spare ones."""
    state, beyond_ample = model.state_bytes, budget - ample
    # Most sequences are far from the longest, so the slots may take half.
    share = budget - max(budget // 2, longest if options.max_model_len else 0)
    running = max(1, budget // (longest + state), max(share, beyond_ample) // state)
    running = min(running, options.max_num_seqs)
    # Spare ones never shorten a sequence.
    room = max(min(share, budget - longest), beyond_ample) // state
    return running, max(running, min(room, _wanted_slots(options, model)))


def _wanted_slots(options: EngineOptions, model: Needs) -> int:
    spares = 0
    if model.can_copy_state:
        spares += BACKUP_SLOTS if options.speculative_config else 0
        spares += 0 if model.snapshot_blocks else _wanted_snapshots(options)
    # An executor that lacks even a slot for each request says so itself.
    return max(options.max_num_seqs, _within_limit(model, options.max_num_seqs + spares))


def _wanted_snapshots(options: EngineOptions) -> int:
    return SNAPSHOTS_A_REQUEST * options.max_num_seqs if options.enable_prefix_caching else 0


def _within_limit(model: Needs, slots: int) -> int:
    return min(slots, getattr(model.executor, "max_slots", None) or slots)


def _budget(options: EngineOptions, model: Needs, longest: int, ample: int) -> int:
    if options.kv_cache_memory is not None:
        return parse_size(options.kv_cache_memory, "--kv-cache-memory")
    wanted = ample + _wanted_slots(options, model) * model.state_bytes
    if model.executor.max_blocks:
        return wanted
    wanted += _wanted_snapshots(options) * model.snapshot_blocks * model.executor.block_bytes
    allowance, most = _default_and_most_memory(model, options.gpu_memory_utilization)
    sequence = longest + model.state_bytes
    is_asked_for = options.max_model_len and sequence <= most
    return max(min(allowance, wanted), sequence if is_asked_for else 0)


def _default_and_most_memory(model: Needs, utilization: float | None) -> tuple[int, int]:
    free = _free_device_memory(model.executor)
    if utilization:
        left = _left_of_share(model, utilization, free)
        return left, left
    if free is not None:
        return int(free * DEFAULT_SHARE_OF_DEVICE), free
    usable = usable_memory()
    return int(min(DEFAULT_CACHE_BYTES, usable * DEFAULT_SHARE_OF_MEMORY)), usable


def _left_of_share(model: Needs, utilization: float, free: int | None) -> int:
    """What other programs hold does not count, unless it leaves less than that."""
    total, held = usable_memory(), model.package_bytes
    if free is not None:
        total, held = getattr(model.executor, "memory_use", lambda: (free + held, held))()
    left = int(utilization * total) - held
    if left <= 0:
        raise OptionError(
            f"--gpu-memory-utilization {utilization} is {format_size(utilization * total)}, and "
            f"the weights alone take {format_size(held)}"
        )
    return int(min(left, free or left) * (1 - WORKING_SHARE))


def _free_device_memory(executor: Executor) -> int | None:
    if hasattr(executor, "free_memory"):
        return cast(DeviceMemoryExecutor, executor).free_memory()
    return None
