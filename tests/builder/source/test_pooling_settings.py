"""Telling a checkpoint's task, from sentence-transformers' files and from its config."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer

from aotpack.builder import BuildError, UnsupportedModelError, build
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.runtime import OptionError
from support.pooling_checkpoints import edit_json, write_modules

MODEL, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
POOLING, DENSE = "1_Pooling/config.json", "2_Dense/config.json"


@pytest.fixture
def copy_of(checkpoint, tmp_path):
    return lambda name: shutil.copytree(checkpoint(name), tmp_path / "model")


def test_the_current_saved_form_of_an_embedder_reads_as_the_old_one(checkpoint, tmp_path):
    model = SentenceTransformer(str(checkpoint("xlm_roberta_embedder")), device="cpu")
    model.max_seq_length = 77
    model.save(str(tmp_path), create_model_card=False)
    old, new = Checkpoint(checkpoint("xlm_roberta_embedder")), Checkpoint(tmp_path)
    assert "pooling_mode" in json.loads((tmp_path / POOLING).read_text())
    assert replace(new.pooling, dense_layers=(), max_length=160) == replace(
        old.pooling, dense_layers=()
    )
    assert [layer.activation for layer in new.pooling.dense_layers] == ["tanh", None]
    assert [layer.weight.values().shape for layer in new.pooling.dense_layers] == [
        (45, 72),
        (27, 45),
    ]
    assert new.tokenizer.model_max_length == 77


def test_the_current_saved_form_of_a_cross_encoder_keeps_its_activation(checkpoint, tmp_path):
    source = str(checkpoint("bert_reranker"))
    model = CrossEncoder(source, device="cpu", activation_fn=torch.nn.Identity())
    model.save(str(tmp_path), create_model_card=False)
    pooling = Checkpoint(tmp_path).pooling
    assert (pooling.task, pooling.method, pooling.activation) == ("classify", "cls", "none")


@pytest.mark.parametrize(
    ("name", "changes", "activation"),
    [
        ("bert_reranker", {}, "sigmoid"),
        ("bert_reranker", {"problem_type": "regression"}, "none"),
        ("bert_reranker", {"sbert_ce_default_activation_function": "torch.nn.Identity"}, "none"),
        (
            "bert_reranker",
            {"sentence_transformers": {"activation_fn": "torch.nn.Identity"}},
            "none",
        ),
        ("roberta_classifier", {}, "softmax"),
        ("roberta_classifier", {"problem_type": "multi_label_classification"}, "sigmoid"),
    ],
    ids=str,
)
def test_a_classifier_takes_its_activation_from_its_config(name, changes, activation, copy_of):
    edit_json((folder := copy_of(name)) / "config.json", **changes)
    assert Checkpoint(folder).pooling.activation == activation


def test_a_bare_model_embeds_and_one_with_another_head_needs_convert(copy_of):
    (folder := copy_of("bert_embedder")).joinpath("modules.json").unlink()
    bare = Checkpoint(folder).pooling
    assert (bare.task, bare.method, bare.activation) == ("embed", "mean", "normalize")
    edit_json(folder / "config.json", architectures=["BertForMaskedLM"])
    with pytest.raises(UnsupportedModelError, match=r"BertForMaskedLM.*--convert embed"):
        Checkpoint(folder)
    assert Checkpoint(folder, convert="embed").pooling == bare
    with pytest.raises(OptionError, match="--convert"):
        Checkpoint(folder, convert="classify")


def test_an_embedder_notices_layers_that_it_leaves_out_but_not_heads(copy_of):
    folder = copy_of("bert_reranker")
    assert not Checkpoint(folder, convert="embed").tensors.unused
    edit_json(folder / "config.json", num_hidden_layers=1)
    assert Checkpoint(folder, convert="embed").tensors.unused[0].startswith("bert.encoder.layer.1")


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        (POOLING, {"pooling_mode_max_tokens": True}, r"pooling_mode \['cls', 'max'\]"),
        (DENSE, {"activation_function": "torch.nn.Mish"}, "Mish"),
        (DENSE, {"activation_function": "theirs.Tanh"}, "theirs.Tanh"),
        (DENSE, {"use_residual": True}, "use_residual"),
        (DENSE, {"module_input_name": "token_embeddings"}, "token_embeddings"),
        (DENSE, {"in_features": 70}, "takes 70 features, and gets 72"),
        (MODEL, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        (MODEL, {"prompts": ["query: "]}, "prompts in .* must give a text for each name"),
        (MODEL, {"prompts": {"q": 1}}, "prompts in .* must give a text for each name"),
        (MODEL, {"default_prompt_name": "q"}, "is 'q', and its prompts are: query, document"),
        (MODEL, {"prompts": {"q": "~" * 160}, "default_prompt_name": "q"}, "no room for a text"),
        (MODEL, {"truncate_dim": -8}, "truncate_dim must be a positive"),
        ("config.json", {"matryoshka_dimensions": 8}, "matryoshka_dimensions must list"),
        (TRANSFORMER, {"modality_config": {"message": {}}}, "modality_config.*message"),
        (TRANSFORMER, {"tokenizer_args": {"add_eos_token": True}}, "tokenizer_args"),
        (TRANSFORMER, {"model_args": {"variant": "ema"}}, "model_args"),
        (TRANSFORMER, {"max_seq_length": "long"}, "max_seq_length"),
        ("config.json", {"position_embedding_type": "alibi"}, "position_embedding_type is 'alibi'"),
    ],
    ids=str,
)
def test_a_setting_that_would_change_the_result_is_refused_by_name(
    file, changes, message, copy_of, tmp_path
):
    edit_json((folder := copy_of("xlm_roberta_embedder")) / file, **changes)
    with pytest.raises(BuildError, match=message):
        build(folder, output=tmp_path / "out.pkg")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"type": "sentence_transformers.models.LayerNorm"}, "LayerNorm"),
        ({"type": "sentence_transformers.models.Normalize"}, "Normalize modules in that place"),
        ({"type": "theirs.Dense"}, "code of their own"),
        ({"path": "../2_Dense"}, "not a folder beside it"),
    ],
    ids=str,
)
def test_an_unknown_module_is_refused_by_name(changes, message, copy_of):
    file = copy_of("xlm_roberta_embedder") / "modules.json"
    modules = json.loads(file.read_text())
    modules[2] |= changes
    file.write_text(json.dumps(modules))
    with pytest.raises(BuildError, match=message):
        Checkpoint(file.parent)


def test_a_dense_module_may_have_pickled_weights(copy_of):
    write_modules(folder := copy_of("bert_embedder"), "mean_tokens", dense=(72, 8))
    tensors = {k: x.clone() for k, x in load_file(folder / "2_Dense/model.safetensors").items()}
    torch.save(tensors, folder / "2_Dense/pytorch_model.bin")
    (folder / "2_Dense/model.safetensors").unlink()
    weight = Checkpoint(folder).pooling.dense_layers[0].weight
    assert weight.values().equal(tensors["linear.weight"].float())


def test_a_decoder_that_would_classify_by_another_token_than_the_last_is_refused(copy_of, tmp_path):
    folder = copy_of("qwen3_embedder")
    (folder / "modules.json").unlink()
    end = Checkpoint(folder, convert="embed").tokenizer("a")["input_ids"][-1]
    changes = {"architectures": ["Qwen3ForSequenceClassification"], "pad_token_id": end}
    edit_json(folder / "config.json", **changes)
    with pytest.raises(UnsupportedModelError, match="ends each text with the pad_token_id"):
        build(folder, output=tmp_path / "out.pkg")
