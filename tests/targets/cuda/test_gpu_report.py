"""`make test-gpu`, with tiny models on the check route."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from aotpack.builder import build
from aotpack.runtime.package import Package
from support import full_size

ROOT = Path(__file__).parents[3]


@pytest.mark.slow
def test_a_rehearsal_writes_every_part_of_the_report_and_claims_no_gpu(store, tmp_path):
    path = tmp_path / "report.md"
    command = [sys.executable, "benchmarks/gpu.py", "--check-route", "--rounds=1", "--report", path]
    settings = {"PYTHONPATH": "tests", "HF_HUB_OFFLINE": "1", "AOTPACK_TEST_STORE": str(store)}
    subprocess.run(command, cwd=ROOT, env=os.environ | settings, check=True)
    report = path.read_text()
    assert "on the check route" in report and "GB/s" not in report
    assert re.search(r"Tests: \d+ passed", report)
    assert report.count("from transformers in float32") == 2
    assert re.search(r"ratio to transformers:bfloat16( \| \d+\.\d\d \(.+?\)){3}", report)
    ours, theirs = re.findall(r"^\| \w+:\w+ \| (\d+) \| [\d,]+ \| \S+ \(", report, re.MULTILINE)
    assert ours == theirs  # the picture gave both the same number of tokens


@pytest.mark.slow
@pytest.mark.parametrize("write", [full_size.write_qwen3_0_6b, full_size.write_qwen3_vl_2b])
def test_the_full_size_models_build_and_verify_with_one_layer(write, monkeypatch, tmp_path):
    full_size.keep_one_layer(monkeypatch)
    path = build(write(tmp_path / "source"), target="cuda", output=tmp_path / "model.pkg")
    (variant,) = Package.open(path).manifest["verification"]["variants"]
    assert variant["compilation_error"] < variant["limit"]
