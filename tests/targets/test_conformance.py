"""The conformance suite itself, which must be able to fail. It runs on the quickest target."""

from dataclasses import replace

import pytest

from aotpack.builder.conformance import check_ops, op_checks
from aotpack.builder.conformance.op_cases import CASES
from aotpack.targets.cuda.build.compiler import CudaCompiler
from aotpack.targets.cuda.build.lowerings import LOWERINGS


@pytest.fixture(autouse=True)
def few_cases(monkeypatch):
    monkeypatch.setattr(op_checks, "CASES", {"norms": CASES["norms"]})


def test_a_wrong_op_is_named_and_recurrent_ops_are_optional(monkeypatch):
    right = LOWERINGS["clamp"]
    monkeypatch.setitem(LOWERINGS, "clamp", lambda *a, **k: right(*a, **k | {"high": 0.2}))
    with pytest.raises(AssertionError, match="ssd_scan"):
        check_ops(target="cuda", weights="f16")
    for op in ("ssd_recurrence", "gated_delta", "softplus"):
        monkeypatch.delitem(LOWERINGS, op)
    check_ops(target="cuda", weights="f16")


def test_a_target_that_runs_nothing_does_not_pass(monkeypatch):
    variants = CudaCompiler.variants
    monkeypatch.setattr(
        CudaCompiler, "variants", lambda *a: [replace(v, device=None) for v in variants(*a)]
    )
    with pytest.raises(AssertionError, match="no variant of the cuda target runs"):
        check_ops(target="cuda", weights="f16")
