"""What happens to a package's file while it is open."""

import os
import shutil
import zipfile

import pytest

from aotpack.runtime import LLM, EngineError, PackageError, SamplingParams
from aotpack.runtime.package import Package
from aotpack.targets.cpu.run.executor import CpuExecutor
from support.server import serving

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)


@pytest.fixture
def live(tiny_package, tmp_path):
    return shutil.copyfile(tiny_package, tmp_path / "live.pkg")


def with_other_weights(path):
    with zipfile.ZipFile(path) as archive:
        weights = archive.read("cpu/weights.bin")
    whole = path.read_bytes()
    path.write_bytes(whole.replace(weights, bytes(len(weights))))


def with_its_times_kept(path):
    before = path.stat()
    with_other_weights(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def emptied(path):
    path.write_bytes(b"")


def test_the_server_keeps_answering_from_what_it_opened(live):
    body = {"prompt": "Hello", "temperature": 0, "max_tokens": 8, "logprobs": 1}
    with serving(live, "--threads", 1, "--no-enable-prefix-caching") as server:
        expected = server.http.post("/v1/completions", json=body).json()["choices"]
        for overwrite in (with_other_weights, emptied):
            overwrite(live)
            assert server.http.post("/v1/completions", json=body).json()["choices"] == expected
            assert server.http.get("/health").status_code == 200


@pytest.mark.parametrize("overwrite", [with_other_weights, with_its_times_kept, emptied])
def test_llm_refuses_to_answer_from_a_changed_file(live, overwrite):
    with LLM(live) as llm:
        llm.generate("Hello", GREEDY)
        overwrite(live)
        for _ in range(2):
            with pytest.raises(EngineError, match=r"live\.pkg was overwritten"):
                llm.generate("Hello", GREEDY)


def test_a_change_during_a_step_spoils_that_step(live, monkeypatch):
    def overwrite_and_run(*arguments, run=CpuExecutor.run):
        with_other_weights(live)
        return run(*arguments)

    with LLM(live) as llm, pytest.raises(EngineError, match="overwritten"):
        monkeypatch.setattr(CpuExecutor, "run", overwrite_and_run)
        llm.logits("Hello")


def test_llm_goes_on_when_only_the_files_name_or_times_change(live, tmp_path):
    (other := tmp_path / "other.pkg").write_bytes(b"other")
    with LLM(live) as llm:
        expected = llm.generate("Hello", GREEDY)[0].token_ids
        for change in (live.touch, lambda: live.chmod(0o400), lambda: other.replace(live)):
            change()
            assert llm.generate("Hello", GREEDY)[0].token_ids == expected


def test_a_copy_too_large_for_memory_goes_to_the_temporary_folder(live, tmp_path, monkeypatch):
    monkeypatch.setattr("aotpack.runtime.package.mappings.usable_memory", lambda: 1000)
    with monkeypatch.context() as patch, pytest.raises(PackageError, match="TMPDIR"):
        patch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
        Package.open(live, private=True)
    package = Package.open(live, private=True)
    emptied(live)
    package.check_members()
