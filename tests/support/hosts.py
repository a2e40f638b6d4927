"""What pip would install on other hosts. Its --platform leaves markers to the host it runs on."""

import tomllib
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


class Host(NamedTuple):
    system: str
    machine: str
    wheel_tags: list[str]  # on the oldest system that the README names


def _manylinux(machine):
    return [f"manylinux2014_{machine}", *(f"manylinux_2_{n}_{machine}" for n in range(17, 36))]


HOSTS = {
    "linux-x86_64": Host("Linux", "x86_64", _manylinux("x86_64")),
    "linux-aarch64": Host("Linux", "aarch64", _manylinux("aarch64")),
    "macos-arm64": Host("Darwin", "arm64", ["macosx_14_0_arm64"]),
}


def project(folder=ROOT):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


def every_requirement():
    """Those of each extra, of the example plugins, and of the clients that the tests run."""
    lines = project()["dependencies"]
    for extra in project()["optional-dependencies"].values():
        lines += extra
    for plugin in ROOT.glob("examples/plugins/*/pyproject.toml"):
        lines += project(plugin.parent)["dependencies"]
    lines += (ROOT / "tests/runtime/server/clients.txt").read_text().splitlines()
    return sorted({line for line in lines if not line.startswith(("#", "aotpack"))})


def requirements_on(host, lines):
    environment = {
        "sys_platform": host.system.lower(),
        "platform_system": host.system,
        "platform_machine": host.machine,
    }
    return [r for r in map(Requirement, lines) if not r.marker or r.marker.evaluate(environment)]
