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


def sized_struct(earlier=None, /, **fields):
    class Struct(ctypes.Structure):
        _fields_ = (*(earlier._fields_ if earlier else [("size", c_uint32)]), *fields.items())

        def __init__(self, **values):
            super().__init__(**{"size": ctypes.sizeof(self), **values})

    return Struct


def fitting(released, current, fields):
    """The first release's struct wherever it will do, since every later library must take it."""
    return (released if fields.keys() <= dict(released._fields_).keys() else current)(**fields)


ReleasedOptions = sized_struct(
    threads=c_uint32, max_model_len=c_uint32, verify_checksums=c_uint32, variant=c_char_p
)
Info = sized_struct(
    takes_text=c_uint32,
    vocab_size=c_uint32,
    max_model_len=c_uint32,
    embedding_width=c_size_t,
    cache_bytes=c_size_t,
    variant=c_char_p,
    takes_messages=c_uint32,
    takes_images=c_uint32,
    takes_clips=c_uint32,
    label_count=c_uint32,
    labels=POINTER(c_char_p),
)
ReleasedPrompt = sized_struct(
    verbatim=c_uint32, text=c_char_p, token_ids=POINTER(c_int32), token_count=c_size_t
)
ReleasedSampling = sized_struct(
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
ShouldCancel = ctypes.CFUNCTYPE(c_int, c_void_p)
Options = sized_struct(ReleasedOptions, should_cancel=ShouldCancel, cancel_context=c_void_p)
Image = sized_struct(
    width=c_uint32,
    height=c_uint32,
    channels=c_uint32,
    stride=c_size_t,
    pixels=c_void_p,
    frames=POINTER(c_void_p),
    frame_count=c_size_t,
    fps=ctypes.c_double,
    min_pixels=c_uint32,
    max_pixels=c_uint32,
)
Message = sized_struct(role=c_char_p, text=c_char_p, images=POINTER(Image), image_count=c_size_t)
Prompt = sized_struct(
    ReleasedPrompt,
    messages=POINTER(Message),
    message_count=c_size_t,
    images=POINTER(Image),
    image_count=c_size_t,
    thinking=c_int,
    reserved=c_uint32,
)
Sampling = sized_struct(
    ReleasedSampling,
    repetition_penalty=c_float,
    presence_penalty=c_float,
    frequency_penalty=c_float,
    model_defaults=c_uint32,
    stop=POINTER(c_char_p),
    stop_count=c_size_t,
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
    def __init__(self, folder, library=None, asset=None, **options):
        """`asset` is (descriptor, offset, length), to open in place of the folder."""
        self.library = ctypes.CDLL(str(library or folder / "libaotpack.so"))
        self.handle = c_void_p()
        self._options = options = fitting(ReleasedOptions, Options, {"threads": 1, **options})
        if asset:
            place = asset[0], *map(ctypes.c_uint64, asset[1:])
            self.call("open_fd", *place, byref(options), byref(self.handle))
        else:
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
        prompt, count = byref(c_prompt(prompt, **fields)), c_size_t()
        self.call("tokenize", self.handle, prompt, None, c_size_t(0), byref(count))
        ids = (c_int32 * count.value)()
        self.call("tokenize", self.handle, prompt, ids, count, byref(count))
        return list(ids)

    def generate(self, prompt, cancels=lambda answer: False, stop=(), **sampling):
        answer = Answer()

        @Callback
        def receive(token, _):
            token = token.contents
            answer.token_ids.append(token.id)
            answer.text += ctypes.string_at(token.text, token.text_bytes).decode()
            answer.finish_reason = (None, "stop", "length")[token.finish]
            answer.cached_tokens = token.cached_tokens
            return bool(cancels(answer))

        if stop:
            sampling |= {"stop": array_of(c_char_p, map(_encoded, stop)), "stop_count": len(stop)}
        sampling = byref(fitting(ReleasedSampling, Sampling, sampling))
        self.call("generate", self.handle, byref(c_prompt(prompt)), sampling, receive, None)
        return answer

    def embed(self, prompt, capacity=None):
        embedding = (c_float * (capacity or self.info.embedding_width))()
        prompt = byref(c_prompt(prompt))
        self.call("embed", self.handle, prompt, embedding, c_size_t(len(embedding)))
        return np.array(embedding, np.float32)

    def embed_batch(self, prompts, capacity=None):
        return self._pool("embed_batch", prompts, self.info.embedding_width, capacity)

    def classify(self, prompts, capacity=None):
        return self._pool("classify", prompts, self.info.label_count, capacity)

    def score(self, query, documents):
        texts, scores = array_of(c_char_p, map(_encoded, documents)), (c_float * len(documents))()
        self.call("score", self.handle, _encoded(query), texts, c_size_t(len(texts)), scores)
        return np.array(scores, np.float32)

    def _pool(self, name, prompts, width, capacity):
        given = array_of(Prompt, (c_prompt(prompt, thinking=0) for prompt in prompts))
        results = (c_float * (capacity or len(given) * width))()
        self.call(name, self.handle, given, c_size_t(len(given)), results, c_size_t(len(results)))
        return np.array(results, np.float32).reshape(len(given), width)

    def reset(self):
        self.call("reset", self.handle)


def array_of(kind, items):
    items = list(items)
    return (kind * len(items))(*items)


def c_prompt(prompt, images=(), **fields):
    """Of text, token ids, or `c_message`s. A struct stays as it is."""
    if isinstance(prompt, ctypes.Structure):
        return prompt
    if not isinstance(prompt, list):
        fields["text"] = _encoded(prompt)
    elif prompt and isinstance(prompt[0], Message):
        fields |= {"messages": array_of(Message, prompt), "message_count": len(prompt)}
    else:
        fields |= {"token_ids": array_of(c_int32, prompt), "token_count": len(prompt)}
    return fitting(ReleasedPrompt, Prompt, fields | _with_images(images))


def c_message(role, text, *images):
    return Message(role=_encoded(role), text=_encoded(text), **_with_images(images))


def c_image(picture, **fields):
    """Of a Pillow image, or an array of [height, width, channels], or a clip's array of those."""
    pixels = np.asarray(picture)
    height, width, channels = pixels.shape[-3:]
    given = {"width": width, "height": height, "channels": channels, "stride": pixels.strides[-3]}
    if pixels.ndim == 4:
        given["frames"] = array_of(c_void_p, (_address(frame) for frame in pixels))
        given["frame_count"] = len(pixels)
    else:
        given["pixels"] = _address(pixels)
    _PIXELS_IN_USE.append(pixels)
    return Image(**given | fields)


_PIXELS_IN_USE = []  # a struct that holds an address does not keep its array alive


def _address(pixels):
    return pixels.ctypes.data


def _with_images(images):
    return {"images": array_of(Image, images), "image_count": len(images)} if images else {}


def _encoded(text):
    return text.encode() if isinstance(text, str) else text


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


def compile_example(folder, compiler="gcc", name="generate"):
    strictly = ("-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror")
    linking = (f"-L{folder}", "-laotpack", f"-Wl,-rpath,{folder}")
    source = EXAMPLE.with_stem(name)
    run_tool(compiler, *strictly, source, f"-I{folder}", *linking, "-o", folder / name)
    return folder / name
