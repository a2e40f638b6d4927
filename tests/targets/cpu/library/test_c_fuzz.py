"""The C library on damaged input, under AddressSanitizer, its leak check, and UBSan."""

import pytest

from aotpack.targets.cpu.build.tables.tokenizer import tokenizer_tables
from support.c_library import Status
from support.tokenizer_styles import make_tokenizer

WITH_EVERY_STAGE = ("o200k", "prefixed", "phi3", "unfused", "uncased", "e5", "fallback")


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.mark.parametrize("rounds", [1000, pytest.param(10_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("file", ["description", "tokenizer"])
def test_a_damaged_file_with_a_good_checksum(fuzz, tiny_package, file, rounds):
    assert fuzz(tiny_package, file, rounds) >= {Status.OK, Status.DAMAGED, Status.UNSUPPORTED}


@pytest.mark.parametrize(
    "name", ["xlm_roberta_embedder", *slow("prompted_decoder", "bert_reranker", "llama_classifier")]
)
def test_a_damaged_description_of_a_model_that_pools(fuzz, package, name):
    statuses = fuzz(package(name), "description", 500)
    assert statuses >= {Status.OK, Status.DAMAGED, Status.UNSUPPORTED}


@pytest.mark.parametrize(
    ("style", "rounds"),
    [
        *((style, 300) for style in ("mistral", "unigram")),
        *(pytest.param(style, 2000, marks=pytest.mark.slow) for style in WITH_EVERY_STAGE),
    ],
)
def test_each_kind_of_tokenizer_takes_damage(fuzz, tmp_path, style, rounds):
    (tmp_path / "cpu").mkdir()
    (tmp_path / "cpu/tokenizer.bin").write_bytes(tokenizer_tables(make_tokenizer(style).to_str()))
    assert fuzz(tmp_path, "text", rounds) == {Status.OK, Status.INVALID_ARGUMENT}
    assert fuzz(tmp_path, "memory", 300) == {Status.OK, Status.OUT_OF_MEMORY}
    assert fuzz(tmp_path, "tokenizer", rounds) >= {Status.OK, Status.DAMAGED}


@pytest.mark.parametrize("name", slow("xlm_roberta_embedder", "prompted_decoder", "bert_reranker"))
def test_any_allocation_of_a_model_that_pools_may_fail(fuzz, package, name):
    assert fuzz(package(name), "memory", 500) == {Status.OK, Status.OUT_OF_MEMORY}


def test_damaged_text(fuzz, tiny_package):
    assert fuzz(tiny_package, "text", 1000) == {Status.OK, Status.INVALID_ARGUMENT}


def test_any_allocation_may_fail(fuzz, tiny_package):
    # The step library's own allocations are not among these, and the last rounds fail none.
    assert fuzz(tiny_package, "memory", 100) == {Status.OK, Status.OUT_OF_MEMORY}
