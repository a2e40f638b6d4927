"""examples/ray, on a Ray of its own that keeps to loopback."""

import json
import subprocess
from pathlib import Path

import pytest

from support.commands import aotpack, json_lines
from support.receipts import BROKEN, SCHEMA, write_receipts

ROOT = Path(__file__).parents[1]
PYTHON = ROOT / ".venv-ray" / "bin" / "python"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON.exists(), reason="`make test-all` installs .venv-ray"),
]


def test_two_actors_give_the_answers_that_one_command_does(package, tmp_path):
    model, folder, schema = package("qwen3_vl"), tmp_path / "receipts", tmp_path / "schema.json"
    names, output = write_receipts(folder), tmp_path / "answers.jsonl"
    (folder / ".DS_Store").unlink()
    schema.write_text(json.dumps(SCHEMA))
    flags = ["--json-schema", schema, "--max-tokens", "400"]
    example = [PYTHON, ROOT / "examples" / "ray" / "each.py", model, "a", folder, output, *flags]
    subprocess.run(example, check=True, timeout=600)

    lines = json_lines(output.read_text())
    assert sorted(Path(line["file"]).name for line in lines) == list(names)
    assert [Path(line["file"]).name for line in lines if line["error"]] == [BROKEN]
    alone = aotpack("generate", model, "a", "--each", folder, "--temperature", "0", *flags)
    expected = {line["file"]: line["answer"] for line in json_lines(alone.stdout)}
    assert {line["file"]: json.loads(line["text"] or "null") for line in lines} == expected
