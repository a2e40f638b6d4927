"""`--language-model-only`, on checkpoints whose tower has an adapter or has none."""

import json
import shutil

import numpy as np
import pytest
import transformers
from click.testing import CliRunner
from tokenizers import processors

from aotpack.builder import Progress, build
from aotpack.builder.errors import BuildError, UnsupportedModelError
from aotpack.builder.source.vision import ADAPTERS
from aotpack.cli.main import main
from aotpack.runtime import LLM, SamplingParams
from aotpack.runtime.errors import RequestError
from aotpack.runtime.package import Package
from support import reference
from support.checkpoints import edit_tensors
from support.pictures import user
from support.tower_checkpoints import PARTS_ONLY, TOWER_MODELS, without_timm, write_tower_model

_FAST = ("llava", "gemma3")
_NAMES = [*TOWER_MODELS, "qwen2_5_vl", "qwen3_vl_moe", "qwen3_5", "smolvlm"]


class Warnings(Progress):
    def __init__(self):
        self.given = []

    def warn(self, message):
        self.given.append(message)


def build_text_half(folder, path, **options):
    progress = Warnings()
    build(
        folder, weights="f32", output=path, language_model_only=True, progress=progress, **options
    )
    return progress.given


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return write_tower_model("llava", tmp_path_factory.mktemp("llava"))


@pytest.mark.parametrize(
    "name", [x if x in _FAST else pytest.param(x, marks=pytest.mark.slow) for x in _NAMES]
)
def test_a_text_half_equals_the_whole_model_on_text(name, checkpoint, tmp_path):
    is_own = name in TOWER_MODELS
    folder = write_tower_model(name, tmp_path / "model") if is_own else checkpoint(name)
    assert build_text_half(folder, tmp_path / "text.pkg") == []
    manifest = Package.open(tmp_path / "text.pkg").manifest
    assert list(manifest["programs"]) == ["decoder"] and manifest["verification"]["verified"]

    ids = list(range(435, 475))  # which has the tokens that stand for images
    with without_timm():
        expected = reference.logits(folder, ids)
    with LLM(tmp_path / "text.pkg") as llm:
        np.testing.assert_allclose(llm.logits(ids), expected, atol=2e-4)
        (reply,) = llm.chat([{"role": "user", "content": "Hello"}], SamplingParams(max_tokens=1))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert "Hello" in tokenizer.decode(reply.prompt_token_ids)


def test_the_commands_take_the_flag_and_the_processors_template_takes_text(llava, tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(main, list(map(str, arguments)))
        assert result.exit_code == 0, result.output
        return result.output

    path = tmp_path / "text.pkg"
    assert "builds for cpu" in run("check", llava, "--language-model-only")
    run("build", llava, "--language-model-only", "-o", path)
    assert "executed" in run("verify", path, "--model", llava)

    texts = ["a"] * 257  # more than one batch of them
    turns = [{"role": "user", "content": [{"type": "text", "text": text}]} for text in texts]
    expected = transformers.AutoTokenizer.from_pretrained(llava).apply_chat_template(
        turns, chat_template=PARTS_ONLY, add_generation_prompt=True
    )
    with LLM(path) as llm:
        inputs = llm._frontend.prompts
        plain = [{"role": "user", "content": text} for text in texts]
        assert inputs.from_messages(plain).token_ids == expected["input_ids"]
        assert inputs.from_messages(turns).token_ids == expected["input_ids"]
        with pytest.raises(RequestError, match="only text"):
            llm.chat([{"role": "user", "content": [{"type": "image", "image": b""}]}])


@pytest.mark.parametrize("opening", ["", pytest.param("{{ bos_token }}", marks=pytest.mark.slow)])
def test_a_chat_has_one_start_token_whether_or_not_the_template_writes_it(opening, llava, tmp_path):
    folder, template = shutil.copytree(llava, tmp_path / "model"), opening + PARTS_ONLY
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, bos_token="<|im_start|>")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<|im_start|> $A", special_tokens=[("<|im_start|>", tokenizer.bos_token_id)]
    )
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(), tokenizer, patch_size=14, chat_template=template
    )
    (expected,) = processor.apply_chat_template(
        user("Hi"), add_generation_prompt=True, tokenize=True
    )
    build_text_half(folder, tmp_path / "text.pkg", verify=False)
    with LLM(tmp_path / "text.pkg") as llm:
        ids = llm.chat(user("Hi"), SamplingParams(max_tokens=1))[0].prompt_token_ids
    assert ids == expected and ids.count(tokenizer.bos_token_id) == 1


def test_an_unknown_tower_is_refused_with_the_flag_and_the_known_families(llava, tmp_path):
    with pytest.raises(UnsupportedModelError, match="--language-model-only") as refusal:
        build(llava, output=tmp_path / "whole.pkg")
    assert ", ".join(ADAPTERS) in str(refusal.value)


@pytest.mark.slow
def test_only_the_decoders_tensors_must_be_there(llava, tmp_path):
    def without(part):
        def drop(tensors):
            names = [name for name in tensors if part in name]
            assert names
            for name in names:
                del tensors[name]

        return edit_tensors(shutil.copytree(llava, tmp_path / part), drop)

    assert build_text_half(without("vision_tower"), tmp_path / "text.pkg") == []
    with pytest.raises(BuildError, match=r"lacks the tensor .*up_proj"):
        build_text_half(without("up_proj"), tmp_path / "text.pkg")


@pytest.mark.slow
def test_a_text_half_can_be_an_embedder(llava, tmp_path):
    assert build_text_half(llava, tmp_path / "text.pkg", convert="embed") == []
    assert Package.open(tmp_path / "text.pkg").manifest["verification"]["cosine"] > 0.9999


@pytest.mark.slow
def test_the_flag_changes_nothing_in_a_text_model(checkpoint, package, tmp_path):
    build_text_half(checkpoint("llama"), tmp_path / "text.pkg")
    assert Package.open(tmp_path / "text.pkg").sha256 == Package.open(package("llama")).sha256
