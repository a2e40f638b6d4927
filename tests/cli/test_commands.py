import json
import re

import pytest
from click.testing import CliRunner
from PIL import Image

from aotpack.cli.main import main
from aotpack.runtime import LLM, SamplingParams
from support.packages import altered

GREEDY = ["--temperature", "0", "--max-tokens", "6"]


def aotpack(*arguments, stdin=None):
    return CliRunner().invoke(main, list(map(str, arguments)), input=stdin, catch_exceptions=False)


def answer(path, *contents):
    messages = [
        {"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)
    ]
    with LLM(path) as llm:
        return llm.chat(messages, SamplingParams(temperature=0, max_tokens=6, logprobs=0))[0]


def test_build_shows_its_stages_and_its_verification(checkpoint, tmp_path):
    result = aotpack("build", checkpoint("qwen3"), "--weights", "bf16", "-o", tmp_path / "a b.pkg")
    assert "Exporting" in result.stderr and "KL divergence" in result.stdout
    assert result.stdout.splitlines()[-1] == str(tmp_path / "a b.pkg")
    assert (
        json.loads(aotpack("inspect", tmp_path / "a b.pkg", "--json").stdout)["weights"] == "bf16"
    )


def test_generate_applies_the_chat_template(tiny_package):
    expected = answer(tiny_package, "Hello")
    printed = json.loads(aotpack("generate", tiny_package, "Hello", *GREEDY, "--json").stdout)
    for name in ("text", "prompt_token_ids", "token_ids", "logprobs"):
        assert printed[name] == getattr(expected, name)
    assert aotpack("generate", tiny_package, "Hello", *GREEDY).stdout == expected.text + "\n"
    raw = json.loads(aotpack("generate", tiny_package, "H", *GREEDY, "--json", "--raw").stdout)
    assert len(raw["prompt_token_ids"]) == 1


def test_generate_and_chat_take_images(package, tmp_path):
    path, picture = package("qwen3_vl"), tmp_path / "a.png"
    Image.new("RGB", (70, 40), "red").save(picture)
    expected = answer(path, [{"type": "image", "image": picture}, {"type": "text", "text": "a"}])
    assert (
        aotpack("generate", path, "a", "--image", picture, *GREEDY).stdout == expected.text + "\n"
    )
    assert (
        aotpack("chat", path, *GREEDY, stdin=f"/image {picture}\na\n").stdout
        == expected.text + "\n"
    )


@pytest.mark.parametrize("name", ["~no-such-user/a.png", "a\0.png"], ids=["home", "null"])
def test_an_image_path_that_cannot_be_is_one_message(name, package):
    result = aotpack("chat", package("qwen3_vl"), stdin=f"/image {name}\na\n")
    assert result.exit_code == 1 and "cannot use the image" in result.stderr


def test_chat_remembers_until_it_is_cleared(tiny_package):
    first = answer(tiny_package, "a").text
    second = answer(tiny_package, "a", first, "b").text
    result = aotpack("chat", tiny_package, *GREEDY, stdin="a\n\nb\n/clear\na\n")
    assert result.stdout == f"{first}\n{second}\n{first}\n"


def test_embed_prints_a_vector_for_each_argument_or_line(package):
    path, texts = package("bert_embedder"), ["the cat", "", "a " * 200]
    with LLM(path) as llm:
        expected = llm.embed(texts, truncate_prompt_tokens=-1).tolist()
    cut = ("--truncate-prompt-tokens", -1)
    for given, stdin in [(texts, None), ((), "\n".join(texts))]:
        printed = aotpack("embed", path, *cut, *given, stdin=stdin).stdout
        assert [json.loads(line) for line in printed.splitlines()] == expected
    assert "it has 202 tokens" in aotpack("embed", path, *texts).stderr


def test_embed_names_a_text_that_is_too_long_as_a_person_counts(package):
    path, long = package("bert_embedder"), "a " * 200
    for lines in (2, 1030):
        message = aotpack("embed", path, stdin="a\n" * lines + long).stderr
        assert f"line {lines + 1} is too long" in message and "--truncate-prompt-tokens" in message
    assert "text 2 is too long" in aotpack("embed", path, "a", long).stderr


def test_chat_reads_a_piped_file_with_a_byte_order_mark(tiny_package):
    clean, marked = (
        aotpack("chat", tiny_package, *GREEDY, stdin="/clear\nHi\n".encode(encoding)).stdout
        for encoding in ("utf-8", "utf-8-sig")
    )
    assert marked == clean != ""


def test_embed_reads_lines_as_editors_save_them_and_refuses_other_encodings(package):
    path, text = package("qwen3_embedder"), "the cat\ncafé\n"  # its tokenizer drops nothing
    expected = aotpack("embed", path, *text.splitlines()).stdout
    for ending in ("\n", "\r\n", "\r"):
        saved = text.replace("\n", ending).encode("utf-8-sig")
        assert aotpack("embed", path, stdin=saved).stdout == expected != ""
    for encoding, line in [("cp1252", 2), ("utf-16", 1), ("utf-16-le", 1)]:
        result = aotpack("embed", path, stdin=text.encode(encoding))
        assert result.exit_code == 1 and f"line {line} is not UTF-8" in result.stderr


def test_the_other_commands_know_a_pooling_package(package):
    path = package("bert_reranker")
    assert "classify, score" in aotpack("inspect", path).stdout
    assert "recorded hidden rows" in aotpack("verify", path).stdout
    for arguments in (("generate", path, "a"), ("chat", path), ("embed", path, "a")):
        result = aotpack(*arguments)
        assert result.exit_code == 1 and "its tasks are: classify, score" in result.stderr


def test_inspect_says_whether_prefixes_are_cached(package, tiny_package):
    assert re.search("Prefix caching +on", aotpack("inspect", tiny_package).stdout)
    assert re.search(
        "Prefix caching +on, from snap", aotpack("inspect", package("qwen3_next")).stdout
    )


def test_speculation_is_a_flag_that_changes_no_answer(tiny_package):
    command = ("generate", tiny_package, "a a a a", *GREEDY, "--json")
    flag = ("--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3}')
    assert aotpack(*command, *flag).stdout == aotpack(*command).stdout != ""


def test_inspect_runs_no_native_code(tiny_package, monkeypatch):
    monkeypatch.setattr("aotpack.targets.cpu.run.native.load", None)
    printed = aotpack("inspect", tiny_package).stdout
    assert all(fact in printed for fact in ("Qwen3ForCausalLM", "int8", "executed", "Top-1"))


def test_verify_holds_a_package_to_its_record_or_to_a_model(tiny_package, checkpoint, tmp_path):
    assert "recorded logits" in aotpack("verify", tiny_package).stdout
    assert "KL divergence" in aotpack("verify", tiny_package, "--model", checkpoint("qwen3")).stdout
    assert aotpack("verify", tiny_package, "--model", checkpoint("qwen2")).exit_code == 1
    other = altered(
        tiny_package, tmp_path / "a.pkg", lambda m: m["verification"]["sample"]["logits"].reverse()
    )
    assert "the limit is" in aotpack("verify", other).stderr


@pytest.mark.parametrize(
    ("arguments", "code", "named"),
    [
        (["generate", "absent.pkg", "a"], 1, "absent.pkg"),
        (["inspect", "."], 1, "cannot read ."),
        (["build", "./no/such/folder"], 1, "./no/such/folder"),
        (["generate", "PACKAGE", "a " * 600], 1, "too long"),
        (["generate", "PACKAGE", "a", "--image", "a.png"], 1, "no images"),
        (["chat", "PACKAGE", "--max-model-len", "500", "--kv-cache-memory", "20K"], 1, "too small"),
        (["generate", "PACKAGE", "a", "--temperature", "-1"], 2, "--temperature"),
        (["generate", "PACKAGE", "a", "--kv-cache-memory", "lots"], 2, "--kv-cache-memory"),
        (["generate", "PACKAGE", "a", "--speculative-config", "{"], 2, "--speculative-config"),
    ],
)
def test_a_failure_is_one_message_and_an_exit_code(arguments, code, named, tiny_package):
    result = aotpack(*(tiny_package if word == "PACKAGE" else word for word in arguments))
    assert (result.exit_code, result.stdout) == (code, "")
    assert named in result.stderr.splitlines()[-1]
