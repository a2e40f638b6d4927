"""Cross-builds, and the kernels on CPUs that only qemu has here."""

import numpy as np
import pytest
from click.testing import CliRunner

from aotpack.builder import build
from aotpack.builder.conformance.model_checks import five_ways, prompts_for
from aotpack.builder.conformance.op_cases import CASES, OPTIONAL_CASES
from aotpack.builder.conformance.op_checks import CompiledCases
from aotpack.builder.conformance.recurrent_cases import RECURRENT_CASES
from aotpack.cli.main import main
from aotpack.runtime import LLM, OptionError, PackageError
from aotpack.runtime.package import Package
from aotpack.runtime.replay import replay
from aotpack.targets.cpu.build.toolchain import PLATFORMS
from support.emulation import emulating
from support.instruction_sets import is_x86

pytestmark = pytest.mark.skipif(not is_x86(), reason="it cross-builds from x86")
ARM_CORES = {"max": "i8mm", "neoverse-n1": "dotprod", "cortex-a72": "neon"}
ARM = {"platform": "linux-aarch64"}


@pytest.fixture(scope="module")
def arm_package(checkpoint, tmp_path_factory):
    path = tmp_path_factory.mktemp("arm") / "arm.pkg"
    return build(checkpoint("qwen3"), output=path, target_options=ARM)


@pytest.mark.parametrize(
    ("weights", "cases"),
    [
        ("int8", [*CASES, *RECURRENT_CASES, "functions", "runs"]),
        ("int4", [*CASES, *RECURRENT_CASES]),
        *(
            pytest.param(name, [*CASES, *OPTIONAL_CASES], marks=pytest.mark.slow)
            for name in ("f32", "bf16", "int8", "int4")
        ),
    ],
)
def test_each_arm_variant_equals_the_ops_references(weights, cases, tmp_path):
    compiled = CompiledCases(
        cases, tmp_path / "cases.pkg", target="cpu", weights=weights, target_options=ARM
    )
    variants = {variant.name: variant for variant in compiled.variants}
    for core, name in ARM_CORES.items():
        with emulating("linux-aarch64", core):
            for case in cases:
                compiled.check(case, variants[name])


@pytest.mark.parametrize(("core", "variant"), ARM_CORES.items())
def test_an_arm_core_takes_its_variant_and_gives_the_recorded_logits(core, variant, arm_package):
    with emulating("linux-aarch64", core):
        assert replay(Package.open(arm_package), None).startswith(f"{variant} is ")


@pytest.mark.slow
@pytest.mark.parametrize("core", ARM_CORES)
def test_on_arm_too_logits_are_identical_in_every_way(core, arm_package):
    with emulating("linux-aarch64", core):
        results = five_ways(arm_package, prompts_for(arm_package), None)
    assert all(outputs == results["alone"] for outputs in results.values())


@pytest.mark.parametrize(("cpu", "variant"), [("Haswell", "avx2"), ("Nehalem", "portable")])
def test_an_older_x86_takes_its_variant_and_computes_the_same(cpu, variant, tiny_package):
    ids = list(range(40))
    with LLM(tiny_package, device=variant) as llm:
        expected = llm.logits(ids)
    with emulating("linux-x86_64", cpu), LLM(tiny_package, max_model_len=64) as llm:
        assert llm.device == variant
        # The C library chooses its sine and cosine by the CPU, and they differ in the last bit.
        np.testing.assert_allclose(llm.logits(ids), expected, atol=1e-3 * expected.std())


def test_a_cross_build_is_verified_by_its_twin_and_never_falls_back_to_it(arm_package):
    package = Package.open(arm_package)
    records = package.manifest["verification"]["variants"]
    assert {v["name"]: v["status"] for v in records} == dict.fromkeys(
        ARM_CORES.values(), "by proxy"
    )
    printed = CliRunner().invoke(main, ["inspect", str(arm_package)]).stdout
    assert "on the host's CPU (twin), by proxy for i8mm" in printed
    assert replay(package, "twin").startswith("twin is ")
    with pytest.raises(PackageError, match=r"linux-aarch64.*--platform linux-x86_64"):
        LLM(arm_package)


@pytest.mark.slow
def test_several_platforms_share_one_copy_of_the_weights(checkpoint, tiny_package, tmp_path):
    path, flags = tmp_path / "all.pkg", [f"--platform={name}" for name in PLATFORMS]
    result = CliRunner().invoke(main, ["build", str(checkpoint("qwen3")), "-o", str(path), *flags])
    assert result.exit_code == 0, result.output
    package, alone = Package.open(path), Package.open(tiny_package)
    assert package.view("cpu/weights.bin") == alone.view("cpu/weights.bin")
    assert bytes(package.view("cpu/macos-arm64/apple.so")[:4]) == b"\xcf\xfa\xed\xfe"  # Mach-O
    statuses = {v["name"]: v["status"] for v in package.manifest["verification"]["variants"]}
    assert (statuses["portable"], statuses["apple"]) == ("executed", "by proxy")
    with emulating("linux-aarch64", "neoverse-n1"):
        assert replay(package, None).startswith("dotprod is ")


def test_a_host_that_no_build_can_serve_is_told_so(tiny_package, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "armv7l")
    with pytest.raises(PackageError, match=f"linux-armv7l.*runs only on {', '.join(PLATFORMS)}"):
        LLM(tiny_package)


def test_an_unknown_platform_is_named(checkpoint, tmp_path):
    with pytest.raises(OptionError, match="--platform linux-riscv is not among: linux-x86_64"):
        build(
            checkpoint("qwen3"), output=tmp_path / "x", target_options={"platform": "linux-riscv"}
        )
