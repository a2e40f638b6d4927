"""Weights, adapters and GGUF files from a hub of our own on loopback."""

import itertools
import json
from unittest.mock import Mock

import pytest
from click.testing import CliRunner

from aotpack.builder import BuildError
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.documents import describe_source
from aotpack.cli.main import main
from support.adapters import write_adapter
from support.gguf_files import write_gguf
from support.package_host import CHUNK, COMMIT

TENSOR = "model.layers.0.self_attn.q_proj.weight"


def publish(hub, repository, folder, revision="main"):
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    info = {"id": repository, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
    listing = "" if revision == "main" else f"/revision/{revision}"
    hub.files[f"/api/models/{repository}{listing}"] = json.dumps(info).encode()
    for (name, content), at in itertools.product(files.items(), (revision, COMMIT)):
        hub.files[f"/{repository}/resolve/{at}/{name}"] = content


@pytest.fixture
def hub(own_hub, checkpoint):
    publish(own_hub, "us/base", checkpoint("qwen3"))
    return own_hub


def test_an_adapter_finds_its_base_on_the_hub(hub, checkpoint, tmp_path):
    write_adapter(checkpoint("qwen3"), tuned := tmp_path / "tuned")
    expected = Checkpoint(tuned).tensors.read(TENSOR)
    file = tuned / "adapter_config.json"
    file.write_text(file.read_text().replace(str(checkpoint("qwen3")), "us/base"))
    publish(hub, "us/tuned", tuned, "v2")
    for source in (Checkpoint("us/tuned", "v2"), Checkpoint("us/base", lora="us/tuned@v2")):
        assert source.tensors.read(TENSOR).equal(expected)
        origin, documents = describe_source(source)
        assert (origin["model"], origin["adapter"]["revision"]) == ("us/base", COMMIT)
        assert documents == {"adapter/README.md": (tuned / "README.md").read_bytes()}

    file.write_text(file.read_text().replace("us/base", "us/gone"))
    with pytest.raises(BuildError, match=r"cannot find the base.*us/gone.*no such model.*--lora"):
        Checkpoint(tuned)


def test_only_the_named_gguf_file_is_fetched(hub, checkpoint, tmp_path):
    (folder := tmp_path / "files").mkdir()
    model = write_gguf(checkpoint("qwen3"), folder / "small.gguf")
    (folder / "large.gguf").write_bytes(b"GGUF")
    publish(hub, "us/files", folder)
    assert Checkpoint("us/files/small.gguf").tensors.read(TENSOR).equal(model.get_parameter(TENSOR))
    assert not any("large" in path for path, _ in hub.requests)
    with pytest.raises(BuildError, match=r"Name one of these in it: large\.gguf, small\.gguf"):
        Checkpoint("us/files")


def test_a_dropped_download_resumes_and_its_bytes_are_counted(hub, checkpoint):
    events = []
    source = Checkpoint("us/base", progress=Mock(download=lambda *event: events.append(event)))
    events.clear()
    hub.drops = iter([2 * CHUNK])
    assert source.tensors.read(TENSOR).equal(Checkpoint(checkpoint("qwen3")).tensors.read(TENSOR))
    assert f"bytes={2 * CHUNK}-" in [headers["Range"] for _, headers in hub.requests]
    size = (checkpoint("qwen3") / (first := events[0][0])).stat().st_size
    counts = [(done, total) for file, done, total in events if file == first]
    assert counts == [(done, size) for done in (*range(0, size, CHUNK), size)]


@pytest.mark.parametrize("resumes", [True, False])
def test_a_broken_download_gets_one_message_and_leaves_nothing(resumes, hub, tmp_path, caplog):
    Checkpoint("us/base")  # the settings arrive whole
    hub.drops, hub.resumes = itertools.repeat(2 * CHUNK), resumes
    result = CliRunner().invoke(main, ["build", "us/base", "-o", str(tmp_path / "out.pkg")])
    *stages, message = result.stderr.splitlines()
    assert result.exit_code == 1 and "cannot fetch us/base from the hub" in message
    assert stages[-1] == "Fetching the weights" and hub.url not in caplog.text
    assert [file.name for file in tmp_path.iterdir()] == ["hub"]
    assert not [*tmp_path.rglob("*.incomplete"), *tmp_path.rglob("*.safetensors")]
