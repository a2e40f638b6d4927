"""GGUF files, against the checkpoints that they were made of."""

import shutil

import numpy as np
import pytest
import torch
import transformers

from aotpack.builder import BuildError, build
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.text_settings import read_text_settings
from aotpack.builder.verify.reference import WholeReference
from aotpack.runtime.package import Package
from support import reference
from support.adapters import write_adapter
from support.checkpoints import TEXT_MODELS, write_text_model
from support.gguf_files import write_gguf

slow = pytest.mark.slow
LLAMA3 = TEXT_MODELS["llama"][1]["rope_parameters"] | {"original_max_position_embeddings": 8192}
BLOCKS = {"hidden_size": 96, "intermediate_size": 128}
# What each sets beside its tiny checkpoint's, so that a file can state all of it.
MODELS = {
    "llama": {"rope_parameters": LLAMA3, "max_position_embeddings": 16384},
    "qwen2": BLOCKS | {"use_sliding_window": False, "layer_types": None, "sliding_window": None},
    "qwen3": {},
    "qwen3_moe": {"norm_topk_prob": True},
    "gemma3": {"query_pre_attn_scalar": 48, "num_hidden_layers": 6, "layer_types": None},
    "phi3": {},
    "qwen3_5_text": {"linear_num_value_heads": 2},
}
TEXT = "It's 2024:  the\n\n  quick   fox<|im_end|> déjà 谢谢"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    return lambda name: (
        root / name
        if (root / name).exists()
        else write_text_model(name, root / name, **MODELS[name])
    )


@pytest.mark.parametrize("name", MODELS)
def test_a_file_is_read_as_the_model_that_it_was_made_of(name, source, tmp_path):
    model = write_gguf(source(name), tmp_path / "model.gguf")
    ours, inputs = Checkpoint(tmp_path / "model.gguf"), {"input_ids": torch.arange(3, 400)[None]}
    with torch.no_grad():
        expected = model(**inputs).logits[0]
    np.testing.assert_allclose(WholeReference(ours).logits(inputs), expected, atol=2e-4)
    assert not ours.tensors.unused


@slow
@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_builds(name, source, tmp_path):
    model = write_gguf(source(name), file := tmp_path / "model.gguf")
    reference.assert_package_equals(build(file, weights="f32", output=tmp_path / "out.pkg"), model)


@pytest.mark.parametrize(
    "kind", ["Q4_0", *(pytest.param(x, marks=slow) for x in ("Q5_0", "Q8_0", "F16", "BF16"))]
)
def test_a_rounded_file_builds_to_the_logits_of_transformers(kind, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "README.md").write_text("Of something else.")
    write_gguf(source("qwen2"), "model.gguf", kind, **{"general.license": "mit"})
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file="model.gguf", dtype=torch.float32
    )
    reference.assert_package_equals(path := build("model.gguf", weights="f32"), theirs)
    assert path.name == "model-cpu.pkg"
    assert Package.open(path).manifest["source"] == {
        **{"model": "model.gguf", "revision": None, "architecture": "Qwen2ForCausalLM"},
        **{"quantization": "gguf", "license": "mit"},
    }


@pytest.mark.parametrize("name", ["qwen3", "llama"])
def test_the_tokenizer_template_and_defaults_come_from_the_file(name, source, tmp_path):
    for file in source("phi3" if name == "qwen3" else "qwen3").glob("*token*"):
        shutil.copy(file, tmp_path)  # of another model
    metadata = {"general.sampling.temp": 0.5, "tokenizer.ggml.eot_token_id": 300}
    write_gguf(source(name), tmp_path / "model.gguf", **metadata)
    ours, original = (
        read_text_settings(Checkpoint(x)) for x in (tmp_path / "model.gguf", source(name))
    )
    assert ours.tokenizer.encode(TEXT).ids == original.tokenizer.encode(TEXT).ids
    assert ours.chat["templates"] == original.chat["templates"]
    assert {300, *original.end_token_ids} <= set(ours.end_token_ids)
    assert ours.sampling_defaults == {"temperature": 0.5}


def test_a_split_brings_what_its_name_implies_whatever_the_architecture(source, tmp_path):
    def tokenizer(split):
        start = {"tokenizer.ggml.bos_token_id": 0, "tokenizer.ggml.pre": split}
        write_gguf(source("qwen2"), tmp_path / "model.gguf", **start)
        return read_text_settings(Checkpoint(tmp_path / "model.gguf")).tokenizer

    qwen, llama3 = map(tokenizer, ("qwen2", "llama-bpe"))
    words = [[word for word, _ in x.pre_tokenizer.pre_tokenize_str("2024")] for x in (qwen, llama3)]
    assert words == [["2", "0", "2", "4"], ["202", "4"]]
    assert (qwen.encode("").ids, llama3.encode("").ids) == ([], [0])
    assert (qwen.model.ignore_merges, llama3.model.ignore_merges) == (False, True)
    assert qwen.encode("e\N{COMBINING ACUTE ACCENT}").ids == qwen.encode("é").ids


def test_an_adapter_is_merged_into_a_file(source, tmp_path):
    write_gguf(source("llama"), tmp_path / "model.gguf")
    write_adapter(source("llama"), tmp_path / "tuned")
    both = (
        Checkpoint(tmp_path / "model.gguf", lora=tmp_path / "tuned"),
        Checkpoint(tmp_path / "tuned"),
    )
    assert torch.equal(*(x.tensors.read("model.layers.0.self_attn.q_proj.weight") for x in both))


@pytest.mark.parametrize(
    ("name", "metadata", "message"),
    [
        ("qwen3", {"general.architecture": "clip"}, "architecture 'clip'.*llama, qwen2"),
        ("qwen3", {"general.type": "adapter"}, "general.type is adapter"),
        ("qwen3", {"split.count": 3}, "one part of a model"),
        ("qwen3", {"qwen3.pooling_type": 3}, r"sets qwen3\.pooling_type"),
        ("qwen3", {"qwen3.rope.scaling.type": "wombat"}, "by wombat"),
        ("qwen3", {"tokenizer.ggml.pre": "deepseek-coder"}, "splits text as 'deepseek-coder'"),
        ("llama", {"llama.expert_count": 8}, r"sets llama\.expert_count"),
        ("llama", {"llama.rope.freq_base": 10.0}, "unlike Llama 3"),
    ],
    ids=str,
)
def test_what_would_be_misread_is_refused(name, metadata, message, source, tmp_path):
    write_gguf(source(name), tmp_path / "model.gguf", **metadata)
    with pytest.raises(BuildError, match=message):
        Checkpoint(tmp_path / "model.gguf")


def test_a_file_that_is_missing_or_cut_short_is_named(source, tmp_path):
    with pytest.raises(BuildError, match=r"model\.gguf is neither a file nor"):
        Checkpoint(file := tmp_path / "model.gguf")
    write_gguf(source("qwen3"), file)
    with pytest.raises(BuildError, match=r"has no config\.json.*model\.gguf"):
        Checkpoint(tmp_path)
    file.write_bytes(file.read_bytes()[:-4000])
    with pytest.raises(BuildError, match=r"model\.gguf is not a whole GGUF file"):
        Checkpoint(file)
