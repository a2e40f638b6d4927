"""What `LLM` promises an app that embeds it. Each case has a fresh process, as the app would."""

import json
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from aotpack.runtime import LLM, EngineError, SamplingParams, StructuredOutputsParams

needs_proc = pytest.mark.skipif(not Path("/proc/self").exists(), reason="it measures through /proc")

IMPORTS = """
import gc, json, os, signal, sys
from contextlib import suppress
from aotpack.runtime import *

def status(field):
    lines = dict(line.split(":") for line in open("/proc/self/status") if line.count(":") == 1)
    return int(lines[field].split()[0])
"""
EVERYTHING = """
from PIL import Image
choice = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes"]))
picture = [{"role": "user", "content": [{"type": "image", "image": Image.new("RGB", (9, 9))}]}]
with LLM(sys.argv[1], kv_cache_memory="200K") as llm, LLM(sys.argv[2]) as embedder:
    assert llm.max_model_len < 512  # which the engine logs
    assert llm.chat(picture, choice)[0].text == "yes"
    assert embedder.embed(["the cat " * 20] * 200).shape == (200, 72)
"""


def app(*parts, paths):
    program = "\n".join(map(textwrap.dedent, parts))
    ended = subprocess.run([sys.executable, "-c", program, *paths], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return ended


@pytest.fixture
def both(package):
    return package("qwen3_vl"), package("bert_embedder")


def test_it_starts_no_process_or_server_sets_no_handler_and_prints_nothing(both):
    watch = """
        import os, signal, sys
        seen, environment = [], dict(os.environ)
        kinds = ("subprocess.", "os.fork", "os.exec", "os.posix_spawn", "os.system", "socket.")
        sys.addaudithook(lambda event, _: event.startswith(kinds) and seen.append(event))
        handlers = lambda: [signal.getsignal(number) for number in signal.valid_signals()]
        before = handlers()
    """
    faults = """
        with LLM(sys.argv[2]) as llm:
            executor = llm._frontend.engine.executor
            run = executor.run
            infinite = lambda *arguments: [run(*arguments)[0] + float("inf")]
            for executor.run, words in [(infinite, "not finite"), (None, "the engine stopped")]:
                try:
                    sys.exit(f"it gave {llm.embed('a')}")
                except EngineError as error:
                    assert words in str(error)
        assert (seen, handlers(), dict(os.environ)) == ([], before, environment), seen
        assert not {"uvicorn", "fastapi"} & sys.modules.keys()
        LLM(sys.argv[1]).stream("left open at exit").send(None)
    """
    ended = app(watch, IMPORTS, EVERYTHING, faults, paths=both)
    assert (ended.stdout, ended.stderr) == ("", "")


def test_it_needs_nothing_that_only_linux_has(both):
    elsewhere = """
        import builtins, io, mmap, os, sys
        for name in ("sched_getaffinity", "memfd_create", "sysconf"):
            vars(os).pop(name, None)
        for name in ("MADV_HUGEPAGE", "MAP_POPULATE"):
            vars(mmap).pop(name, None)
        sys.modules["resource"] = None

        def hide(event, arguments):
            if event in ("open", "ctypes.dlopen", "os.listdir", "os.scandir"):
                if str(arguments[0]).startswith(("/proc", "/sys")):
                    raise FileNotFoundError(arguments[0])

        sys.addaudithook(hide)
    """
    app(elsewhere, IMPORTS, EVERYTHING, "import aotpack.runtime.server.serve", paths=both)


@needs_proc
def test_closing_gives_back_the_threads_the_cache_and_the_mapping(tiny_package):
    program = """
        gc.disable()
        os.environ.pop("TOKENIZERS_PARALLELISM", None)
        threads, closed, files = status("Threads"), [], []
        for _ in range(3):
            closed.append(llm := LLM(sys.argv[1], threads=3, kv_cache_memory="1G"))
            grammar = StructuredOutputsParams(regex="a+")
            llm.generate("a", SamplingParams(max_tokens=3, structured_outputs=grammar))
            with suppress(RequestError):  # long text is what the tokenizer would share out
                llm.generate("a " * 20_000)
            assert status("Threads") >= threads + 3
            assert sys.argv[1] in open("/proc/self/maps").read()
            size = status("VmSize")
            llm.close()
            assert size - status("VmSize") > 1000 << 10
            assert sys.argv[1] not in open("/proc/self/maps").read()
            files.append(len(os.listdir("/proc/self/fd")))
        assert len(set(files)) == 1
        import time
        deadline = time.monotonic() + 60  # a joined thread takes a moment to leave the count
        while status("Threads") != threads:
            assert time.monotonic() < deadline
    """
    app(IMPORTS, program, paths=[tiny_package])


@needs_proc
@pytest.mark.parametrize(
    ("name", "cache", "rest"),
    [
        ("tiny_package", 4, 24),
        pytest.param("smollm_package", 32, 100, marks=pytest.mark.slow),
    ],
)
def test_memory_keeps_to_the_budget_under_more_load_than_fits(name, cache, rest, request):
    """The budget of docs/python.md, in MiB: the package, the cache, and the rest."""
    path = request.getfixturevalue(name)
    program = f"""
        before = status("VmRSS")
        with LLM(sys.argv[1], kv_cache_memory="{cache}M") as llm:
            room = llm.stats().total_blocks * 16
            prompts = [[first] + [7] * 90 for first in range(max(40, 2 * room // 90))]
            llm.generate(prompts, SamplingParams(max_tokens=50, ignore_eos=True))
            peak, preemptions = status("VmHWM") - before, llm.stats().preemptions
            grammar = StructuredOutputsParams(json_object=True)
            llm.generate("a", SamplingParams(n=64, max_tokens=4, structured_outputs=grammar))
        print(json.dumps([peak, status("VmHWM") - before, status("VmRSS") - before, preemptions]))
    """
    *kibibytes, preemptions = json.loads(app(IMPORTS, program, paths=[path]).stdout)
    peak, with_grammar, closed = (size / 1024 for size in kibibytes)
    budget = path.stat().st_size / 2**20 + cache + rest
    assert preemptions
    assert cache < peak < budget and with_grammar < budget + 40
    assert closed < 40  # the libraries that it loaded


def test_threads_may_mix_every_kind_of_call_and_close_under_each_other(tiny_package):
    def calls(llm, seed):
        grammar = StructuredOutputsParams(regex=f"[a-c]{{{seed % 3 + 1}}}")
        params = SamplingParams(seed=seed, max_tokens=9, ignore_eos=True)
        return (
            llm.chat([{"role": "user", "content": "a" * seed}], params)[0].token_ids,
            [piece.text for piece in llm.stream([seed], params)],
            llm.generate("a", SamplingParams(seed=seed, structured_outputs=grammar))[0].text,
            llm.logits([seed, 1]).tobytes(),
            llm.stats().total_blocks,
        )

    def until_closed(llm, seed):
        with pytest.raises(EngineError, match="closed"):
            while True:
                calls(llm, seed)
                if seed < 2:
                    llm.close()

    with LLM(tiny_package, threads=1) as llm, ThreadPoolExecutor(8) as threads:
        together = list(threads.map(calls, [llm] * 16, range(16)))
        assert together == [calls(llm, seed) for seed in range(16)]
        list(threads.map(until_closed, [llm] * 8, range(8)))
