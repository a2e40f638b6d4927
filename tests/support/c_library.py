"""aotpack.h for ctypes, and the commands around it."""

import ctypes
import enum
import shutil
import subprocess
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_int32, c_size_t, c_uint32, c_void_p
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from aotpack.cli.main import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "c" / "generate.c"
Status = enum.IntEnum(
    "Status",
    "OK CANCELLED INVALID_ARGUMENT TOO_LONG UNSUPPORTED "
    "UNREADABLE DAMAGED OUT_OF_MEMORY BUSY FAILED",
    start=0,
)


def sized_struct(**fields):
    class Struct(ctypes.Structure):
        _fields_ = (("size", c_uint32), *fields.items())

        def __init__(self, **values):
            super().__init__(**{"size": ctypes.sizeof(self), **values})

    return Struct


# These are the structs of the first release, which every later library must take. Test a new field
# with a struct of its own.
Options = sized_struct(
    threads=c_uint32, max_model_len=c_uint32, verify_checksums=c_uint32, variant=c_char_p
)
Info = sized_struct(
    takes_text=c_uint32,
    vocab_size=c_uint32,
    max_model_len=c_uint32,
    embedding_width=c_size_t,
    cache_bytes=c_size_t,
    variant=c_char_p,
)
Prompt = sized_struct(
    verbatim=c_uint32, text=c_char_p, token_ids=POINTER(c_int32), token_count=c_size_t
)
Sampling = sized_struct(
    max_tokens=c_uint32,
    ignore_eos=c_uint32,
    temperature=c_float,
    top_k=c_uint32,
    top_p=c_float,
    min_p=c_float,
    seed=ctypes.c_uint64,
)
Token = sized_struct(
    id=c_int32, text=c_void_p, text_bytes=c_size_t, finish=c_int, cached_tokens=c_uint32
)
Callback = ctypes.CFUNCTYPE(c_int, POINTER(Token), c_void_p)


class LibraryError(Exception):
    """Reads as "STATUS: message"."""


@dataclass
class Answer:
    token_ids: list = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    cached_tokens: int = 0


class Model:
    def __init__(self, folder, library=None, **options):
        self.library = ctypes.CDLL(str(library or folder / "libaotpack.so"))
        self.handle = c_void_p()
        options = Options(**{"threads": 1, **options})
        self.call("open", bytes(folder), byref(options), byref(self.handle))
        self.library.aotpack_describe.restype = POINTER(Info)
        self.info = self.library.aotpack_describe(self.handle).contents

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.library.aotpack_close(self.handle)

    def call(self, name, *arguments):
        error = ctypes.create_string_buffer(512)
        if status := getattr(self.library, f"aotpack_{name}")(*arguments, error):
            raise LibraryError(f"{Status(status).name}: {error.value.decode()}")

    def tokenize(self, prompt, **fields):
        prompt, count = _prompt(prompt, **fields), c_size_t()
        self.call("tokenize", self.handle, prompt, None, c_size_t(0), byref(count))
        ids = (c_int32 * count.value)()
        self.call("tokenize", self.handle, prompt, ids, count, byref(count))
        return list(ids)

    def generate(self, prompt, cancels=lambda answer: False, **sampling):
        answer = Answer()

        @Callback
        def receive(token, _):
            token = token.contents
            answer.token_ids.append(token.id)
            answer.text += ctypes.string_at(token.text, token.text_bytes).decode()
            answer.finish_reason = (None, "stop", "length")[token.finish]
            answer.cached_tokens = token.cached_tokens
            return bool(cancels(answer))

        sampling = byref(Sampling(**sampling))
        self.call("generate", self.handle, _prompt(prompt), sampling, receive, None)
        return answer

    def embed(self, prompt, capacity=None):
        embedding = (c_float * (capacity or self.info.embedding_width))()
        self.call("embed", self.handle, _prompt(prompt), embedding, c_size_t(len(embedding)))
        return np.array(embedding, np.float32)

    def reset(self):
        self.call("reset", self.handle)


def _prompt(prompt, **fields):
    if isinstance(prompt, list):
        ids = (c_int32 * len(prompt))(*prompt)
        return byref(Prompt(token_ids=ids, token_count=len(prompt), **fields))
    return byref(Prompt(text=prompt.encode() if isinstance(prompt, str) else prompt, **fields))


def unpack(package, folder, *flags):
    result = CliRunner().invoke(main, ["unpack", str(package), str(folder), *flags])
    assert result.exit_code == 0, result.output
    return folder


def run_tool(program, *arguments, **options):
    """Its standard output. The test skips if it is not installed."""
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    result = subprocess.run([program, *arguments], capture_output=True, **options)
    errors = result.stderr.decode(errors="replace")[-3000:]
    assert result.returncode == 0, f"exit status {result.returncode}: {errors}"
    return result.stdout


def compile_example(folder, compiler="gcc"):
    strictly = ("-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror")
    linking = (f"-L{folder}", "-laotpack", f"-Wl,-rpath,{folder}")
    run_tool(compiler, *strictly, EXAMPLE, f"-I{folder}", *linking, "-o", folder / "generate")
    return folder / "generate"
