"""libtpu takes seconds for each bucket, so these tests build few, and skip it where they can.

A test that needs libtpu has the `libtpu` mark. The others also run with JAX alone.
"""

from dataclasses import replace
from functools import partial

import pytest

from aotpack.builder import build
from aotpack.builder.conformance.attention_cases import _paged_attention
from aotpack.builder.conformance.op_cases import CASES
from aotpack.builder.conformance.op_checks import CompiledCases
from aotpack.runtime.package import Package
from aotpack.runtime.targets import is_installed, why_not_installable
from aotpack.targets.tpu import TARGET
from aotpack.targets.tpu.build.compiler import TpuCompiler
from aotpack.targets.tpu.build.stablehlo import StableHloCompiler
from support.tpu_buckets import refused_buckets

ONE_BUCKET = {"token_buckets": "512", "encoder_buckets": "256"}
HAS_LIBTPU = is_installed("libtpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("libtpu") and not HAS_LIBTPU:
        pytest.skip("needs libtpu, which `make test-libtpu` installs")


def require_only_jax(patch):
    patch.setattr("aotpack.targets.tpu.TARGET", replace(TARGET, build_needs=("jax",)))


def leave_out_executables(patch):
    require_only_jax(patch)
    patch.setattr(TpuCompiler, "compile", StableHloCompiler.compile)


@pytest.fixture(scope="session", autouse=True)
def skip_where_libtpu_does_not_exist():
    if reason := why_not_installable(TARGET, TARGET.build_needs):
        pytest.skip(f"the tpu target {reason}")


@pytest.fixture(scope="module", autouse=True)
def builds_start_without_libtpu():
    """Most tests stop before libtpu compiles, or put something in its place."""
    with pytest.MonkeyPatch.context() as patch:
        require_only_jax(patch)
        yield


@pytest.fixture(scope="session")
def tpu_package(store, checkpoint):
    """Like `package`, with the target's options. Without libtpu, it holds no executables."""

    def get(name, weights="f32", **options):
        route = "tpu" if HAS_LIBTPU else "stablehlo"
        path = store / ("-".join(map(str, [name, weights, route, *options.values()])) + ".pkg")
        if path.exists():
            return path
        options = ONE_BUCKET | options
        with pytest.MonkeyPatch.context() as patch:
            if not HAS_LIBTPU:
                leave_out_executables(patch)
            build(
                checkpoint(name), target="tpu", weights=weights, output=path, target_options=options
            )
        assert not refused_buckets(Package.open(path))
        return path

    return get


@pytest.fixture(scope="session")
def v5e_package(tpu_package):
    return tpu_package("qwen2", token_buckets="16,512")


@pytest.fixture(scope="session")
def sharded_v6e_package(tpu_package):
    return tpu_package("qwen3", "int8", topology="v6e:2x2", tensor_parallel_size=4)


@pytest.fixture
def check_route_only(monkeypatch):
    leave_out_executables(monkeypatch)


@pytest.fixture
def wide_heads(monkeypatch):
    """The name of a case of attention with three KV heads, of a width that is padded to 256."""
    monkeypatch.setitem(CASES, "heads of 256", partial(_paged_attention, sizes=(6, 3, 200)))
    return "heads of 256"


@pytest.fixture
def experts_of_whole_lanes(monkeypatch):
    """The name of a case that the kernel takes. Its sizes leave part of a tile in f32."""

    def make(case):
        x, logits = case.floats("x", 640), case.floats("logits", 5)
        routing = {"x": x, "ids": case.graph.add_op("top_k", 3, x=logits, run=5, count=3)}
        routing |= {"shares": case.floats("shares", 3), "experts": 5}
        weights = {"up": case.matrix(5 * 1280, 640), "up_bias": case.weight(5 * 1280)}
        weights |= {"down": case.matrix(5 * 640, 640), "down_bias": case.weight(5 * 640)}
        form = {"kind": "silu", "form": "gated", "limit": 1.5, "offset": 1.0}
        return [case.graph.add_op("routed_experts", 640, **routing, **weights, **form)]

    monkeypatch.setitem(CASES, "experts of whole lanes", make)
    return "experts of whole lanes"


@pytest.fixture
def check_cases(tmp_path):
    def check(names, weights, **options):
        path, options = tmp_path / "cases.pkg", ONE_BUCKET | options
        cases = CompiledCases(names, path, target="tpu", weights=weights, target_options=options)
        assert not refused_buckets(cases.package)
        (variant,) = cases.variants
        for name in names:
            cases.check(name, variant)
        return cases.package

    return check
