"""What each host installs, and what a user is told to install. Nothing is installed here."""

import os
import platform
import re
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner
from packaging.requirements import Requirement

from aotpack.cli.targets import targets
from aotpack.runtime.errors import PluginError
from aotpack.runtime.targets import find_target, how_to_install, require_modules
from support.hosts import HOSTS, ROOT, project, requirements_on

# Stands for python, pip, aotpack and pytest, and logs how make calls them.
RECORDER = """#!/bin/sh
echo "$(basename "$0") $*" >> calls
case "$1" in
-m) mkdir -p "$3/bin"; for tool in pip aotpack pytest; do cp "$0" "$3/bin/$tool"; done ;;
build) mkdir -p artifacts; touch "artifacts/$(basename "$2")-cpu.pkg" ;;
esac
"""
STEPS = r"-m venv|\.\[\w+\]|aotpack \w+|^pytest"


@pytest.mark.parametrize(
    ("host", "extra", "names"),
    [
        ("linux-x86_64", "tpu", {"jax", "libtpu"}),
        ("linux-aarch64", "tpu", {"jax"}),
        ("macos-arm64", "tpu", {"jax"}),
        ("linux-x86_64", "cuda", {"onnx", "onnxruntime-gpu"}),
        ("linux-aarch64", "cuda", {"onnx", "onnxruntime-gpu"}),
        ("macos-arm64", "cuda", {"onnx", "onnxruntime"}),
    ],
)
def test_an_extra_asks_only_for_what_exists_on_the_host(host, extra, names):
    wanted = requirements_on(HOSTS[host], project()["optional-dependencies"][extra])
    assert {requirement.name for requirement in wanted} == names


def test_the_tests_install_the_pins_of_every_target_but_libtpu():
    def pins(extra):
        found = set()
        for each in map(Requirement, project()["optional-dependencies"][extra]):
            if each.name == "aotpack":
                found.update(*map(pins, each.extras))
            else:
                found.add((each.name, each.specifier))
        return found

    assert [name for name, _ in pins("all") - pins("dev")] == ["libtpu"]


@pytest.mark.parametrize(
    ("host", "advice"),
    [
        ("linux-x86_64", 'run pip install ".[tpu]" in a clone of aotpack'),
        ("linux-aarch64", "exists only for Linux x86_64, and this is Linux aarch64"),
        ("macos-arm64", "exists only for Linux x86_64, and this is Darwin arm64"),
    ],
)
def test_a_user_without_libtpu_is_told_what_is_true_on_that_host(host, advice, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: HOSTS[host].system)
    monkeypatch.setattr(platform, "machine", lambda: HOSTS[host].machine)
    monkeypatch.setitem(sys.modules, "libtpu", None)
    monkeypatch.setattr(sys.modules[targets.callback.__module__], "target_names", lambda: ["tpu"])
    tpu = find_target("tpu")
    with pytest.raises(PluginError, match=f"needs libtpu.*{re.escape(advice)}$"):
        require_modules(tpu, tpu.build_needs)
    listed = " ".join(CliRunner().invoke(targets).stdout.split())
    assert f"{advice} runs here" in listed and "runs here no" not in listed


def test_our_extras_are_joined_in_one_command_and_a_plugins_requirement_is_kept():
    advice = how_to_install("aotpack[build]", "vendor[gpu]", "aotpack[xpu]", "aotpack[build]")
    assert advice == 'run pip install ".[build,xpu]" in a clone of aotpack and install vendor[gpu]'


def lines_matching(pattern, *globs):
    return [
        f"{path.relative_to(ROOT)}: {line.strip()}"
        for glob in globs
        for path in ROOT.glob(glob)
        for line in path.read_text().splitlines()
        if re.search(pattern, line)
    ]


def test_no_page_sends_a_user_to_pypi_for_aotpack():
    by_name = r"""install( +-\S+)* +["'`]?aotpack(?![\w/-])|aotpack\["""
    # A plugin depends on aotpack, so pip looks for it unless the same command gives the clone.
    plugin_alone = r"install( +-\S+)* +\S*examples/plugins"
    pages = ("README.md", "docs/*.md", "examples/**/*.md", "examples/**/Dockerfile")
    assert not lines_matching(f"{by_name}|{plugin_alone}", *pages)


def test_no_message_sends_a_user_to_pypi_for_aotpack():
    """A string that is only the requirement is for `how_to_install`."""
    folders = ("benchmarks", "builder", "cli", "examples", "runtime", "targets")
    in_a_sentence = r"""install ["'`]?aotpack|(?<!")aotpack\[|aotpack\[[\w,]+\](?!")"""
    assert not lines_matching(in_a_sentence, *(f"{folder}/**/*.py" for folder in folders))


@pytest.fixture
def make(tmp_path):
    """make(goal) is the steps that the Makefile takes for it."""
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (python := tmp_path / "python").write_text(RECORDER)
    python.chmod(0o755)

    def run(goal):
        (calls := tmp_path / "calls").write_text("")
        environment = {"PATH": os.environ["PATH"]}  # not the variables of a make that runs us
        subprocess.run(
            ["make", goal, f"PYTHON={python}"], cwd=tmp_path, env=environment, check=True
        )
        return re.findall(STEPS, calls.read_text(), re.MULTILINE)

    return run


def test_the_demo_installs_only_the_builder_and_the_tests_add_the_rest(make):
    assert make("demo") == ["-m venv", ".[build]", "aotpack build", "aotpack generate"]
    assert make("test") == [".[dev]", "pytest"]
    assert make("demo") == ["aotpack generate"]


def test_the_demo_after_the_tests_installs_nothing(make):
    assert make("test") == ["-m venv", ".[dev]", "pytest"]
    assert make("demo") == ["aotpack build", "aotpack generate"]
    assert make("test") == ["pytest"]
