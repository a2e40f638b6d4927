"""The C library on damaged input, under AddressSanitizer, its leak check, and UBSan."""

import pytest

from support.c_library import Status


@pytest.mark.parametrize("rounds", [1000, pytest.param(10_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("file", ["description", "tokenizer"])
def test_a_damaged_file_with_a_good_checksum(fuzz, tiny_package, file, rounds):
    assert fuzz(tiny_package, file, rounds) >= {Status.OK, Status.DAMAGED, Status.UNSUPPORTED}


@pytest.mark.parametrize(
    "name", ["xlm_roberta_embedder", pytest.param("prompted_decoder", marks=pytest.mark.slow)]
)
def test_a_damaged_description_of_an_embedder(fuzz, package, name):
    statuses = fuzz(package(name), "description", 500)
    assert statuses >= {Status.OK, Status.DAMAGED, Status.UNSUPPORTED}


def test_damaged_text(fuzz, tiny_package):
    assert fuzz(tiny_package, "text", 1000) == {Status.OK, Status.INVALID_ARGUMENT}


def test_any_allocation_may_fail(fuzz, tiny_package, package):
    # The step library's own allocations are not among these, and the last rounds fail none.
    for path in (tiny_package, package("xlm_roberta_embedder"), package("prompted_decoder")):
        assert fuzz(path, "memory", 100) == {Status.OK, Status.OUT_OF_MEMORY}
