"""Reading checkpoints, whole and broken."""

import json
import shutil

import numpy as np
import pytest
import transformers

from aotpack.builder import BuildError, UnsupportedModelError, build
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.skeleton import make_skeleton
from aotpack.builder.source.text_settings import read_text_settings
from aotpack.runtime import LLM
from aotpack.runtime.package import Package
from support import reference
from support.checkpoints import edit_tensors, write_text_model


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama"), tmp_path / "model")


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mamba", {}, "it loops over its tokens"),
        ("jetmoe", {}, r"layer model\.layers\.0\.self_attention\.experts.*it mixes tokens"),
        ("gemma3", {"use_bidirectional_attention": True}, "not.*causal"),
    ],
)
def test_an_unknown_layer_is_refused_by_name_before_any_weight_is_read(
    name, changes, message, tmp_path
):
    folder = write_text_model(name, tmp_path / "model", **changes)
    (folder / "model.safetensors").unlink()
    with pytest.raises(UnsupportedModelError, match=message + ".*Supported: "):
        build(folder, output=tmp_path / "out.pkg")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "wombat"}, "unknown model_type 'wombat'.*Supported"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"quantization_config": {"quant_method": "hqq"}}, "unknown quant_method 'hqq'.*awq"),
        ({"model_type": "llava", "architectures": None}, "vision tower of an unknown family"),
        ({"intermediate_size": 64}, r"mlp.*shape \[100, 72\].*\[64, 72\]"),
        ({"num_hidden_layers": 3}, r"lacks the tensor model\.layers\.2"),
        ({"hidden_size": "wide"}, "config.json"),
        ({"architectures": "LlamaForCausalLM"}, "architectures.*must be a list"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_built_says_why(changes, message, folder, tmp_path):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(BuildError, match=message):
        build(folder, output=tmp_path / "out.pkg")


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("fault", ["missing", "truncated"])
def test_a_missing_or_truncated_file_is_named(file, fault, folder, tmp_path):
    content = (folder / file).read_bytes()
    (folder / file).unlink()
    if fault == "truncated":
        (folder / file).write_bytes(content[: len(content) // 2])
    with pytest.raises(BuildError, match=file.removesuffix(".json")):
        build(folder, output=tmp_path / "out.pkg")


def test_a_missing_shard_is_named(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3"), tmp_path / "model")
    (shard := sorted(folder.glob("model-*.safetensors"))[1]).unlink()
    with pytest.raises(BuildError, match=shard.name):
        Checkpoint(folder).files.weight_files()


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("preprocessor_config.json", {"image_mean": None}, "preprocessor_config.json"),
        ("preprocessor_config.json", {"resample": 77}, "preprocessor_config.json.*77"),
        ("preprocessor_config.json", {"max_pixels": "many"}, "longest_edge"),
        ("preprocessor_config.json", {"size": {"height": 224, "width": 224}}, "longest_edge"),
        ("chat_template.json", {"chat_template": 3}, "chat template must be text"),
        ("model.safetensors.index.json", {"weight_map": {"a": 3}}, "not a valid index"),
    ],
    ids=str,
)
def test_a_setting_of_the_wrong_kind_is_named(file, changes, message, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3_vl"), tmp_path / "model")
    for replaced in ("chat_template.jinja", "model.safetensors"):
        (folder / replaced).unlink(missing_ok=True)
    (folder / file).touch()
    (folder / file).write_text(
        json.dumps(json.loads((folder / file).read_text() or "{}") | changes)
    )
    with pytest.raises(BuildError, match=message):
        source = Checkpoint(folder)
        read_text_settings(source)
        source.files.weight_files()


def test_one_mean_serves_all_channels_as_in_transformers(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3_vl"), tmp_path / "model")
    edit_json(folder / "preprocessor_config.json", image_mean=0.25)
    assert Checkpoint(folder).vision.settings()["mean"] == [0.25] * 3


def test_remote_code_is_never_run(folder, tmp_path):
    (folder / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "theirs.C", "AutoModelForCausalLM": "theirs.M"}
    edit_json(folder / "config.json", auto_map=classes)
    edit_json(
        folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["theirs.T", "theirs.T"]}
    )
    build(folder, output=tmp_path / "out.pkg")
    edit_json(folder / "config.json", model_type="theirs")
    with pytest.raises(UnsupportedModelError, match="never run"):
        build(folder, output=tmp_path / "out.pkg")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("stored", ["both alike", "both unlike", "only the head"])
def test_tied_weights_are_resolved_as_transformers_does(stored, folder, tmp_path):
    def change(tensors):
        if stored == "both alike":
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        elif stored == "only the head":
            del tensors["model.embed_tokens.weight"]

    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_tensors(folder, change)
    path = build(folder, weights="f32", output=tmp_path / "out.pkg", verify=False)
    names = {entry["weight"] for entry in Package.open(path).json("cpu/weights.json")}
    copies = len(names & {"lm_head.weight", "model.embed_tokens.weight"})
    assert copies == (2 if stored == "both unlike" else 1)
    with LLM(path) as llm:
        np.testing.assert_allclose(
            llm.logits([4, 5, 6]), reference.logits(folder, [4, 5, 6]), atol=1e-4
        )


def test_end_tokens_and_defaults_come_from_the_tokenizer_and_the_generation_config(folder):
    def settings(**generation):
        edit_json(folder / "generation_config.json", **generation)
        return read_text_settings(Checkpoint(folder))

    found = settings(eos_token_id=[7, 9], temperature=0.6, top_k=20)
    assert found.end_token_ids == [2, 7, 9]
    assert found.sampling_defaults == {"temperature": 0.6, "top_k": 20}
    assert settings(do_sample=False).sampling_defaults["temperature"] == 0


def test_a_tokenizer_that_was_saved_truncating_does_not_cut_prompts(folder):
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    edit_json(folder / "tokenizer.json", truncation=truncation)
    assert len(read_text_settings(Checkpoint(folder)).tokenizer.encode("x" * 50)) > 50


def test_a_broken_template_or_end_token_stops_the_build(folder):
    edit_json(folder / "generation_config.json", eos_token_id="</s>")
    with pytest.raises(BuildError, match="eos_token_id"):
        read_text_settings(Checkpoint(folder))
    (folder / "chat_template.jinja").write_text("{% for %}")
    with pytest.raises(BuildError, match="chat template is not valid"):
        read_text_settings(Checkpoint(folder))


def test_tensors_that_the_config_leaves_out_are_noticed(folder):
    assert not Checkpoint(folder).tensors.unused
    edit_json(folder / "config.json", num_hidden_layers=1)
    assert "model.layers.1.mlp.up_proj.weight" in Checkpoint(folder).tensors.unused


def test_experts_that_would_fill_memory_are_never_allocated():
    sizes = {"num_hidden_layers": 1, "num_local_experts": 4096, "vocab_size": 64, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model("llama4_text", **sizes)
    (layer,) = make_skeleton(transformers.Llama4ForCausalLM, config).model.layers
    assert layer.feed_forward.experts.gate_up_proj.numel() > 2**38
