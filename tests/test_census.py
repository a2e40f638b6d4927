"""Every decoder type of transformers, on every target, and the table that reports them."""

import pytest

from support.census.configs import decoder_types
from support.census.table import END, START, read_table, write_table
from support.census.verdicts import CRASHED, OK, REFUSED, TARGETS, WRONG, Finding, Settings
from support.census.workers import take_census

FEWEST_OK = {"cpu": 105, "xpu": 90, "cuda": 90, "tpu": 90}
PROMISED_ON_CPU = {
    *("gpt2", "opt", "phi", "stablelm", "cohere2", "glm4", "glm4_moe", "ernie4_5", "ministral3"),
    *("deepseek_v3", "gpt_oss", "gemma4_text", "llama4_text", "lfm2_moe", "nemotron_h"),
}


def verdicts(findings):
    return {key: finding.verdict for key, finding in findings.items()}


@pytest.mark.slow
@pytest.mark.census
class TestTheCensus:
    @pytest.fixture(scope="class")
    @staticmethod
    def findings():
        return take_census(decoder_types(), TARGETS, Settings())

    def test_no_type_is_wrong_or_crashes(self, findings):
        assert not {key: x for key, x in findings.items() if x.verdict in (WRONG, CRASHED)}

    @pytest.mark.parametrize("target", TARGETS)
    def test_each_target_takes_enough_types(self, findings, target):
        taken = [kind for kind in decoder_types() if findings[kind, target].verdict == OK]
        assert len(taken) >= FEWEST_OK[target]

    def test_the_promised_types_are_ok_on_cpu(self, findings):
        promised = {kind: findings[kind, "cpu"] for kind in PROMISED_ON_CPU}
        assert not {kind: x for kind, x in promised.items() if x.verdict != OK}

    def test_the_docs_say_the_same(self, findings):
        assert verdicts(read_table()) == verdicts(findings), "run `make census ARGS=--write`"


def test_the_table_groups_types_and_reads_back_for_a_merge(tmp_path):
    page = tmp_path / "models.md"
    page.write_text(f"Before.\n{START}\n{END}\nAfter.\n")
    scan = "cannot compile model_type 'c': layer model.0 (Mixer): it has a `scan` | loop. Sorry."
    findings = {(kind, target): Finding(OK) for kind in ("a", "b", "d") for target in TARGETS}
    findings |= {("c", target): Finding(REFUSED, scan) for target in TARGETS}
    findings |= {("d", "cuda"): Finding(REFUSED, "wide heads"), ("e", "cpu"): Finding(WRONG, "0.4")}
    write_table(findings, page)
    text = page.read_text()
    assert text.startswith("Before.\n") and text.endswith("\nAfter.\n")
    assert "| `a`, `b` | ok | ok | ok | ok |" in text
    assert "| `c` | all | it has a `scan` / loop |" in text
    assert verdicts(read_table(page)) == verdicts(findings)

    write_table(read_table(page), page)
    assert page.read_text() == text
    write_table(read_table(page) | {("d", "cuda"): Finding(OK)}, page)
    assert "| `a`, `b`, `d` | ok |" in page.read_text() and "wide heads" not in page.read_text()
