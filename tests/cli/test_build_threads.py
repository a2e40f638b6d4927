"""A build's threads sleep between ops."""

import os
import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads what GNU OpenMP prints")
@pytest.mark.parametrize(("given", "spins"), [({}, False), ({"OMP_WAIT_POLICY": "ACTIVE"}, True)])
def test_openmp_spins_only_if_the_user_asks(given, spins, tmp_path):
    inherited = {name: x for name, x in os.environ.items() if name != "OMP_WAIT_POLICY"}
    result = subprocess.run(
        [sys.executable, "-c", "from aotpack.cli.main import main; main()", "build", str(tmp_path)],
        env=inherited | given | {"OMP_DISPLAY_ENV": "VERBOSE"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    counts = [line for line in result.stderr.splitlines() if "GOMP_SPINCOUNT" in line]
    assert {not line.endswith("'0'") for line in counts} == {spins}
