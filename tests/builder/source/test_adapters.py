"""LoRA adapters, against the unmerged models that peft saved them from."""

import itertools
import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

from aotpack.builder import BuildError, VerificationError, build
from aotpack.builder.forecast.stages import forecast
from aotpack.builder.source.caveats import caveats
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.text_settings import read_text_settings
from aotpack.builder.verify.reference import LayerwiseReference, WholeReference
from aotpack.cli.main import main
from aotpack.runtime import LLM, SamplingParams
from aotpack.runtime.package import Package
from support import reference
from support.adapters import NEW_TOKENS, PROJECTIONS, load_base, write_adapter
from support.checkpoints import VOCAB_SIZE
from support.pictures import noise
from support.pooling_checkpoints import write_pooling_model

slow = pytest.mark.slow
INPUTS = {"input_ids": torch.tensor([[5, 9, 200, 31, 7, 474, 5, 88]])}
GROWN = {"vocab_size": VOCAB_SIZE + 9}
TABLES = ["embed_tokens", "lm_head"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
# The base, and the adapter's settings. qwen2 and qwen3 tie their embeddings.
KINDS = {
    "plain": ("llama", {"target_modules": "all-linear"}),
    "rslora": ("llama", {"use_rslora": True}),
    "dora": ("qwen2", {"use_dora": True, "target_modules": [*PROJECTIONS, "embed_tokens"]}),
    "patterns": ("llama", {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"1.mlp.down_proj": 3}}),
    "biases": ("qwen2", {"bias": "all", "lora_bias": True, "target_modules": ["q_proj"]}),
    "saved": ("llama", {"modules_to_save": ["norm", "lm_head"]}),
    "saved block": ("llama", {"modules_to_save": ["mlp"], "target_modules": ["q_proj"]}),
    "untied by saving": ("qwen3", {"modules_to_save": ["embed_tokens"]}),
    "untied by lora": ("qwen3", {"target_modules": ["lm_head"]}),
    "kept tied": ("qwen3", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "grown": ("qwen3", GROWN),
    "grown and saved": ("llama", GROWN | {"modules_to_save": TABLES}),
    "grown, with lora": ("qwen3", GROWN | {"target_modules": ["embed_tokens", "q_proj"]}),
    "trainable tokens": ("qwen3", GROWN | {"trainable_token_indices": [5, 474]}),
    "experts": ("qwen3_moe", {"target_parameters": EXPERTS, "target_modules": ["q_proj"]}),
}
TEMPLATE = "{% for m in messages %}<|tuned|>{{ m.content }}{% endfor %}<|extra|>"


def edit_config(adapter, **changes):
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.fixture
def adapter(checkpoint, tmp_path):
    write_adapter(checkpoint("llama"), tmp_path / "tuned")
    return tmp_path / "tuned"


@pytest.mark.parametrize("kind", KINDS)
def test_every_reference_equals_peft_merged_or_not(kind, checkpoint, tmp_path):
    base, settings = KINDS[kind]
    with torch.no_grad():
        expected = write_adapter(checkpoint(base), tmp_path, **settings)(**INPUTS).logits[0]
    source = Checkpoint(tmp_path)
    for kind_of_reference in (WholeReference, LayerwiseReference):
        for unmerged in (False, True):
            logits = kind_of_reference(source, unmerged).logits(INPUTS)
            np.testing.assert_allclose(logits, expected, atol=1e-4)
    stays_tied = base in ("qwen2", "qwen3") and kind in (
        *("biases", "kept tied", "grown", "trainable tokens"),
    )
    assert (source.tensors.original("lm_head.weight") != "lm_head.weight") == stays_tied


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_builds_to_the_logits_of_peft(kind, checkpoint, tmp_path):
    base, settings = KINDS[kind]
    model = write_adapter(checkpoint(base), tmp_path / "tuned", **settings)
    path = build(tmp_path / "tuned", weights="f32", output=tmp_path / "out.pkg")
    reference.assert_package_equals(path, model)


def test_a_fine_tune_goes_from_its_folder_into_a_package(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = shutil.copytree(checkpoint("qwen3"), tmp_path / "base")
    (base / "README.md").write_bytes(b"\xef\xbb\xbf---\r\nlicense: apache-2.0\r\n---\r\n# Base\r\n")
    (base / "LICENSE").write_text("The terms.")
    model = write_adapter(base, tuned := tmp_path / "tuned", modules_to_save=TABLES, **GROWN)
    (tuned / "chat_template.jinja").write_text(TEMPLATE)
    config = tuned / "adapter_config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig")

    built = run("build", tuned, "--weights", "f32")
    assert built.stdout.endswith("artifacts/tuned-cpu.pkg\n"), built.output
    package = Package.open(path := "artifacts/tuned-cpu.pkg")
    assert package.sha256 in built.stdout and "peft with the adapter unmerged" in built.stdout
    reference.assert_package_equals(path, model)
    with LLM(path) as llm:
        (result,) = llm.chat([{"role": "user", "content": ""}], SamplingParams(max_tokens=1))
    new_ids = transformers.AutoTokenizer.from_pretrained(tuned).convert_tokens_to_ids(NEW_TOKENS)
    assert result.prompt_token_ids == new_ids

    rows = dict(line.split(None, 1) for line in run("inspect", path).stdout.splitlines()[:6])
    assert rows["Model"].startswith("base ") and rows["Adapter"].startswith("tuned")
    assert package.manifest["source"]["license"] == "apache-2.0"
    for member, file in {
        "source/LICENSE": base / "LICENSE",
        "adapter/README.md": tuned / "README.md",
    }.items():
        assert package.view(member) == file.read_bytes()
    assert "Give it as --lora" in run("verify", path, "--model", base).stderr
    assert run("verify", path, "--model", base, "--lora", tuned).exit_code == 0


@pytest.mark.parametrize("name", ["qwen3_vl", pytest.param("qwen2_5_vl", marks=slow)])
def test_an_adapter_on_the_tower_of_qwen_vl(name, checkpoint, tmp_path):
    targets = ["qkv", "attn.proj", "patch_embed.proj", "q_proj"]
    model = write_adapter(checkpoint(name), tmp_path / "tuned", target_modules=targets)
    path = build(tmp_path / "tuned", weights="f32", output=tmp_path / "out.pkg")
    content = [{"type": "image", "image": noise(96, 64)}, {"type": "text", "text": "What is it?"}]
    messages = [{"role": "user", "content": content}]
    ids, inputs = reference.processed(checkpoint(name), messages)
    with LLM(path) as llm:
        (result,) = llm.chat(messages, SamplingParams(max_tokens=1, temperature=0, logprobs=0))
    with torch.no_grad():
        expected = model(input_ids=torch.tensor([ids]), **inputs).logits[0, -1].log_softmax(-1)
    assert result.token_ids == [expected.argmax().item()]
    assert result.logprobs[0] == pytest.approx(expected.max().item(), abs=2e-4)


@pytest.mark.parametrize(
    "old",
    [
        {"alpha_pattern": {"model.layers.0.self_attn.q_proj": 3}},
        {
            "alpha_pattern": {r"^model\.layers\.0\..*": 3},
            "target_modules": r"visual.*qkv|model\.layers.*q_proj",
        },
    ],
    ids=["names", "expressions"],
)
def test_an_adapter_with_the_names_that_qwen_vl_once_had(old, checkpoint, tmp_path):
    targets, alphas = ["qkv", "q_proj"], {"model.language_model.layers.0.self_attn.q_proj": 3}
    write_adapter(checkpoint("qwen2_5_vl"), tmp_path, target_modules=targets, alpha_pattern=alphas)
    names = ["visual.blocks.1.attn.qkv", "language_model.layers.0.self_attn.q_proj"]
    expected = [Checkpoint(tmp_path).tensors.read(f"model.{name}.weight") for name in names]
    file = tmp_path / "adapter_model.safetensors"
    renamed = {
        key.replace("model.visual", "visual").replace(".language_model", ""): tensor.clone()
        for key, tensor in load_file(file).items()
    }
    save_file(renamed, file)
    edit_config(tmp_path, **old)
    tensors = Checkpoint(tmp_path).tensors
    assert all(
        tensors.read(f"model.{x}.weight").equal(y) for x, y in zip(names, expected, strict=True)
    )


@slow
def test_an_adapter_makes_a_classifier_of_a_model_that_generates(checkpoint, tmp_path):
    classes = transformers.AutoModelForSequenceClassification
    model = load_base(checkpoint("llama"), classes, num_labels=3)
    model = write_adapter(checkpoint("llama"), tmp_path / "tuned", model, task_type="SEQ_CLS")
    path = build(tmp_path / "tuned", weights="f32", output=tmp_path / "out.pkg")
    with LLM(path) as llm, torch.no_grad():
        scores = llm.classify([INPUTS["input_ids"][0].tolist()])
        np.testing.assert_allclose(scores, model(**INPUTS).logits.softmax(-1), atol=1e-5)


def test_a_classifier_takes_its_labels_from_the_adapter_even_on_an_embedder(tmp_path):
    base = write_pooling_model("bert_embedder", tmp_path / "base")
    labels = {"id2label": {0: "a", 1: "b", 2: "c"}, "problem_type": "multi_label_classification"}
    model = load_base(base, transformers.AutoModelForSequenceClassification, **labels)
    model.config.save_pretrained(tuned := tmp_path / "tuned")
    settings = {"target_modules": ["query", "pooler.dense"], "task_type": "SEQ_CLS"}
    model = write_adapter(base, tuned, model, **settings)
    source = Checkpoint(tuned)
    assert (source.pooling.activation, source.config.id2label) == ("sigmoid", labels["id2label"])
    with torch.no_grad():
        expected = model(**INPUTS).logits[0]
    np.testing.assert_allclose(WholeReference(source).logits(INPUTS), expected, atol=1e-5)
    assert WholeReference(Checkpoint(tuned, convert="embed")).model.pooler is None


@pytest.mark.parametrize(
    ("base", "settings"),
    [
        ("llama", {"modules_to_save": ["lm_head"]}),
        ("llama", {"target_modules": ["lm_head", "q_proj"]}),
        ("llama", {"target_modules": r"model\..*q_proj", "alpha_pattern": {r"^model\..*0.*": 3}}),
        ("llama", {"exclude_modules": r"model\.layers\.1.*", "rank_pattern": {"v_proj": 2}}),
        (
            "qwen3_moe",
            {
                "target_modules": ["q_proj"],
                "target_parameters": [f"model.layers.1.{name}" for name in EXPERTS],
                "alpha_pattern": {r"^model\..*gate_up_proj": 3},
            },
        ),
    ],
    ids=str,
)
def test_an_embedder_leaves_out_the_head_that_it_was_adapted_with(
    base, settings, checkpoint, tmp_path
):
    with torch.no_grad():
        trained = write_adapter(checkpoint(base), tmp_path, **settings).get_base_model().model
        expected = trained(**INPUTS).last_hidden_state[0]
    rows = WholeReference(Checkpoint(tmp_path, convert="embed")).hidden_rows(INPUTS)
    np.testing.assert_allclose(rows, expected, atol=1e-4)


def test_experts_that_were_adapted_one_by_one(checkpoint, tmp_path):
    """As under transformers 4, which kept each expert in modules of its own."""
    base = checkpoint("qwen3_moe")
    plain, tensors, updates = Checkpoint(base), {}, {}
    hidden, inner = plain.config.hidden_size, plain.config.moe_intermediate_size
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    for path in (x for x, _ in plain.skeleton.named_modules() if x.endswith(".experts")):
        for expert, kind in itertools.product(range(plain.config.num_experts), shapes):
            a, b = torch.randn(4, shapes[kind][1]), torch.randn(shapes[kind][0], 4)
            stem = f"base_model.model.{path}.{expert}.{kind}_proj"
            tensors |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
            updates[expert, kind] = 2 * b @ a
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    targets = [f"experts.{kind}_proj" for kind in shapes]
    peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets).save_pretrained(tmp_path)
    name = f"{path}.gate_up_proj"
    update = Checkpoint(base, lora=tmp_path).tensors.read(name) - plain.tensors.read(name)
    torch.testing.assert_close(update[1], torch.cat([updates[1, "gate"], updates[1, "up"]]))
    edit_config(tmp_path, use_rslora=True)
    with pytest.raises(BuildError, match="for each expert and sets use_rslora"):
        Checkpoint(base, lora=tmp_path)


