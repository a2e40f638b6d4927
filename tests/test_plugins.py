"""Plugins are installed into a folder that is on the path only for a test."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from aotpack.builder import UnsupportedModelError, build
from aotpack.builder.conformance.model_checks import check_model
from aotpack.builder.conformance.op_cases import CASES
from aotpack.builder.conformance.op_checks import CompiledCases
from aotpack.cli.main import main
from aotpack.runtime.errors import PluginError
from aotpack.runtime.package import Package
from aotpack.runtime.targets import find_target, require_modules
from aotpack.targets.cpu.build.lowerings import LOWERINGS

EXAMPLE = Path(__file__).parents[1] / "examples" / "plugins" / "vision_ops"


def aotpack(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def example_site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(EXAMPLE, folder / "source")  # pip builds inside the source
    flags = ["--quiet", "--no-deps", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, source], check=True)
    return folder / "site"


def test_the_example_passes_the_op_cases(example_site, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(example_site)
    compiled = CompiledCases(list(CASES), tmp_path / "cases.pkg", target="cpu", weights="f32")
    for case in CASES:
        compiled.check(case, compiled.variants[0])


def test_the_example_builds_a_model_that_runs_without_it(
    example_site, checkpoint, tmp_path, monkeypatch
):
    source = checkpoint("qwen2_5_vl")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(example_site)
        for op in ("mm_encoder_attention", "apply_rotary_emb"):
            patch.setitem(LOWERINGS, op, None)  # so that the target's own cannot have been used
        path = build(source, output=tmp_path / "out.pkg")
    printed = " ".join(aotpack("inspect", path).stdout.split())
    assert "Ops, plugin vision_ops apply_rotary_emb, mm_encoder_attention, patch_conv" in printed
    check_model(path, source)


@pytest.fixture
def broken_plugins(tmp_path, monkeypatch):
    (info := tmp_path / "broken-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[aotpack.targets]\ncrashing = crashing_plugin:TARGET\nfuture = odd_plugin:TARGET\n"
        "stalled = odd_plugin:STALLED\nzealous = odd_plugin:ZEALOUS\n"
        "renamed = aotpack.targets.cpu:TARGET\n"
        "[aotpack.ops]\ncrashing_ops = crashing_plugin:OPS\nmisspelt = odd_plugin:OPS\n"
    )
    (tmp_path / "crashing_plugin.py").write_text("raise OSError('no driver')")
    (tmp_path / "odd_plugin.py").write_text(
        "import dataclasses\n"
        "from aotpack.runtime.targets import OpOverrides, TargetOption, find_target\n"
        "def like_cpu(**fields): return dataclasses.replace(find_target('cpu'), **fields)\n"
        "class Executor:\n"
        "    def find_device(): raise OSError('no answer')\n"
        "STALLED = like_cpu(name='stalled', executor='odd_plugin:Executor')\n"
        "TAKEN = [TargetOption(name=n, help='', default=0) for n in ('weights', 'platform')]\n"
        "ZEALOUS = like_cpu(\n"
        "    name='zealous', options=TAKEN, run_needs=('vendor.driver',), requirement='vendor'\n"
        ")\n"
        "TARGET = like_cpu(protocol=2)\n"
        "OPS = OpOverrides(protocol=1, target='cpu', lowerings='odd_plugin:LOWERINGS')\n"
        "LOWERINGS = {'liner': print}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


def test_broken_plugins_are_reported_and_the_rest_are_listed(broken_plugins):
    printed = aotpack("targets").stdout
    for fact in ("no driver", "speaks protocol 2", "is named 'cpu'", "no op 'liner'"):
        assert fact in printed
    for fact in ("patch_conv (decomposed)", "no answer", "no: install vendor"):
        assert fact in printed
    assert "yes, on cpu" in printed and "f32, bf16, int8" in printed


def test_a_broken_plugin_fails_only_a_build_for_it(broken_plugins, checkpoint, tmp_path):
    arguments = ["build", checkpoint("qwen3"), "--no-verify", "-o", tmp_path / "out.pkg"]
    arguments += ["--weights", "f32", "--platform", "host"]  # which a plugin declares as well
    failed, built = aotpack(*arguments, "--target", "crashing"), aotpack(*arguments)
    assert failed.exit_code == 1 and "plugin crashing is broken" in failed.stderr
    assert built.exit_code == 0 and "plugin crashing_ops is broken" in built.stderr


def test_a_missing_module_is_named_even_if_its_package_is_missing_too():
    with pytest.raises(PluginError, match=r"cpu target needs vendor\.driver"):
        require_modules(find_target("cpu"), ("vendor.driver",))


def test_an_op_with_no_lowering_is_decomposed_or_named(checkpoint, tmp_path, monkeypatch):
    monkeypatch.delitem(LOWERINGS, "gated_activation")
    path = build(checkpoint("qwen3"), weights="f32", output=tmp_path / "out.pkg")
    assert Package.open(path).manifest["ops"]["gated_activation"] == "decomposed"
    monkeypatch.delitem(LOWERINGS, "rms_norm")
    monkeypatch.delitem(LOWERINGS, "reduce_runs")
    with pytest.raises(
        UnsupportedModelError, match="cpu target has no lowering for the op rms_norm"
    ):
        build(checkpoint("qwen3"), output=tmp_path / "out.pkg")
