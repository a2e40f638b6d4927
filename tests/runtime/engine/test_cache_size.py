from types import SimpleNamespace

import pytest

from aotpack.runtime import OptionError
from aotpack.runtime.engine import cache_size
from aotpack.runtime.params.engine import EngineOptions

MIB = 1 << 20


@pytest.mark.parametrize(
    ("options", "max_blocks", "expected"),
    [
        ({}, None, (4096, 65536)),
        ({"max_model_len": 160, "max_num_seqs": 3}, None, (30, 160)),
        ({"max_model_len": 80000}, None, (5000, 80000)),
        ({"kv_cache_memory": "10M"}, None, (10, 160)),
        ({}, 9000, (9000, 100000)),
    ],
    ids=str,
)
def test_the_cache_and_the_length_bound_each_other(options, max_blocks, expected, monkeypatch):
    monkeypatch.setattr(cache_size, "usable_memory", lambda: 65536 * MIB)
    executor = SimpleNamespace(block_size=16, block_bytes=MIB, max_blocks=max_blocks)
    assert cache_size.size_cache(EngineOptions(**options), executor, 100000)[:2] == expected


@pytest.mark.parametrize(
    ("free", "options", "expected"),
    [
        (40000 * MIB, {}, (30000, 100000)),
        (100 * MIB, {}, (75, 1200)),
        (100 * MIB, {"max_model_len": 1600}, (100, 1600)),
        (None, {}, (4096, 65536)),
    ],
    ids=str,
)
def test_a_devices_free_memory_takes_the_place_of_the_hosts(free, options, expected, monkeypatch):
    monkeypatch.setattr(cache_size, "usable_memory", lambda: 65536 * MIB)
    executor = SimpleNamespace(
        block_size=16, block_bytes=MIB, max_blocks=None, free_memory=lambda: free
    )
    assert cache_size.size_cache(EngineOptions(**options), executor, 100000)[:2] == expected


def test_a_draft_models_pages_share_the_budget_whatever_their_size():
    main = SimpleNamespace(block_size=16, block_bytes=3 * MIB, max_blocks=None)
    draft = SimpleNamespace(block_size=32, block_bytes=2 * MIB)
    options = EngineOptions(kv_cache_memory="40M")
    assert cache_size.size_cache(options, main, 100000, draft=draft)[:2] == (10, 160)


def test_only_a_default_cache_in_the_hosts_memory_has_a_soft_limit():
    def limit(options, max_blocks=None, **device):
        executor = SimpleNamespace(block_size=16, max_blocks=max_blocks, **device)
        return cache_size.soft_limit(executor, EngineOptions(**options))

    assert limit({}) == limit({}, free_memory=lambda: None) == 256
    assert limit({"kv_cache_memory": "1G"}) is None
    assert limit({}, max_blocks=9000) is None and limit({}, free_memory=lambda: MIB) is None


@pytest.mark.parametrize(
    ("options", "block_bytes", "expected"),
    [
        ({"kv_cache_memory": "100M"}, MIB, (50, 800, 5)),
        ({"kv_cache_memory": "100M", "max_num_seqs": 2}, MIB, (80, 1280, 2)),
        ({"kv_cache_memory": "100M", "max_model_len": 1280}, MIB, (80, 1280, 2)),
        ({"kv_cache_memory": "100M", "max_model_len": 16}, MIB, (10, 16, 9)),
        ({"kv_cache_memory": "12M"}, MIB, (2, 32, 1)),
        ({"kv_cache_memory": "35M", "max_model_len": 32}, 0, (6, 32, 3)),
        ({"max_model_len": 32}, MIB, (128, 32, 64)),
    ],
    ids=str,
)
def test_state_slots_share_the_budget_with_the_pages(options, block_bytes, expected, monkeypatch):
    monkeypatch.setattr(cache_size, "usable_memory", lambda: 65536 * MIB)
    executor = SimpleNamespace(block_size=16, block_bytes=block_bytes, max_blocks=None)
    assert cache_size.size_cache(EngineOptions(**options), executor, 100000, 10 * MIB) == expected
    with pytest.raises(OptionError, match=r"state needs 10\.0 MiB"):
        cache_size.size_cache(EngineOptions(kv_cache_memory="9M"), executor, 100000, 10 * MIB)
