"""Whatever changes transformers' answer is applied, or refused by name."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from aotpack.builder import BuildError, Progress, UnsupportedModelError, build
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.files import CheckpointFiles
from aotpack.builder.source.text_settings import read_text_settings
from aotpack.runtime import LLM
from aotpack.runtime.inputs.chat_template import ChatTemplate
from support import reference, tokenizers
from support.checkpoints import edit_tensors
from support.pooling_checkpoints import edit_json

GENERATION, TOKENIZER = "generation_config.json", "tokenizer_config.json"
MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def copy_of(checkpoint, tmp_path):
    return lambda name: shutil.copytree(checkpoint(name), tmp_path / "model")


@pytest.fixture
def folder(copy_of):
    return copy_of("llama")


def text_settings(folder):
    return read_text_settings(Checkpoint(folder))


def rendered(folder, **variables):
    chat = text_settings(folder).chat
    template = ChatTemplate(chat["templates"]["default"], chat["special_tokens"])
    return template.render(MESSAGES, variables)


@pytest.mark.parametrize("named", ["tuned/model.safetensors", "tuned.safetensors.index.json"])
def test_the_weights_are_those_that_the_config_names(named, folder):
    (folder / "tuned").mkdir()
    shutil.copy(folder / "model.safetensors", folder / "tuned")
    edit_tensors(folder / "tuned", lambda tensors: tensors["lm_head.weight"].neg_())
    shards = {"lm_head.weight": "tuned/model.safetensors"}
    edit_json(folder / "tuned.safetensors.index.json", weight_map=shards, metadata={})
    usual = Checkpoint(folder).tensors.read("lm_head.weight")
    edit_json(folder / "config.json", transformers_weights=named)
    ours = Checkpoint(folder).tensors.read("lm_head.weight")
    assert ours.float().equal(reference.load(folder).lm_head.weight) and ours.equal(-usual)


@pytest.mark.parametrize("named", ["absent.safetensors", "../model/model.safetensors", "a.bin"])
def test_named_weights_that_cannot_be_taken_are_refused(named, folder):
    edit_json(folder / "config.json", transformers_weights=named)
    with pytest.raises(BuildError, match="transformers_weights"):
        _ = Checkpoint(folder).tensors


def test_distributed_shards_that_transformers_would_prefer_are_refused(folder):
    (folder / "shard-00001-model-00001-of-00001.safetensors").touch()
    with pytest.raises(UnsupportedModelError, match="distributed checkpoint"):
        _ = Checkpoint(folder).tensors


def test_a_text_config_may_say_how_it_is_quantized(copy_of):
    file = copy_of("qwen3_vl") / "config.json"
    quantized = {"quantization_config": {"quant_method": "fp8"}}
    edit_json(file, text_config=json.loads(file.read_text())["text_config"] | quantized)
    assert Checkpoint(file.parent).quantization == "fp8"


def test_a_mistral_with_layer_types_slides_only_in_those_layers(copy_of, tmp_path):
    folder = copy_of("mistral")
    edit_json(folder / "config.json", layer_types=["full_attention", "sliding_attention"])
    ids = list(range(100, 160))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = model(torch.tensor([ids])).logits[0].detach().numpy()
    with LLM(build(folder, weights="f32", output=tmp_path / "out.pkg")) as llm:
        np.testing.assert_allclose(llm.logits(ids), expected, atol=1e-4)


CHANGING = [
    {"no_repeat_ngram_size": 2},
    {"encoder_no_repeat_ngram_size": 2},
    {"encoder_repetition_penalty": 1.3},
    {"bad_words_ids": [[5]]},
    {"suppress_tokens": [0]},
    {"begin_suppress_tokens": [5]},
    {"sequence_bias": [[[5], 2.0]]},
    {"forced_bos_token_id": 0},
    {"forced_eos_token_id": 2},
    {"force_words_ids": [[5]]},
    {"constraints": [{}]},
    {"min_new_tokens": 1},
    {"min_length": 30},
    {"exponential_decay_length_penalty": [4, 1.5]},
    {"stop_strings": ["</s>", "\n\n"]},
    {"num_beams": 4},
    {"penalty_alpha": 0.6},
    {"dola_layers": "high"},
    {"guidance_scale": 1.5},
    {"token_healing": True},
    {"watermarking_config": {}},
    {"assistant_ensemble_weight": 0.5, "use_mtp": True},
    *({name: 0.5, "do_sample": True} for name in ("typical_p", "top_h")),
    *({name: 0.001, "do_sample": True} for name in ("epsilon_cutoff", "eta_cutoff")),
]
APPLIED = "do_sample temperature top_k top_p min_p repetition_penalty eos_token_id"
OF_LENGTH_OR_COUNT = "max_length max_new_tokens max_time num_return_sequences"
OF_BEAMS = "early_stopping length_penalty num_beam_groups diversity_penalty"
OF_SPEED_OR_FORM = """use_cache cache_implementation cache_config max_cache_len low_memory use_mtp
compile_config disable_compile continuous_batching_config prefill_chunk_size speculation_type
is_assistant num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
assistant_early_exit assistant_lookbehind target_lookbehind prompt_lookup_num_tokens
max_matching_ngram_size renormalize_logits remove_invalid_values output_attentions output_scores
output_hidden_states output_logits return_dict_in_generate pad_token_id bos_token_id
decoder_start_token_id transformers_version _from_model_config"""


def test_every_generation_setting_of_transformers_is_accounted_for():
    harmless = " ".join([APPLIED, OF_LENGTH_OR_COUNT, OF_BEAMS, OF_SPEED_OR_FORM]).split()
    refused = [next(iter(settings)) for settings in CHANGING]
    assert sorted(harmless + refused) == sorted(transformers.GenerationConfig().to_dict())


@pytest.mark.parametrize("settings", CHANGING, ids=lambda settings: next(iter(settings)))
def test_a_generation_setting_that_changes_the_answer_is_refused(settings, folder):
    edit_json(folder / GENERATION, **settings)
    message = f"{GENERATION} sets {next(iter(settings))} to .*remove"
    with pytest.raises(UnsupportedModelError, match=message):
        text_settings(folder)


@pytest.mark.parametrize(
    "settings",
    [
        transformers.GenerationConfig._get_default_generation_params() | {"do_sample": True},
        {"max_new_tokens": 2048, "max_length": 4096, "cache_implementation": "hybrid"},
        {"suppress_tokens": [], "stop_strings": [], "min_new_tokens": 0, "guidance_scale": 1},
        {"do_sample": False, "typical_p": 0.5, "length_penalty": 2.0, "min_length": 1},
        {"do_sample": True, "penalty_alpha": 0.6, "token_healing": False, "num_beams": None},
    ],
)
def test_a_generation_setting_that_asks_for_nothing_is_taken(settings, folder):
    edit_json(folder / GENERATION, **settings)
    assert text_settings(folder).end_token_ids == [2]


def test_a_generation_setting_of_the_wrong_kind_is_named(folder):
    edit_json(folder / GENERATION, num_beams="4")
    with pytest.raises(BuildError, match="num_beams must be a number, not '4'"):
        text_settings(folder)


def test_a_stop_string_that_is_a_special_token_ends_the_answer(folder):
    edit_json(folder / GENERATION, stop_strings="<s>")
    assert text_settings(folder).end_token_ids == [1, 2]


def test_the_config_has_the_generation_settings_only_when_their_file_is_missing(folder):
    edit_json(folder / "config.json", repetition_penalty=1.3, do_sample=False)
    assert text_settings(folder).sampling_defaults == {}
    (folder / GENERATION).unlink()
    assert reference.load(folder).generation_config.repetition_penalty == 1.3
    assert text_settings(folder).sampling_defaults == {"repetition_penalty": 1.3, "temperature": 0}
    edit_json(folder / "config.json", no_repeat_ngram_size=3)
    with pytest.raises(UnsupportedModelError, match=r"^config\.json sets no_repeat_ngram_size"):
        text_settings(folder)


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("llama", "split_special_tokens", True),
        ("bert_embedder", "split_special_tokens", True),
        ("llama", "sanitize_control_tokens", True),
        ("bert_embedder", "truncation_side", "left"),
    ],
)
def test_a_tokenizer_setting_that_the_package_would_lose_is_refused(name, setting, value, copy_of):
    edit_json((folder := copy_of(name)) / TOKENIZER, **{setting: value})
    with pytest.raises(UnsupportedModelError, match=f"{setting}.*{TOKENIZER}"):
        text_settings(folder)


def test_a_tokenizer_that_transformers_picks_by_the_hub_id_is_picked(folder, monkeypatch):
    edit_json(folder / TOKENIZER, tokenizer_class="LlamaTokenizer")
    assert type(Checkpoint(folder).tokenizer) is transformers.LlamaTokenizer
    files = CheckpointFiles(folder)
    files.name = "deepseek-ai/deepseek-coder-1.3b-base"
    monkeypatch.setattr("aotpack.builder.source.checkpoint.CheckpointFiles", lambda *_: files)
    assert type(Checkpoint(files.name).tokenizer) is transformers.TokenizersBackend


def test_cleaning_up_spaces_is_refused_only_where_transformers_does_it(folder):
    edit_json(folder / TOKENIZER, clean_up_tokenization_spaces=True, truncation_side="left")
    ours, theirs = text_settings(folder).tokenizer, Checkpoint(folder).tokenizer
    ids = ours.encode("so , no .", add_special_tokens=False).ids
    assert ours.decode(ids) == theirs.decode(ids)
    tokenizers.word_piece().backend_tokenizer.save(str(folder / "tokenizer.json"))
    with pytest.raises(UnsupportedModelError, match="clean_up_tokenization_spaces"):
        text_settings(folder)


@pytest.mark.parametrize("tools", [None, [], [{"name": "add"}]], ids=str)
def test_the_template_for_tools_is_used_when_there_are_tools(tools, folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(
        "\n{% macro show(x) %}<{{ x | tojson }}>{% endmacro %}\n{{ show(tools) }}\n  \n"
    )
    expected = Checkpoint(folder).tokenizer.apply_chat_template(
        MESSAGES, tools=tools, add_generation_prompt=True, tokenize=False
    )
    assert rendered(folder, tools=tools) == expected
    assert ("[user]" in expected) == (tools is None)


def test_a_text_model_goes_by_its_tokenizers_template(folder):
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / TOKENIZER, chat_template="the tokenizer's")
    edit_json(folder / "chat_template.json", chat_template="the processor's")
    assert rendered(folder) == "the tokenizer's"


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_vision_model_goes_by_its_processors_template(file, copy_of):
    ((folder := copy_of("smolvlm")) / "chat_template.jinja").write_text("the tokenizer's")
    edit_json(folder / file, chat_template=file)
    theirs, _ = transformers.Idefics3Processor.get_processor_dict(folder)
    assert rendered(folder) == theirs["chat_template"] == file


@pytest.mark.parametrize(
    "changes",
    [{"merge_size": 1}, {"patch_size": 14}, {"image_processor_type": "CLIPImageProcessorFast"}],
    ids=str,
)
def test_an_image_processor_that_cuts_otherwise_is_refused(changes, copy_of):
    edit_json((folder := copy_of("qwen3_vl")) / "preprocessor_config.json", **changes)
    with pytest.raises(BuildError, match=f"{next(iter(changes))} is"):
        Checkpoint(folder)


@pytest.mark.parametrize("kind", ["Qwen2VLImageProcessorFast", "Qwen2_5_VLImageProcessor"])
def test_the_published_names_of_an_image_processor_are_taken(kind, copy_of):
    edit_json(
        (folder := copy_of("qwen3_vl")) / "preprocessor_config.json", image_processor_type=kind
    )
    assert Checkpoint(folder).vision.settings()["patch_size"] == 16


@pytest.mark.parametrize(
    ("name", "file", "changes", "warning"),
    [
        ("llama", "config.json", {"auto_map": {"AutoModel": "a.B"}}, "auto_map in config.json"),
        ("llama", "custom_generate/generate.py", {}, "custom_generate/generate.py"),
        ("bert_embedder", "config_sentence_transformers.json", {"similarity_fn_name": "dot"}, None),
        (
            "bert_embedder",
            "config_sentence_transformers.json",
            {"similarity_fn_name": "manhattan"},
            "similarity_fn_name is manhattan",
        ),
    ],
)
def test_what_transformers_applies_only_when_asked_is_told(name, file, changes, warning, copy_of):
    class Stop(Exception):
        pass

    def stage(title, total=None):
        if title.startswith("Exporting"):
            raise Stop

    ((folder := copy_of(name)) / file).parent.mkdir(exist_ok=True)
    edit_json(folder / file, **changes)
    progress, warnings = Progress(), []
    progress.warn, progress.stage = warnings.append, stage
    with pytest.raises(Stop):
        build(folder, output=folder / "out.pkg", progress=progress)
    assert [warning in told for told in warnings] == [True] * bool(warning)
