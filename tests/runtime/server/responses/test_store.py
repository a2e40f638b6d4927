"""The bounds of the store of responses."""

from aotpack.runtime.server.responses.store import ResponseStore, StoredResponse


def turn(name, size, earlier=None):
    item = name.encode().ljust(size)
    return StoredResponse(b"{}", (*(earlier.conversation if earlier else ()), item), {name: item})


def kept(store, names):
    return "".join(name for name in names if store.get(name))


def test_the_one_used_longest_ago_goes_first():
    for store in (ResponseStore(1 << 20, max_responses=3), ResponseStore(35_000)):
        for name in "abc":
            assert store.add(name, turn(name, 10_000))
        store.get("a")
        store.add("d", turn("d", 10_000))
        assert kept(store, "abcd") == "acd"
        assert store.output_item("b") is None and store.output_item("c").startswith(b"c")


def test_one_that_cannot_fit_pushes_none_out():
    store = ResponseStore(1000)
    assert store.add("a", turn("a", 10)) and not store.add("b", turn("b", 1000))
    assert kept(store, "ab") == "a"


def test_an_item_counts_once_for_as_long_as_any_turn_has_it():
    store, last = ResponseStore(120_000), None
    for name, size in zip("abcd", (100_000, 10, 10, 10), strict=True):
        store.add(name, last := turn(name, size, last))
    assert kept(store, "abcd") == "abcd"
    for name in "abc":
        assert store.remove(name) and store.used_bytes > 100_000
    assert store.remove("d") and store.used_bytes == 0
    assert not store.remove("d")
