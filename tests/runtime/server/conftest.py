import pytest

from aotpack.runtime import LLM
from support import puppet
from support.server import serving


@pytest.fixture(scope="package")
def server(tiny_package):
    with serving(tiny_package, "--threads", 1, command=puppet.command()) as server:
        yield server


@pytest.fixture(scope="module")
def json_server(tiny_package):
    """A puppet whose template knows <think>, and calls in JSON."""
    with serving(tiny_package, "--threads", 1, command=puppet.command("json")) as server:
        yield server


@pytest.fixture(scope="package")
def llm(tiny_package):
    with LLM(tiny_package, threads=1) as llm:
        yield llm
