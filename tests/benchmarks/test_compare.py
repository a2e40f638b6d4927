"""What makes a comparison fair. No engine runs, and nothing is timed."""

import importlib
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
ENGINES = ["aotpack:int8", "aotpack@1234567:int8", "llama.cpp:Q8_0", "openvino:int8"]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def test_no_two_prompts_open_alike_though_the_text_repeats_and_runs_out(script):
    text = script("workload").Text([*range(40)] * 2)
    prompts = [text.take(20) for _ in range(40)]
    assert {len(prompt) for prompt in prompts} == {20}
    assert sorted(prompt[0] for prompt in prompts) == [*range(40)]
    with pytest.raises(ValueError, match="no new prompt"):
        text.take(20)


def test_a_release_has_a_ratio_of_its_own_and_is_no_peer(script):
    compare = script("compare")
    rounds = [[{"serve": speed} for speed in (12, 10, 3, 4)]]
    found = {
        label: compare.ratios(rounds, "serve", others)
        for label, others in compare.baselines(ENGINES).items()
    }
    assert found == {"the faster peer": [3], "aotpack@1234567:int8": [1.2]}
    assert list(compare.baselines(ENGINES[:2])) == ["aotpack@1234567:int8"]


@pytest.mark.parametrize("release", [1, 100])
def test_only_a_peer_far_behind_another_peer_stops_serving(script, release):
    workers = [SimpleNamespace(name=name, ask=lambda question: {question: 1}) for name in ENGINES]
    first = [{"serve": speed} for speed in (50, release, 3, 10)]
    turns = script("compare").one_round(workers, ["serve"], first)
    assert [bool(turn) for turn in turns] == [True, True, False, True]


def test_a_release_runs_its_own_code_or_not_at_all(script, tmp_path, monkeypatch):
    releases, repository = script("releases"), tmp_path / "repository"
    for folder in ("builder", "cli", "runtime", "targets"):
        (repository / folder).mkdir(parents=True)
        (repository / folder / "__init__.py").write_text("print('the release')")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Release"], ["tag", "v1"]):
        subprocess.run([*git, *command], cwd=repository, check=True, capture_output=True)
    monkeypatch.setattr(releases, "REPOSITORY", repository)
    commit = releases.revision_of(releases.pinned("aotpack@v1:int8"))
    assert len(commit) == 7

    monkeypatch.setenv("PYTHONPATH", str(releases.export(commit, tmp_path)))
    check = [sys.executable, "-c", f"import releases; releases.require_imported({commit!r})"]
    assert subprocess.check_output(check, cwd=BENCHMARKS, text=True) == "the release\n"
    with pytest.raises(SystemExit, match=f"wanted the code of {commit}"):
        releases.require_imported(commit)
    with pytest.raises(SystemExit, match="v2"):
        releases.pinned("aotpack@v2:int8")