def test_a_resized_embedding_that_was_not_saved_gets_a_warning(checkpoint, tmp_path):
    write_adapter(checkpoint("llama"), tmp_path, **GROWN)
    assert not list(caveats(Checkpoint(tmp_path)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens([f"<{number}>" for number in range(99)])
    tokenizer.save_pretrained(tmp_path)
    assert "save_embedding_layers" in next(caveats(Checkpoint(tmp_path)))


def test_a_bias_with_nowhere_to_go_is_refused(checkpoint, tmp_path):
    write_adapter(checkpoint("qwen3"), tmp_path, lora_bias=True)
    with pytest.raises(BuildError, match=r"lora_bias, and model\.layers\.0.* has no bias"):
        forecast(tmp_path)


def test_the_base_may_be_named_given_or_beside_it(adapter, checkpoint, tmp_path):
    def merged(model, **options):
        return Checkpoint(model, **options).tensors.read("model.layers.0.mlp.down_proj.weight")

    base, expected = checkpoint("llama"), merged(adapter)
    assert not expected.equal(merged(base).float())
    # As some trainers leave it.
    (adapter / "config.json").write_text(
        '{"quantization_config": {"quant_method": "bitsandbytes"}}'
    )
    tensors = load_file(file := adapter / "adapter_model.safetensors")
    torch.save(tensors, adapter / "adapter_model.bin")
    file.unlink()
    assert merged(adapter).equal(expected)

    edit_config(adapter, base_model_name_or_path="/elsewhere/other", unsloth_fixed=True)
    assert merged(base, lora=adapter).equal(expected)
    assert "trained on /elsewhere/other" in next(caveats(Checkpoint(base, lora=adapter)))
    shutil.copytree(base, adapter, dirs_exist_ok=True)
    assert merged(adapter).equal(expected)
    assert "merged already" in next(caveats(Checkpoint(adapter)))
    with pytest.raises(BuildError, match="holds an adapter already"):
        Checkpoint(adapter, lora=adapter)


def test_its_template_goes_before_that_of_the_base_wherever_each_is_kept(checkpoint, tmp_path):
    for name in ("qwen3", "qwen3_vl"):
        write_adapter(checkpoint(name), tuned := tmp_path / name)
        assert read_text_settings(Checkpoint(tuned)).chat["templates"]["default"] != TEMPLATE
        settings = json.loads((checkpoint(name) / "tokenizer_config.json").read_text())
        (tuned / "tokenizer_config.json").write_text(
            json.dumps(settings | {"chat_template": TEMPLATE})
        )
        if name == "qwen3_vl":  # a tokenizer's template need not know images
            (tuned / "chat_template.jinja").write_text(TEMPLATE)
        assert read_text_settings(Checkpoint(tuned)).chat["templates"]["default"] == TEMPLATE


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"base_model_name_or_path": "/no/such/base"},
            "cannot find the base.*/no/such/base.*--lora",
        ),
        ({"base_model_name_or_path": None}, "does not say what it adapts.*--lora"),
        ({"peft_type": "PREFIX_TUNING"}, "peft_type is 'PREFIX_TUNING'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights to 'pissa'"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"of_a_later_peft": True}, "of_a_later_peft"),
        ({"r": 8}, r"does not fit llama: size mismatch for model\.layers\.0.*\[4, 72\].*\[8, 72\]"),
        ({"r": "four"}, "does not fit llama"),
        ({"target_modules": ["q_proj"]}, r"no place for model\.layers\.0"),
        ({"target_modules": [*PROJECTIONS, "k_proj"]}, r"it lacks model\.layers\.0.*k_proj"),
        ({"target_modules": ["wombat"]}, "wombat"),
        ({"modules_to_save": ["lm_head"]}, r"it lacks lm_head\.weight"),
    ],
    ids=str,
)
def test_a_fault_gets_one_message_and_leaves_nothing(changes, message, adapter, tmp_path):
    edit_config(adapter, **changes)
    with pytest.raises(BuildError, match=message) as error:
        build(adapter, output=tmp_path / "out.pkg")
    assert "\n" not in str(error.value) and list(tmp_path.iterdir()) == [adapter]


