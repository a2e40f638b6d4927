"""A failure that nobody foresaw is a BuildError that names its stage and its cause."""

import json
import resource
import shutil

import pytest
from click.testing import CliRunner

from aotpack.builder import BuildError, Progress, build, pipeline
from aotpack.builder.package_writer import writing
from aotpack.builder.verify import again
from aotpack.cli.main import main


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        ("Checkpoint", KeyError("x"), "reading the checkpoint: KeyError: 'x'"),
        ("capture_programs", MemoryError(), "exporting the model: MemoryError"),
        (
            "capture_programs",
            OSError("unreadable\nmore"),
            "exporting the model: OSError: unreadable",
        ),
    ],
)
def test_the_stage_and_the_cause_are_named(step, error, message, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, step, raising(error))
    with pytest.raises(BuildError) as raised:
        build(checkpoint("llama"), output=tmp_path / "out.pkg")
    assert str(raised.value) == f"failed while {message}"
    assert raised.value.__cause__ is error
    assert not list(tmp_path.iterdir())


def test_verifying_against_a_model_ends_in_a_message(checkpoint, tiny_package, monkeypatch):
    monkeypatch.setattr(again, "capture_programs", raising(AttributeError("no config")))
    arguments = ["verify", str(tiny_package), "--model", str(checkpoint("qwen3"))]
    result = CliRunner().invoke(main, arguments)
    assert "Error: failed while exporting the model: AttributeError: no config" in result.output


def test_a_panic_in_the_tokenizer_is_a_build_error(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    normalizer = {"type": "Precompiled", "precompiled_charsmap": ""}
    file = folder / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"normalizer": normalizer}))
    with pytest.raises(BuildError, match=r"PanicException.*charsmap"):
        build(folder, output=tmp_path / "out.pkg")


def test_a_caller_can_cancel_with_an_error_of_its_own(checkpoint, tmp_path):
    progress = Progress()
    progress.stage = raising(TimeoutError())
    with pytest.raises(TimeoutError):
        build(checkpoint("llama"), output=tmp_path / "out.pkg", progress=progress)


def test_a_file_that_cannot_grow_is_still_blamed(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(BuildError, match=r"cannot write .*out\.pkg.*too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
        try:
            with writing(tmp_path / "out.pkg") as writer:
                writer.add("weights", bytes(2 << 20))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())
