"""The project as a user installs it, outside the checkout."""

import json
import platform
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from support.hosts import HOSTS, every_requirement, project, requirements_on
from support.server import serving

ROOT = Path(__file__).parents[1]
SOURCE_FOLDERS = ("builder", "cli", "runtime", "targets")


def run(*command, cwd=None):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def install(folder, requirement):
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin" / "pip", "install", requirement)
    return folder / "bin" / "aotpack"


def serves(command, package):
    with serving(package, command=[command]) as server:
        reply = server.client.completions.create(model=server.model, prompt="a", max_tokens=2)
    return reply.usage.completion_tokens > 0


def installed_closure(lines, extras=()):
    """The distributions here that these requirements bring, with repeats."""
    for requirement in map(Requirement, lines):
        marker = requirement.marker
        if not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield (found := distribution(requirement.name))
            yield from installed_closure(found.requires or (), requirement.extras)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Of the working tree. It is built in a copy, since setuptools leaves folders behind."""
    folder = tmp_path_factory.mktemp("wheel")
    for name in SOURCE_FOLDERS:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    run(sys.executable, "-c", "import setuptools.build_meta as b; b.build_wheel('.')", cwd=folder)
    return next(folder.glob("*.whl"))


def test_the_wheel_has_every_source_file(wheel):
    tracked = run("git", "ls-files", *SOURCE_FOLDERS, cwd=ROOT).split()
    with zipfile.ZipFile(wheel) as archive:
        packed = {name.removeprefix("aotpack/") for name in archive.namelist()}
    assert not {name for name in tracked if (ROOT / name).exists()} - packed


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the fixture holds x86 code"
)
def test_the_wheel_runs_with_only_its_declared_dependencies(wheel, tmp_path, monkeypatch):
    """They are linked from this environment, so that nothing is downloaded."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    python, aotpack = tmp_path / "bin" / "python", tmp_path / "bin" / "aotpack"
    (site,) = tmp_path.glob("lib/python*/site-packages")
    for found in {
        each.name: each for each in installed_closure(project()["dependencies"])
    }.values():
        for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(found.locate_file(name))
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-index", wheel)
    assert not [name for name in ("torch", "transformers", "ziglang") if (site / name).exists()]

    package = ROOT / "tests" / "fixtures" / "format-1.pkg"
    expected = json.loads(package.with_suffix(".json").read_text())
    with serving(package, "--device", "portable", command=[aotpack]) as server:

        def chat(**fields):
            body = {"messages": expected["messages"], "temperature": 0, "max_tokens": 4} | fields
            return server.http.post("/v1/chat/completions", json=body).json()["choices"][0]

        assert chat(return_token_ids=True)["token_ids"] == expected["token_ids"]
        assert chat(structured_outputs={"choice": ["a"]})["message"]["content"] == "a"
        assert all(server.http.get(path).is_success for path in ("/", "/metrics"))
    assert "recorded logits" in run(aotpack, "verify", package)
    refusal = subprocess.run([aotpack, "build", "a"], capture_output=True, text=True)
    assert refusal.returncode == 1 and 'pip install ".[build]"' in refusal.stderr


@pytest.mark.slow
def test_a_wheel_runs_without_torch_and_builds_with_its_extra(checkpoint, tiny_package, tmp_path):
    run("git", "clone", ROOT, tmp_path / "clone")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, tmp_path / "clone")
    (wheel,), environment = tmp_path.glob("*.whl"), tmp_path / "environment"
    aotpack = install(environment, wheel)
    assert "torch" not in run(environment / "bin" / "pip", "freeze").replace(str(tmp_path), "")
    assert sum(file.lstat().st_size for file in environment.rglob("*")) < 250e6
    assert json.loads(run(aotpack, "generate", tiny_package, "a", "--json", "--max-tokens=2"))[
        "token_ids"
    ]
    assert serves(aotpack, tiny_package)
    refusal = subprocess.run([aotpack, "build", "a"], capture_output=True, text=True)
    assert refusal.returncode == 1 and 'pip install ".[build]"' in refusal.stderr

    run(environment / "bin" / "pip", "install", f"{wheel}[build]")
    run(aotpack, "build", checkpoint("qwen3"), cwd=tmp_path)
    assert serves(aotpack, tmp_path / "artifacts" / "qwen3-cpu.pkg")


@pytest.mark.slow
def test_a_git_url_builds_and_serves(checkpoint, tmp_path):
    url = ROOT.as_uri().replace("file://", "git+file://localhost")  # an older pip wants a host
    aotpack = install(tmp_path / "environment", f"aotpack[build] @ {url}")
    run(aotpack, "build", checkpoint("qwen3_vl"), cwd=tmp_path)
    assert serves(aotpack, tmp_path / "artifacts" / "qwen3_vl-cpu.pkg")


def has_a_wheel(requirement, host, folder):
    """Asked for a version that cannot exist, pip logs those that do, and downloads nothing."""
    flags = ["-vv", "--only-binary=:all:", *(f"--platform={tag}" for tag in host.wheel_tags)]
    command = [sys.executable, "-m", "pip", "download", *flags, f"{requirement.name}<0"]
    log = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout
    return any(requirement.specifier.filter(re.findall(r"Found link .*, version: (\S+)", log)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["macos-arm64", "linux-aarch64"])
def test_the_index_has_a_wheel_of_each_requirement(name, tmp_path):
    wanted = requirements_on(HOSTS[name], every_requirement())
    assert not [str(each) for each in wanted if not has_a_wheel(each, HOSTS[name], tmp_path)]