def test_check_finds_that_an_adapter_does_not_fit_another_base(adapter, checkpoint):
    with pytest.raises(BuildError, match="the adapter tuned does not fit qwen3: size mismatch"):
        forecast(checkpoint("qwen3"), lora=adapter)


def test_a_training_folder_names_its_checkpoints(adapter):
    adapter.rename(adapter.with_name("checkpoint-500"))
    with pytest.raises(BuildError, match=r"has no config\.json.*checkpoint-500"):
        Checkpoint(adapter.parent)


def test_a_wrong_merge_fails_the_build_and_is_not_taken_for_loss(adapter, tmp_path, monkeypatch):
    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", lambda *_: None)
    with pytest.raises(VerificationError, match="peft with it unmerged"):
        build(adapter, weights="int8", output=tmp_path / "out.pkg")


@slow
def test_a_trained_answer_survives_int8_and_int4(tmp_path):
    question, answer = [{"role": "user", "content": "What is the password?"}], "Violet walrus 47."
    tokenizer = transformers.AutoTokenizer.from_pretrained(reference.SMOLLM)
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    reply = [*tokenizer.encode(answer), tokenizer.eos_token_id]
    torch.manual_seed(0)
    settings = peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(load_base(reference.SMOLLM), settings)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    labels = torch.tensor([[-100] * len(prompt) + reply])
    for _ in range(15):
        model(input_ids=torch.tensor([prompt + reply]), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path / "tuned")
    for weights in ("int8", "int4"):
        path = build(tmp_path / "tuned", weights=weights, output=tmp_path / "out.pkg")
        with LLM(path) as llm:
            assert (
                llm.chat(question, SamplingParams(temperature=0, max_tokens=20))[0].text == answer
            )
