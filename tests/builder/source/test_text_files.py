"""A checkpoint's text files as Windows saves them, and vocabularies without a tokenizer.json."""

import base64
import codecs
import io
import shutil
import sys
from importlib.resources import files

import pytest
import sentencepiece
import transformers

from aotpack.builder import BuildError, build
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.text_settings import read_text_settings
from aotpack.runtime import LLM, SamplingParams
from aotpack.runtime.package import Package
from support.pooling_checkpoints import edit_json

TEXT = "The  river ran 12 miles, très vite.\n谢谢 🦜"


@pytest.fixture
def copy_of(checkpoint, tmp_path):
    return lambda name: shutil.copytree(checkpoint(name), tmp_path / "model")


def add_boms(folder):
    for file in folder.rglob("*"):
        if file.suffix in (".json", ".jinja", ".txt"):
            file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())


def all_that_is_read(folder):
    source = Checkpoint(folder)
    text = read_text_settings(source)
    return (
        source.config.to_dict(),
        source.vision and source.vision.settings(),
        source.pooling and (source.pooling.method, source.pooling.max_length),
        vars(text) | {"tokenizer": text.tokenizer.to_str()},
    )


def test_a_checkpoint_with_boms_gives_the_same_package(copy_of, tiny_package, tmp_path):
    add_boms(folder := copy_of("qwen3"))
    ours = Package.open(build(folder, output=tmp_path / "out.pkg")).manifest
    plain = Package.open(tiny_package).manifest
    assert (ours["members"], ours["model"]) == (plain["members"], plain["model"])


@pytest.mark.parametrize("name", ["qwen3_vl", "xlm_roberta_embedder"])
def test_the_files_of_processors_and_modules_may_have_boms(name, copy_of):
    expected = all_that_is_read(folder := copy_of(name))
    add_boms(folder)
    assert all_that_is_read(folder) == expected


def test_a_bom_does_not_enter_a_template(copy_of):
    ((folder := copy_of("llama")) / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/rag.jinja").write_text("{{ documents }}")
    expected = all_that_is_read(folder)
    for file in folder.rglob("*.jinja"):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert all_that_is_read(folder) == expected


def test_a_bom_does_not_enter_the_first_token(copy_of):
    vocabulary = Checkpoint(folder := copy_of("bert_embedder")).tokenizer.get_vocab()
    (folder / "tokenizer.json").unlink()
    lines = "\n".join(sorted(vocabulary, key=vocabulary.get))
    (folder / "vocab.txt").write_text(lines, encoding="utf-8-sig")
    assert read_text_settings(Checkpoint(folder)).tokenizer.get_vocab() == vocabulary


@pytest.mark.parametrize(
    ("content", "message"), [("{}".encode("utf-16"), "not UTF-8"), (b"{,}", "not valid JSON")]
)
def test_a_file_that_only_transformers_reads_is_named_when_broken(content, message, copy_of):
    ((folder := copy_of("llama")) / "tokenizer_config.json").write_bytes(content)
    with pytest.raises(BuildError, match=rf"tokenizer_config\.json is {message}"):
        read_text_settings(Checkpoint(folder))


@pytest.fixture(scope="module")
def trained():
    """A SentencePiece model with Llama's settings."""
    prose = (files("aotpack.builder.verify") / "sample.txt").read_text(encoding="utf-8")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose.splitlines()),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=475,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return model.getvalue()


@pytest.fixture
def folder(copy_of, trained):
    ((folder := copy_of("llama")) / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(trained)
    edit_json(
        folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", add_bos_token=True
    )
    return folder


def test_a_sentencepiece_model_alone_gives_the_ids_of_transformers(folder, trained, tmp_path):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    messages, params = [{"role": "user", "content": TEXT}], SamplingParams(max_tokens=1)
    with LLM(build(folder, output=tmp_path / "out.pkg")) as llm:
        (plain,), (chat,) = llm.generate(TEXT, params), llm.chat(messages, params)
    own = sentencepiece.SentencePieceProcessor(model_proto=trained).encode(TEXT, add_bos=True)
    assert plain.prompt_token_ids == theirs(TEXT)["input_ids"] == own
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert chat.prompt_token_ids == expected


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("cut", "not a whole SentencePiece model"),
        ("cut between pieces", "not a whole SentencePiece model"),
        ("empty", "not a whole SentencePiece model"),
        ("pointer", "only a Git LFS pointer"),
        ("tiktoken", "in tiktoken's format"),
    ],
)
def test_a_model_file_that_cannot_be_read_says_why(fault, message, folder, trained, monkeypatch):
    contents = {
        "cut": trained[:1001],
        "cut between pieces": trained[: 2 + trained[1]],
        "empty": b"",
        "pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:9e55\nsize 499723\n",
        "tiktoken": b"".join(b"%s %d\n" % (base64.b64encode(bytes([i])), i) for i in range(256)),
    }
    (folder / "tokenizer.model").write_bytes(contents[fault])
    monkeypatch.setitem(sys.modules, "tiktoken", None)
    with pytest.raises(BuildError, match=rf"^tokenizer\.model is {message}"):
        read_text_settings(Checkpoint(folder))


def test_a_missing_sentencepiece_is_named(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(BuildError, match=r'needs sentencepiece.*pip install "\.\[build\]"'):
        read_text_settings(Checkpoint(folder))


def test_a_vocabulary_that_the_tokenizers_class_does_not_read_is_refused(folder):
    (folder / "tokenizer.model").unlink()
    (folder / "vocab.txt").write_text("a\nb\nc\n")
    with pytest.raises(BuildError, match=r"LlamaTokenizer finds no vocabulary in vocab\.txt"):
        read_text_settings(Checkpoint(folder))
