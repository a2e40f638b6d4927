"""Whole packages against transformers."""

import numpy as np
import pytest
import transformers

from aotpack.builder import build
from aotpack.builder.conformance.model_checks import check_model, five_ways, prompts_for
from aotpack.runtime import LLM, SamplingParams
from aotpack.runtime.package import Package
from support import reference
from support.checkpoints import TEXT_MODELS, write_text_model
from support.reference import SMOLLM

FAMILIES = ["llama", "qwen2", "qwen3", "mistral", "phi3", "gemma3", "qwen3_moe"]


@pytest.mark.parametrize("name", [*TEXT_MODELS, pytest.param(SMOLLM, marks=pytest.mark.slow)])
def test_f32_equals_transformers_in_every_way(name, checkpoint, package):
    reference.assert_every_way_equals_transformers(package(name), checkpoint(name))


@pytest.mark.slow
def test_a_model_whose_head_is_named_decoder_equals_transformers(tmp_path):
    ids = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
    folder = write_text_model("modernbert-decoder", tmp_path / "model", local_attention=18, **ids)
    path = build(folder, weights="f32", output=tmp_path / "out.pkg")
    reference.assert_every_way_equals_transformers(path, folder)


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        *((name, "int8") for name in FAMILIES),
        ("llama", "bf16"),
        pytest.param(SMOLLM, "int8", marks=pytest.mark.slow),
    ],
)
def test_rounded_formats_give_identical_logits_in_every_way(name, weights, package):
    results = five_ways(package(name, weights), prompts_for(package(name, weights)))
    for way, outputs in results.items():
        assert outputs == results["alone"], way


@pytest.mark.parametrize("name", ["phi3", "qwen3_moe"])
def test_int8_passes_the_conformance_suite(name, checkpoint, package):
    check_model(package(name, "int8"), checkpoint(name))


def test_the_conformance_suite_fails_a_package_of_another_model(checkpoint, package):
    with pytest.raises(AssertionError, match="alone"):
        check_model(package("qwen2", "int8"), checkpoint("qwen3"))


def test_whole_rows_of_logits_do_not_depend_on_chunks_or_threads(smollm_package):
    prompt = list(range(1000, 1150))
    with (
        LLM(smollm_package) as whole,
        LLM(smollm_package, max_num_batched_tokens=13, threads=3) as cut,
    ):
        assert np.array_equal(whole.logits(prompt), cut.logits(prompt))


@pytest.mark.parametrize("name", ["llama", "qwen2", SMOLLM])
def test_chat_gives_the_prompt_ids_of_transformers(name, checkpoint, package):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "{{ 7 * 7 }} a🦜鬱"},
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint(name))
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    with LLM(package(name, "int8")) as llm:
        (chat,) = llm.chat(messages, SamplingParams(max_tokens=1))
        (plain,) = llm.generate("a text", SamplingParams(max_tokens=1))
    assert chat.prompt_token_ids == expected
    assert plain.prompt_token_ids == tokenizer("a text")["input_ids"]
    if name == "llama":
        assert expected.count(tokenizer.bos_token_id) == 1


def test_a_real_model_answers_in_int8_and_records_a_small_loss(smollm_package):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with LLM(smollm_package) as llm:
        assert "Paris" in llm.chat(question, SamplingParams(temperature=0, max_tokens=12))[0].text
    record = Package.open(smollm_package).manifest["verification"]
    assert 0 < record["kl_divergence"] < 0.01
    assert record["top1_agreement"] > 0.9
