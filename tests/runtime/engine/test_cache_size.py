from types import SimpleNamespace

import pytest

from aotpack.runtime import OptionError
from aotpack.runtime.engine.caches import sizing
from aotpack.runtime.params.engine import EngineOptions

MIB = 1 << 20
NGRAM = {"method": "ngram"}
FULL, STATE = {"kind": "full"}, {"kind": "recurrent"}


def sized(options, executor, groups=(FULL,), draft=None):
    needs = sizing.Needs(executor, groups, longest_chunk=512)
    return sizing.size_cache(EngineOptions(**options), needs, 100000, draft)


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
    monkeypatch.setattr(sizing, "usable_memory", lambda: 65536 * MIB)
    executor = SimpleNamespace(block_size=16, block_bytes=MIB, max_blocks=max_blocks)
    assert sized(options, executor)[:2] == expected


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
    monkeypatch.setattr(sizing, "usable_memory", lambda: 65536 * MIB)
    executor = SimpleNamespace(
        block_size=16, block_bytes=MIB, max_blocks=None, free_memory=lambda: free
    )
    assert sized(options, executor)[:2] == expected


@pytest.mark.parametrize(
    ("free", "share", "blocks"),
    [(900, 0.5, 360), (200, 0.5, 180), (None, 0.25, 360), (900, 0.1, 0)],
)
def test_a_share_of_memory_holds_the_weights_and_the_cache(free, share, blocks, monkeypatch):
    """The weights take 100 MiB, of a device's 1000 or of the host's 2000."""
    monkeypatch.setattr(sizing, "usable_memory", lambda: 2000 * MIB)
    executor = SimpleNamespace(block_size=16, block_bytes=MIB, max_blocks=None)
    executor.free_memory = lambda: free and free * MIB
    executor.memory_use = lambda: (1000 * MIB, 100 * MIB)
    needs = sizing.Needs(executor, [FULL], 512, package_bytes=100 * MIB)
    options = EngineOptions(gpu_memory_utilization=share)
    if blocks:
        assert sizing.size_cache(options, needs, 100000).blocks == blocks
    else:
        with pytest.raises(OptionError, match="the weights alone take 100"):
            sizing.size_cache(options, needs, 100000)


def test_a_draft_models_pages_share_the_budget_whatever_their_size():
    main = SimpleNamespace(block_size=16, block_bytes=3 * MIB, max_blocks=None)
    draft = SimpleNamespace(block_size=32, block_bytes=2 * MIB, max_blocks=None)
    size = sized({"kv_cache_memory": "40M"}, main, draft=sizing.Needs(draft, [FULL], 512))
    assert (size.blocks, size.max_model_len, size.draft.blocks) == (10, 160, 5)


def test_a_draft_models_state_shares_it_too():
    main = SimpleNamespace(block_size=16, block_bytes=MIB, max_blocks=None)
    draft = SimpleNamespace(**vars(main), state_bytes=MIB, can_copy_state=True)
    size = sized({"kv_cache_memory": "40M"}, main, draft=sizing.Needs(draft, [FULL, STATE], 512))
    assert size.draft.slots > 1 and size.blocks + size.draft.blocks + size.draft.slots == 40


def test_only_a_cache_that_no_device_holds_is_on_the_host():
    def is_on_host(max_blocks=None, **device):
        return sizing.is_on_host(SimpleNamespace(max_blocks=max_blocks, **device))

    assert is_on_host() and is_on_host(free_memory=lambda: None)
    assert not is_on_host(max_blocks=9000) and not is_on_host(free_memory=lambda: MIB)


def test_a_window_needs_no_more_once_a_sequence_has_outgrown_it():
    executor = SimpleNamespace(block_size=16, block_bytes=MIB, max_blocks=None)
    groups = [FULL, *[{"kind": "window", "window": 512}] * 5]
    lengths = [sized({"kv_cache_memory": f"{m}M"}, executor, groups)[1] for m in (60, 1325)]
    assert lengths == [160, 16000]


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
    monkeypatch.setattr(sizing, "usable_memory", lambda: 65536 * MIB)
    executor = SimpleNamespace(
        block_size=16, block_bytes=block_bytes, max_blocks=None, state_bytes=10 * MIB
    )
    size = sized(options, executor, [FULL, STATE])
    assert size[:3] == expected and size.slots == size.max_running
    with pytest.raises(OptionError, match=r"state needs 10\.0 MiB"):
        sized({"kv_cache_memory": "9M"}, executor, [FULL, STATE])


@pytest.mark.parametrize(
    ("options", "max_slots", "slots"),
    [
        ({"max_num_seqs": 1, "max_model_len": 32}, None, 4),
        ({"max_num_seqs": 1, "max_model_len": 32, "enable_prefix_caching": False}, None, 1),
        ({"max_num_seqs": 1, "max_model_len": 32, "speculative_config": NGRAM}, None, 8),
        ({"max_num_seqs": 4, "max_model_len": 32, "kv_cache_memory": "1G"}, None, 16),
        ({"max_num_seqs": 4, "kv_cache_memory": "1G"}, None, 4),
        ({"max_num_seqs": 4, "max_model_len": 32, "kv_cache_memory": "1G"}, 6, 6),
    ],
    ids=str,
)
def test_snapshots_get_more_slots_where_no_sequence_needs_the_room(options, max_slots, slots):
    executor = SimpleNamespace(block_size=16, block_bytes=MIB, max_blocks=None, max_slots=max_slots)
    executor.state_bytes, executor.can_copy_state = 10 * MIB, True
    size = sized(options, executor, [FULL, STATE])
    assert (size.slots, size.max_running) == (slots, options["max_num_seqs"])


@pytest.mark.parametrize("memory", [None, "30M", "200M", "1G", "20G"])
@pytest.mark.parametrize("length", [None, 160, 1600])
@pytest.mark.parametrize(
    "traits",
    [
        {"free_memory": lambda: 70_000 * MIB},
        {"max_blocks": 8192, "max_slots": 64},
        {"can_page_state": True},
    ],
    ids=["a GPU", "fixed sizes", "the host"],
)
def test_spare_slots_cost_no_length_and_no_request_and_by_default_no_block(memory, length, traits):
    def size(**more):
        settings = {"block_size": 16, "block_bytes": MIB // 8, "state_bytes": 10 * MIB}
        executor = SimpleNamespace(**settings, **{"max_blocks": None} | traits | more)
        options = {"kv_cache_memory": memory, "max_model_len": length, "max_num_seqs": 16}
        return sized(options | {"speculative_config": NGRAM}, executor, [FULL, STATE])

    without, size = size(), size(can_copy_state=True)
    assert size[1:3] == without[1:3]
    assert memory or not length or size.blocks >= without.blocks
    assert memory or size.blocks == traits.get("max_blocks", size.blocks)


def test_a_draft_with_no_window_shortens_a_sequence_only_by_what_it_takes():
    main = SimpleNamespace(block_size=16, block_bytes=3 * MIB, max_blocks=None)
    draft = sizing.Needs(SimpleNamespace(**vars(main) | {"block_bytes": MIB}), [FULL], 512)
    size = sized({"kv_cache_memory": "400M"}, main, [{"kind": "window", "window": 4096}], draft)
    assert (size.max_model_len, size.blocks, size.draft.blocks) == (1600, 100, 100)
