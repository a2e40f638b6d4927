"""pytorch_model.bin."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from aotpack.builder import BuildError, build
from aotpack.builder.source.checkpoint import Checkpoint
from support import reference


@pytest.fixture
def folder(checkpoint, tmp_path):
    """With no weights."""
    weights = shutil.ignore_patterns("model*")
    return shutil.copytree(checkpoint("llama"), tmp_path / "model", ignore=weights)


@pytest.fixture
def tensors(checkpoint):
    return load_file(checkpoint("llama") / "model.safetensors")


def test_shards_in_the_old_form_and_the_new_build(folder, tensors, checkpoint, tmp_path):
    shards = {key: f"pytorch_model-{index % 2}.bin" for index, key in enumerate(tensors)}
    for is_zip, shard in enumerate(sorted(set(shards.values()))):
        own = {key: tensors[key].clone() for key in tensors if shards[key] == shard}
        torch.save(own, folder / shard, _use_new_zipfile_serialization=bool(is_zip))
    index = {"weight_map": shards, "metadata": {}}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    path = build(folder, weights="f32", output=tmp_path / "out.pkg")
    reference.assert_package_equals(path, reference.load(checkpoint("llama")))


def test_a_pickle_that_would_run_code_is_refused_and_does_not(folder, tensors, tmp_path):
    class Code:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save(tensors | {"extra": Code()}, folder / "pytorch_model.bin")
    with pytest.raises(BuildError, match=r"pytorch_model\.bin holds more than tensors"):
        _ = Checkpoint(folder).tensors
    assert not (tmp_path / "ran").exists()


def test_a_broken_or_nested_pickle_is_named(folder, tensors):
    torch.save({"model": tensors, "step": 3}, file := folder / "pytorch_model.bin")
    with pytest.raises(BuildError, match="not a model's state_dict"):
        _ = Checkpoint(folder).tensors
    file.write_bytes(file.read_bytes()[:9000])
    with pytest.raises(BuildError, match=r"pytorch_model\.bin is not a whole torch file"):
        _ = Checkpoint(folder).tensors
