"""Packages that a release built still open, and give the answers that were recorded for them."""

import json
import platform
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from aotpack.cli.main import main
from aotpack.runtime import LLM, SamplingParams
from aotpack.runtime.package import Package
from aotpack.runtime.package.manifest import FORMAT_VERSION

FIXTURES = sorted(Path(__file__).with_name("fixtures").glob("*.pkg"))
each_fixture = pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)


@each_fixture
def test_it_gives_the_recorded_answer(path):
    manifest = Package.open(path).manifest
    target, weights = manifest["target"], manifest["weights"]
    if target == "cpu" and (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("it holds x86 code")
    expected = json.loads(path.with_suffix(".json").read_text())
    # This checks every checksum, and replays the logits that the build took from transformers.
    report = CliRunner().invoke(main, ["verify", str(path), "--device", expected["device"]])
    assert report.exit_code == 0 and "from transformers' recorded" in report.output, report.output

    with LLM(path, device=expected["device"], kv_cache_memory="16M") as llm:
        if "embeddings" in expected:
            found, wanted = llm.embed(expected["texts"]), expected["embeddings"]
        elif "scores" in expected:
            found, wanted = llm.score(expected["query"], expected["texts"]), expected["scores"]
        else:
            params = SamplingParams(temperature=0, max_tokens=4, logprobs=0)
            (result,) = llm.chat(expected["messages"], params)
            assert result.prompt_token_ids == expected["prompt_token_ids"]
            assert result.token_ids == expected["token_ids"]
            found, wanted = result.logprobs, expected["logprobs"]
    in_16_bits = target == "cuda" or (target == "tpu" and weights != "f32")
    tolerance = 5e-3 if in_16_bits else 1e-4
    np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=1e-4)


@each_fixture
def test_it_holds_no_path_of_its_build_machine(path):
    assert not re.findall(rb"/(?:home|root|tmp|work|Users)/|site-packages", path.read_bytes())


def test_the_present_format_and_all_before_it_have_a_fixture():
    versions = {Package.open(path).manifest["format_version"] for path in FIXTURES}
    assert versions == set(range(1, FORMAT_VERSION + 1))
