"""Every variant that this machine can run, against each op's reference."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from aotpack.builder.conformance.attention_cases import BIASED_ATTENTION_CASES, TWO_WAY_CASES
from aotpack.builder.conformance.op_case import CACHE_TOKENS
from aotpack.builder.conformance.op_cases import CASES, OPTIONAL_CASES, make_case
from aotpack.builder.conformance.op_checks import CompiledCases, reference_steps
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.targets import open_executor
from aotpack.targets.cpu.build import toolchain
from aotpack.targets.cpu.build.compiler import CpuCompiler
from support.instruction_sets import with_emulated_avx512

# The others are the same in every weight format, and their own files compile them once.
KERNEL_CASES = [*CASES, *BIASED_ATTENTION_CASES, *TWO_WAY_CASES, "gated_experts", "ungated_experts"]


@pytest.fixture(scope="module", params=["f32", "bf16", "int8", "int4"])
def compiled(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("ops") / "cases.pkg"
    with with_emulated_avx512():
        return CompiledCases(KERNEL_CASES, path, target="cpu", weights=request.param)


@pytest.mark.parametrize("case", KERNEL_CASES)
def test_each_variant_equals_the_reference(compiled, case):
    assert "portable" in [variant.name for variant in compiled.variants]
    for variant in compiled.variants:
        compiled.check(case, variant)


@pytest.mark.parametrize("case", ["products", "norms", "experts", "gated_experts"])
def test_a_row_depends_on_neither_its_neighbours_nor_the_threads(compiled, case):
    inputs = {name: x.numpy() for name, x in make_case(case, "f32").draw(205).items()}
    for variant in compiled.variants:
        many, one = (executor_of(compiled, variant, threads) for threads in (5, 1))
        together = many.run(case, inputs)
        for rows in (slice(0, 1), slice(97, 100), slice(190, 205)):
            apart = one.run(case, {name: x[rows] for name, x in inputs.items()})
            assert all(np.array_equal(a[rows], b) for a, b in zip(together, apart, strict=True))
        many.close(), one.close()


def test_a_nan_reaches_its_own_row_and_no_other(compiled):
    inputs = {name: x.numpy() for name, x in make_case("experts", "f32").draw(9).items()}
    inputs["x"][2, 5] = inputs["router_logits"][6] = np.nan
    for variant in compiled.variants:
        executor = executor_of(compiled, variant)
        for result in executor.run("experts", inputs):
            assert np.flatnonzero(np.isnan(result).any(axis=1)).tolist() == [2, 6]
        executor.close()


@pytest.mark.parametrize("case", ["grouped_attention", "chunks_and_slopes", "two_way_attention"])
def test_what_is_left_in_the_cache_never_leaks(compiled, case):
    for variant in compiled.variants:
        executor = executor_of(compiled, variant)
        executor._cache[:] = 0xFF  # a NaN of any width
        for inputs, _ in reference_steps(make_case(case, "f32"), executor.block_size):
            assert np.isfinite(executor.run(case, inputs)).all()
        executor.close()


def executor_of(compiled, variant, threads=2):
    options = EngineOptions(device=variant.device, threads=threads).for_executor()
    executor = open_executor(compiled.package, options)
    executor.allocate_cache(CACHE_TOKENS // executor.block_size)
    return executor


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["f32", "bf16", "int8", "int4"])
def test_no_kernel_strays_under_address_sanitizer(weights, tmp_path, monkeypatch):
    runtime = sanitizer_runtime()
    monkeypatch.setattr(toolchain, "_FLAGS", (*toolchain._FLAGS, "-O1", "-fsanitize=address"))
    # This process lacks the sanitizer's runtime, so it must not load the libraries.
    monkeypatch.setattr(CpuCompiler, "variants", lambda *_: [])
    cases = [*CASES, *OPTIONAL_CASES]
    with with_emulated_avx512():
        CompiledCases(cases, tmp_path / "cases.pkg", target="cpu", weights=weights)
    for case in cases:
        for step, (inputs, _) in enumerate(reference_steps(make_case(case, weights), 16)):
            np.savez(tmp_path / f"{case}.{step}.npz", **inputs)
    # Indices that are computed may be anything.
    for case in ("experts", "runs"):
        inputs = make_case(case, weights).draw(32)
        nans = {name: x * np.nan if x.is_floating_point() else x for name, x in inputs.items()}
        np.savez(tmp_path / f"{case}.nan.npz", **nans)

    def run(*flags):
        command = [sys.executable, Path(__file__).with_name("sanitized_run.py"), tmp_path, *flags]
        environment = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    result = run()
    assert result.returncode == 0, result.stderr[-3000:]
    assert "portable" in result.stdout.split()
    assert "heap-buffer-overflow" in run("--short-workspace").stderr


def sanitizer_runtime():
    """zig can instrument code, but ships no runtime for it."""
    try:
        found = subprocess.run(
            ["gcc", "-print-file-name=libasan.so"], capture_output=True, text=True
        )
    except FileNotFoundError:
        pytest.skip("needs gcc, for its AddressSanitizer runtime")
    if not Path(found.stdout.strip()).is_absolute():
        pytest.skip("this gcc has no AddressSanitizer runtime")
    return found.stdout.strip()
