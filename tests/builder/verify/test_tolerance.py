import numpy as np
import pytest
import torch

from aotpack.builder import VerificationError, build
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.verify import tolerance
from aotpack.builder.verify.cases import RowsCase
from aotpack.builder.verify.reference import LayerwiseReference, WholeReference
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
        record = Package.open(path).manifest["verification"]
        (variant,) = (each for each in record["variants"] if each["name"] == record["measured_on"])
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


@pytest.mark.parametrize(
    ("kind", "rounded"),
    [
        ("gpt2", {"Conv1D", "Linear"}),
        ("llama4_text", {"Linear", "Llama4Router", "Llama4TextExperts"}),
    ],
)
def test_every_kind_of_matrix_meets_the_rounding_and_is_read_on_use(kind, rounded, tmp_path):
    source = Checkpoint(write_text_model(kind, tmp_path, intermediate_size_mlp=64, head_dim=12))
    whole, layerwise = WholeReference(source), LayerwiseReference(source)
    case = RowsCase(None, {"input_ids": torch.arange(40)[None]})
    expected = case.expected(whole)
    torch.testing.assert_close(case.expected(layerwise), expected)
    modules = filter(tolerance._multiplies_by_matrices, whole.model.modules())
    assert {type(module).__name__ for module in modules} == rounded
    limits = Tolerance(layerwise, [case], [expected], with_experts=True)
    assert 0 < limits.error(limits._results_in("bfloat16")) < ERROR_LIMITS["bfloat16"]


def test_a_layer_at_a_time_reads_a_child_that_is_never_called_and_keeps_nothing(checkpoint):
    source = Checkpoint(checkpoint("llama"))
    whole, layerwise = WholeReference(source), LayerwiseReference(source)
    mlp, x = layerwise.model.model.layers[0].mlp, torch.ones(1, 72)
    mlp.forward = lambda x: x @ mlp.up_proj.weight.T
    torch.testing.assert_close(mlp(x), whole.model.model.layers[0].mlp.up_proj(x))
    assert not layerwise._held


def test_rows_of_another_width_are_refused():
    limits = Tolerance(None, [], [torch.ones(3, 8)], with_experts=False)
    with pytest.raises(VerificationError, match="different widths"):
        limits.error([torch.ones(3, 6)])
