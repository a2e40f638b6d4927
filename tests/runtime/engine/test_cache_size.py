from types import SimpleNamespace

import pytest

from aotpack.runtime.engine import cache_size
from aotpack.runtime.options import EngineOptions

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
