import numpy as np
import pytest
import torch

from aotpack.builder import VerificationError, build
from aotpack.builder.verify.tolerance import ERROR_LIMITS, Tolerance
from aotpack.runtime.package import Package
from aotpack.runtime.replay import relative_error
from aotpack.targets.cpu.build.lowerings import LOWERINGS
from support.checkpoints import write_text_model
from support.instruction_sets import is_x86, with_emulated_avx512


@pytest.mark.skipif(not is_x86(), reason="it needs 8-bit activations")
def test_a_model_that_magnifies_rounding_builds_and_still_shows_a_fault(tmp_path, monkeypatch):
    # A high scale makes attention sharp, so that a little error changes what it picks.
    folder = write_text_model(
        "granite", tmp_path / "model", attention_multiplier=3.0, num_hidden_layers=3
    )
    with with_emulated_avx512():
        path = build(folder, output=tmp_path / "out.pkg")
        variant = Package.open(path).manifest["verification"]["variants"][0]
        assert ERROR_LIMITS["int8"] < variant["compilation_error"] < variant["limit"]

        right = LOWERINGS["paged_attention"]
        monkeypatch.setitem(
            LOWERINGS, "paged_attention", lambda *a, **k: right(*a, **k | {"window": 9})
        )
        with pytest.raises(VerificationError, match=variant["name"]):
            build(folder, output=tmp_path / "out.pkg")


def test_with_experts_only_a_few_tokens_may_differ_and_none_may_be_nan():
    expected = np.random.default_rng(0).normal(size=(100, 50))

    def error(tokens, by):
        return relative_error(
            expected + np.where(np.arange(100)[:, None] < tokens, by, 0), expected, True
        )

    assert error(5, 1.0) == 0 < 0.1 < error(7, 1.0)
    assert np.isnan(error(1, np.nan))


def test_rows_of_another_width_are_refused():
    tolerance = Tolerance(None, [], [torch.ones(3, 8)], with_experts=False)
    with pytest.raises(VerificationError, match="different widths"):
        tolerance.error([torch.ones(3, 6)])
