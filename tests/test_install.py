"""The project as a user installs it, outside the checkout."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.hosts import HOSTS, every_requirement, requirements_on
from support.server import serving

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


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


@pytest.mark.parametrize("name", ["macos-arm64", "linux-aarch64"])
def test_the_index_has_a_wheel_of_each_requirement(name, tmp_path):
    wanted = requirements_on(HOSTS[name], every_requirement())
    assert not [str(each) for each in wanted if not has_a_wheel(each, HOSTS[name], tmp_path)]
