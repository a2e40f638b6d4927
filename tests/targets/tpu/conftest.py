"""libtpu takes seconds for each bucket, so these tests build few, and skip it where they can."""

import pytest

from aotpack.builder import build
from aotpack.builder.conformance.op_checks import CompiledCases
from aotpack.runtime.targets import why_not_installable
from aotpack.targets.tpu import TARGET
from aotpack.targets.tpu.build.compiler import TpuCompiler
from aotpack.targets.tpu.build.stablehlo import StableHloCompiler

ONE_BUCKET = {"token_buckets": "512", "encoder_buckets": "256"}


@pytest.fixture(scope="session", autouse=True)
def skip_where_libtpu_does_not_exist():
    """Where it does exist, these tests fail for want of it."""
    if reason := why_not_installable(TARGET, TARGET.build_needs):
        pytest.skip(f"the tpu target {reason}")


@pytest.fixture(scope="session")
def tpu_package(store, checkpoint):
    """Like `package`, with the target's options."""

    def get(name, weights="f32", **options):
        path = store / ("-".join(map(str, [name, weights, "tpu", *options.values()])) + ".pkg")
        if not path.exists():
            options = ONE_BUCKET | options
            build(
                checkpoint(name), target="tpu", weights=weights, output=path, target_options=options
            )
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
    monkeypatch.setattr(TpuCompiler, "compile", StableHloCompiler.compile)


@pytest.fixture
def check_cases(tmp_path):
    def check(names, weights, **options):
        path, options = tmp_path / "cases.pkg", ONE_BUCKET | options
        cases = CompiledCases(names, path, target="tpu", weights=weights, target_options=options)
        (variant,) = cases.variants
        for name in names:
            cases.check(name, variant)

    return check
