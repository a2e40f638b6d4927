"""A `vllm serve` command line, as far as it goes before a package is loaded."""

import codecs
import shlex
import shutil
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from aotpack.cli.main import main
from aotpack.runtime.package import Package
from aotpack.runtime.server import serve


@pytest.fixture
def run(monkeypatch, tiny_package, tmp_path):
    """Gives what the server would have got, or the error. a.pkg is an int8 package for cpu."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(tiny_package, "a.pkg")
    (tmp_path / "FILE").touch()
    monkeypatch.setattr(serve, "set_up_log", lambda: None)

    def get(line, opens=False):
        got = SimpleNamespace(error=None)

        def record(sources, engine, options):
            got.files, got.engine, got.options = [x.location for x in sources], engine, options
            for source in sources if opens else ():
                source.open()

        monkeypatch.setattr(serve, "serve", record)
        result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
        got.error = result.stderr if result.exit_code else None
        return got

    return get


@pytest.mark.parametrize(
    ("line", "files", "keys"),
    [
        ("run --api-key K FILE", ["FILE"], ("K",)),
        ("run --api-key K FILE --port 1", ["FILE"], ("K",)),
        ("run --api-key K --api-key L FILE", ["FILE"], ("K", "L")),
        ("run --api-key K L FILE", ["FILE"], ("K", "L")),
        ("serve FILE --api-key K L --port 1", ["FILE"], ("K", "L")),
        ("run --api-key=K L a.pkg b.pkg", ["a.pkg", "b.pkg"], ("K", "L")),
        ("run --api-key K https://h/a.pkg?v=2 b.pkg", ["https://h/a.pkg?v=2", "b.pkg"], ("K",)),
        (f"run --api-key K {__file__} b.pkg", [__file__, "b.pkg"], ("K",)),
        ("run --api_key -a_b --model=FILE", ["FILE"], ("-a_b",)),
        ("run --api-key x.pkg -- -file", ["-file"], ("x.pkg",)),
    ],
)
def test_a_list_takes_words_and_leaves_the_file(line, files, keys, run):
    got = run(line)
    assert (got.error, got.files, got.options.api_key) == (None, files, keys)


@pytest.mark.parametrize(
    ("given", "tokens"),
    [("4k", 4000), ("4K", 4096), ("25.6k", 25_600), ("auto", None), ("-1", None)],
)
def test_max_model_len_takes_vllms_forms(given, tokens, run):
    assert run(f"serve a.pkg --max-model-len {given}").engine.max_model_len == tokens


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        *((f"--max-model-len {x}", "such as 4096") for x in ("0", "k", "infk", "nank", "4kb")),
        ("--mm-processor-kwargs '{\"size\": 1}'", "numbers for min_pixels"),
        ("--port", "requires an argument"),
        ("--gpu-memory-utilization 0", "--gpu-memory-utilization"),
        ("--gpu-memory-utilization nan", "--gpu-memory-utilization"),
        ("--chat-template missing.jinja", "cannot read missing.jinja"),
        ("--generation-config vllm", "--generation-config"),
        ("--no-such-flag", "No such option"),
        ("b.pkg --sha256 00", "needs 2 digests"),
    ],
)
def test_a_wrong_flag_is_named(flags, words, run):
    assert words in run(f"serve a.pkg {flags}").error


def test_a_key_is_never_taken_for_the_file(run):
    error = run("serve --api-key secret1 secret2").error
    assert "Missing argument" in error and "secret" not in error
    got = run("serve --served-model-name a b other --api-key K L")
    assert (got.files, got.options.served_model_name) == (["other"], ("a", "b"))


@pytest.mark.parametrize("limits", [" image=5,video=0", ".image 5 --limit_mm_per_prompt.video=0"])
def test_media_flags_take_vllms_forms(limits, run):
    more = """--mm-processor-kwargs '{"max_pixels": 9}' --max-num-batched-tokens 8k -pp 1"""
    engine = run(f"serve a.pkg --limit-mm-per-prompt{limits} {more}").engine
    assert engine.limit_mm_per_prompt == {"image": 5, "video": 0}
    assert (engine.max_pixels, engine.max_num_batched_tokens) == (9, 8000)


def test_a_folder_finds_the_package_that_was_built_of_it(run, checkpoint, tmp_path):
    (tmp_path / "artifacts").mkdir()
    shutil.copy("a.pkg", "artifacts")
    got = run(f"serve --api-key K {checkpoint('qwen3')} b.pkg")
    assert (got.files, got.options.api_key) == (["artifacts/a.pkg", "b.pkg"], ("K",))


def test_a_template_comes_from_a_file_as_it_was_saved_or_from_the_line(run, tmp_path):
    (tmp_path / "a.jinja").write_bytes(codecs.BOM_UTF8 + "{{ messages }}é\r\n".encode())
    assert run("serve a.pkg --chat-template a.jinja").engine.chat_template == "{{ messages }}é\n"
    assert run("serve a.pkg --chat-template '{{ x }}'").engine.chat_template == "{{ x }}"


def test_flags_that_need_nothing_pass_with_one_line(run, caplog):
    caplog.set_level("INFO", "aotpack")
    flags = "--enforce-eager --dtype auto --enable-auto-tool-choice --tool-call-parser hermes -tp 1"
    got = run(f"serve a.pkg {flags} --quantization fp8 --kv-cache-dtype auto --seed 3", opens=True)
    assert (got.error, got.engine.seed) == (None, 3)
    (line,) = caplog.messages
    assert "--enforce-eager" in line and "--tool-call-parser" in line and "--seed" not in line


@pytest.mark.parametrize(
    ("flag", "build_flags"),
    [
        ("--tensor-parallel-size 4", "--target tpu --weights int8 --tensor-parallel-size 4"),
        ("-q awq_marlin", "--target cpu --weights int4"),
        ("--kv-cache-dtype fp8", "--target cpu --weights int8 --kv-cache-dtype int8"),
        ("--enable-lora", "--target cpu --weights int8 --lora ADAPTER"),
        ("--lora-modules a=b/c", "--target cpu --weights int8 --lora b/c"),
        ("--convert embed --runner generate", "--target cpu --weights int8 --convert embed"),
        ("--dtype float32", "--target cpu --weights f32"),
        ("--runner pooling", "--target cpu --weights int8 --convert embed"),
    ],
)
def test_a_flag_that_the_package_was_not_built_for_gives_the_build_command(flag, build_flags, run):
    model = Package.open("a.pkg").manifest["source"]["model"]
    error = run(f"serve a.pkg {flag}", opens=True).error
    assert error.splitlines()[-1].strip() == f"aotpack build {model} {build_flags}"


def test_a_models_name_finds_the_package_that_was_built_of_it(run, tmp_path, monkeypatch):
    monkeypatch.setattr("aotpack.cli.run_arguments.default_name", lambda _: "owner/model")
    assert "aotpack build owner/model" in run("serve owner/model").error
    (tmp_path / "artifacts").mkdir()
    (tmp_path / "artifacts" / "broken.pkg").write_text("x")
    shutil.copy("a.pkg", "artifacts/one.pkg")
    assert run("serve owner/model").files == ["artifacts/one.pkg"]
    assert "aotpack build owner/other" in run("serve owner/other").error
    shutil.copy("a.pkg", "artifacts/two.pkg")
    assert "artifacts/one.pkg, artifacts/two.pkg" in run("serve owner/model").error
