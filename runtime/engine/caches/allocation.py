"""Allocates a model's caches in its executor, with a manager for each of its cache groups."""

from typing import cast

from aotpack.runtime.engine.caches.attention import FullAttention, SlidingWindow
from aotpack.runtime.engine.caches.block_pool import BlockPool
from aotpack.runtime.engine.caches.coordinator import Caches
from aotpack.runtime.engine.caches.manager import CacheManager
from aotpack.runtime.engine.caches.recurrent import RecurrentState, SnapshottedState
from aotpack.runtime.engine.caches.sizing import CacheSize, Needs, is_on_host
from aotpack.runtime.engine.caches.snapshots import Snapshots
from aotpack.runtime.package.manifest import CacheGroup, paged_groups
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.targets import PagedSnapshotExecutor, RecurrentExecutor

SOFT_LIMIT_TOKENS = 4096
SOFT_LIMIT_SNAPSHOTS = 12


def allocate_caches(model: Needs, size: CacheSize, options: EngineOptions) -> Caches:
    executor, block_size = model.executor, model.executor.block_size
    if size.slots:
        cast(RecurrentExecutor, executor).allocate_state(size.slots)
    if model.groups:
        executor.allocate_cache(size.blocks)
    # There is no soft limit where the size was asked for, or the memory is a device's.
    is_soft = options.kv_cache_memory is None and is_on_host(executor)
    soft_blocks = SOFT_LIMIT_TOKENS // block_size * len(paged_groups(model.groups))
    soft_blocks += SOFT_LIMIT_SNAPSHOTS * model.snapshot_blocks
    pages = BlockPool(size.blocks, soft_blocks if is_soft and executor.block_bytes else None)
    slots = BlockPool(size.slots, SOFT_LIMIT_SNAPSHOTS if is_soft else None)
    managers = [_manager(group, model, pages, slots) for group in model.groups]
    return Caches(managers, block_size, options.enable_prefix_caching)


def _manager(group: CacheGroup, model: Needs, pages: BlockPool, slots: BlockPool) -> CacheManager:
    name, block_size = group["input"], model.executor.block_size
    if group["kind"] == "full":
        return FullAttention(name, pages, block_size)
    if group["kind"] == "window":
        return SlidingWindow(name, pages, block_size, group["window"], model.longest_chunk)
    if not model.can_copy_state:
        return RecurrentState(name, slots, block_size)
    executor = cast(PagedSnapshotExecutor, model.executor)
    snapshots = (
        Snapshots(pages, model.snapshot_blocks, executor.save_state, executor.load_state)
        if model.snapshot_blocks
        else Snapshots.in_slots(slots, executor.copy_state)
    )
    return SnapshottedState(name, slots, block_size, executor.copy_state, snapshots)
