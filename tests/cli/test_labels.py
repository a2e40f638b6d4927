"""Each figure that a command prints names what it was measured on."""

import pkgutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from aotpack.builder import Progress
from aotpack.builder.lowering.backend import Backend
from aotpack.builder.verify.check import checked
from aotpack.cli.main import main
from aotpack.cli.report import verification_rows
from aotpack.runtime.package import Package
from aotpack.runtime.targets import executor_class, find_target
from support.packages import altered

OLD_PACKAGE = Path(__file__).parents[1] / "fixtures" / "format-1.pkg"
LOSSES = ("KL divergence", "Top-1 agreement", "After an image")
CHECK_ROUTE = "the host's CPU (check route)"


def printed(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    rows = (line.strip().partition("  ") for line in result.stdout.splitlines())
    return {name: text.strip() for name, _, text in rows}


def rows_for(variant):
    record = Package.open(OLD_PACKAGE).manifest["verification"]
    record |= {"measured_on": variant.name, "variants": [checked(variant, 0.001, 0.02)]}
    return dict(verification_rows(record))


@pytest.mark.parametrize(("target", "name"), [("cuda", "cuda"), ("xpu", "gpu")])
def test_a_package_verified_by_its_check_route_says_so(target, name, package):
    if executor_class(find_target(target)).find_device():
        pytest.skip("this host verifies on its GPU")
    rows = printed("inspect", package("qwen3", "int8", target))
    assert rows["KL divergence"].endswith(f", on {CHECK_ROUTE}, by proxy for {name}")
    assert rows[f"Variant {name}"].startswith(f"by proxy on {CHECK_ROUTE}, compilation error")


@pytest.mark.parametrize(("target", "words"), [("cuda", "an NVIDIA GPU"), ("xpu", "an Intel GPU")])
def test_a_package_verified_on_a_gpu_says_so(target, words, package, monkeypatch):
    built = Package.open(package("qwen3", "int8", target))
    monkeypatch.setattr(executor_class(find_target(target)), "find_device", lambda: "some gpu")
    monkeypatch.setattr("aotpack.targets.xpu.build.compiler.gpu_refusal", lambda *_: None)
    (variant,) = Backend(target, "int8", {}, Progress()).compiler.variants(built)
    rows = rows_for(variant)
    assert all(rows[loss].endswith(f", on {words}") for loss in LOSSES)
    assert rows[f"Variant {variant.name}"].startswith(f"executed on {words}, ")


@pytest.mark.parametrize(
    ("chips", "words"), [([], f"{CHECK_ROUTE}, by proxy for v5e:1x1"), (["v5e"], "a TPU v5 lite")]
)
def test_a_tpu_is_named_only_where_there_is_one(chips, words, monkeypatch):
    pytest.importorskip("jax")
    target = find_target("tpu")
    options = {option.name: option.default for option in target.options}
    monkeypatch.setattr("aotpack.targets.tpu.run.chips.attached_chips", lambda: chips)
    (variant,) = pkgutil.resolve_name(target.compiler)("int8", options, {}).variants(None)
    assert rows_for(variant)["KL divergence"] == f"0.0072, on {words}"


def test_a_record_of_the_earlier_release_does_not_credit_a_proxys_figures_to_the_device(tmp_path):
    def as_cross_build(manifest):
        record = manifest["verification"]
        record["measured_on"] = "dotprod"
        record["variants"][0] |= {"name": "dotprod", "status": "by proxy"}

    assert printed("inspect", OLD_PACKAGE)["KL divergence"] == "0.0072, on avx512vnni"
    rows = printed("inspect", altered(OLD_PACKAGE, tmp_path / "a.pkg", as_cross_build))
    assert all(rows[loss].endswith(", on the host's CPU, by proxy for dotprod") for loss in LOSSES)
    assert rows["Variant dotprod"].startswith("by proxy on the host's CPU, ")


@pytest.mark.slow
def test_verifying_calibrated_weights_again_keeps_no_label_of_the_builds(
    package, checkpoint, tmp_path
):
    def as_built_elsewhere(manifest):
        manifest["verification"]["variants"][0]["ran_on"] = "another host"

    path = altered(package("qwen2_5_vl", "int4", "cuda"), tmp_path / "a.pkg", as_built_elsewhere)
    assert "another host" in printed("inspect", path)["its tower alone"]
    rows = printed("verify", path, "--model", checkpoint("qwen2_5_vl"))
    assert "another host" not in str(rows) and "its tower alone" not in rows
